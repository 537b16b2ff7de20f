// Reads a cluster map, one (cluster, member) pair of ids at a time, in bounded memory however long a line is.
//
//     MMseqs2                   cluster <tab> member
//     BioNeMo                   cluster <tab> member,member,...    below a header row
//     idmapping_selected.tab    22 columns: the 9th is the member (UniRef90) and the 10th its cluster (UniRef50)
//
// The first line shows which it is. Commas, semicolons or spaces may stand for the tab, and quotes and brackets, as
// around a list that Python has printed, are passed over.
#ifndef HOST_CLUSTER_MAP_H
#define HOST_CLUSTER_MAP_H

#include <strings.h>

#include "fasta.h"

enum { IDMAPPING_MEMBER = 9, IDMAPPING_CLUSTER = 10 };  // columns, from 1

// What a header row may call its columns.
#define CLUSTER_COLUMNS "cluster|cluster_id|representative|rep_id|ur50_id|uniref50|uniref50_id|"
#define MEMBER_COLUMNS "member|members|member_id|member_ids|ur90_id|ur90_ids|uniref90|uniref90_id|uniref90_ids|"

typedef struct {
    Input* input;
    bool idmapping;
    bool within_line;    // more members of this cluster may follow
    bool tabs;           // the first line has one, so every line must
    int64_t pairs;       // so far
    int64_t incomplete;  // lines that lack the member or the cluster

    // The pair that cluster_map_next delivered.
    int64_t line;
    char cluster[FASTA_MAX_ID + 1], member[FASTA_MAX_ID + 1];
} ClusterMap;

static inline bool map_is_separator(int c) {
    return is_blank(c) || c == ',' || c == ';' || c == '"' || c == '\'' || c == '[' || c == ']';
}

// Reads an id from its first byte c, and returns the byte after it. Only blanks, commas and double quotes end it for
// certain: in a map with tabs, a semicolon is a part of it, as in "Seq1;size=3".
static inline int map_read_id(ClusterMap* m, char* id, int c, Error* error) {
    int length = 0;
    bool quoted = false;
    for (; c == '"' || c == '\'' || c == '[' || c == ' '; c = input_byte(m->input, error)) quoted |= c == '\'';
    for (; c > ' ' && c != ',' && c != '"' && (m->tabs || c != ';') && length < FASTA_MAX_ID; length++) {
        if (quoted && c == '\'') break;
        id[length] = (char)c;
        c = input_byte(m->input, error);
    }
    id[length] = '\0';
    if (length == FASTA_MAX_ID && c > ' ' && !map_is_separator(c)) {
        (void)FAIL_AT(error, m->input, m->line, "an id is over %d bytes; is this a cluster map?", FASTA_MAX_ID);
    } else if (c < ' ' && !ends_line(c) && !is_blank(c)) {
        (void)FAIL_AT(error, m->input, m->line, "byte 0x%02x is not text; is this a cluster map?", c);
    }
    return c;
}

// Reads on from the byte c to a tab or the line's end, and returns that.
static inline int map_skip_to_tab(ClusterMap* m, int c, Error* error) {
    Input* in = m->input;
    for (int64_t skipped = 0; c != '\t' && !ends_line(c); c = input_byte(in, error), skipped++) {
        for (; in->at < in->end && *in->at >= ' '; in->at++) skipped++;
        if (skipped > (int64_t)INPUT_MAX_SKIPPED_MIB << 20) return input_line_too_long(in, error), (int)INPUT_END;
    }
    return c;
}

static inline bool map_read_idmapping_line(ClusterMap* m, int c, Error* error) {
    Input* in = m->input;
    for (int column = 1; column < IDMAPPING_MEMBER && (c = map_skip_to_tab(m, c, error)) == '\t'; column++) {
        c = input_byte(in, error);
    }
    c = map_read_id(m, m->member, c, error);
    if (c != '\t') {
        return FAIL_AT(error, in, m->line, "%s",
                       "no UniRef90 and UniRef50 ids in columns 9 and 10; is the file cut short?");
    }
    input_skip_line(in, map_read_id(m, m->cluster, input_byte(in, error), error), error);
    return m->cluster[0] && m->member[0];
}

// Reads on from the byte c to the line's next member. False if there is none.
static inline bool map_read_member(ClusterMap* m, int c, Error* error) {
    do {
        while (map_is_separator(c) && c != '\'') c = input_byte(m->input, error);
        c = map_read_id(m, m->member, c, error);
        if (c == '\'') c = input_byte(m->input, error);
    } while (!m->member[0] && !ends_line(c) && !error->set);
    m->within_line = !ends_line(c);
    return m->member[0];
}

static inline bool map_read_list_line(ClusterMap* m, int c, Error* error) {
    c = map_read_id(m, m->cluster, c, error);
    if (m->tabs && !error->set) c = map_skip_to_tab(m, c, error);
    if (ends_line(c) && m->pairs > 0 && m->cluster[0]) {
        return FAIL_AT(error, m->input, m->line,
                       "'%.60s' has no member; give a cluster's id, a tab and its members' ids", m->cluster);
    }
    if (m->cluster[0]) return !error->set && map_read_member(m, c, error);
    input_skip_line(m->input, c, error);
    return false;
}

static inline bool map_is_name(const char* id, const char* names) {
    for (size_t length = strlen(id); *names; names = strchr(names, '|') + 1) {
        if (strncasecmp(names, id, length) == 0 && names[length] == '|') return true;
    }
    return false;
}

// Any other header passes as a pair whose cluster is unknown, and is counted as one.
static inline bool map_pair_is_header(const ClusterMap* m, Error* error) {
    if (m->pairs > 0) return false;
    if (map_is_name(m->cluster, MEMBER_COLUMNS)) {
        (void)FAIL_AT(error, m->input, m->line, "'%s' is the first column; put the clusters' ids there", m->cluster);
    }
    if (strcmp(m->member, "UniProtKB-ID") == 0) {
        (void)FAIL_AT(error, m->input, m->line, "%s", "this looks like idmapping.dat; give idmapping_selected.tab");
    }
    return map_is_name(m->cluster, CLUSTER_COLUMNS) || map_is_name(m->member, MEMBER_COLUMNS);
}

// End with cluster_map_close, whatever this returns.
static inline bool cluster_map_open(ClusterMap* m, const char* path, Error* error) {
    memset(m, 0, sizeof *m);
    Input* in = m->input = input_open_text(path, "a cluster map", error);
    if (!in) return false;
    if (*in->at == '>') return FAIL(error, "%s:1: this looks like FASTA; give a map of ids", in->name);
    int tabs = 0;
    bool comment = false;
    for (const uint8_t* c = in->at; c < in->end && !(tabs > 0 && (*c == '\n' || *c == '\r')); c++) {
        if (c == in->at || c[-1] == '\n' || c[-1] == '\r') comment = *c == '#';
        tabs += *c == '\t' && !comment;
    }
    m->tabs = tabs > 0;
    m->idmapping = tabs >= IDMAPPING_CLUSTER - 1;
    return true;
}

static inline void cluster_map_close(ClusterMap* m) {
    if (m->input) input_close(m->input);
    m->input = NULL;
}

// Reads the next pair. False at the end of the file, or on an error.
static inline bool cluster_map_next(ClusterMap* m, Error* error) {
    bool found = !error->set && m->within_line && map_read_member(m, ' ', error);
    while (!found && !error->set) {
        m->line = m->input->line;
        int c = input_line_start(m->input, error);
        if (c == INPUT_END) break;
        if (c == '#' || c == '\n') {
            input_skip_line(m->input, c, error);
            continue;
        }
        found = m->idmapping ? map_read_idmapping_line(m, c, error) : map_read_list_line(m, c, error);
        m->incomplete += !found && (m->idmapping || m->cluster[0]);
        if (found && map_pair_is_header(m, error)) {
            if (m->within_line) input_skip_line(m->input, ' ', error);
            found = m->within_line = false;
        }
    }
    m->pairs += found;
    if (m->pairs == 0 && !error->set) {
        error_set(error, "%s: no pair of ids; give lines of a cluster's id, a tab and its members' ids",
                  m->input->name);
    }
    return found && !error->set;
}

#endif
