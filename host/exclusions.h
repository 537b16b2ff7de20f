// What --exclude names: ids, one to a line, or records of FASTA or a table, which match by id or by sequence.
//
// Whatever is excluded takes its exact copies along, under any id. Leaving one would defeat the purpose.
#ifndef HOST_EXCLUSIONS_H
#define HOST_EXCLUSIONS_H

#include "intake.h"

typedef struct {
    uint64_t id, sequence;  // keys, or 0
    size_t name;            // where its id is in `names`
} Exclusion;

// It starts as all zeros.
typedef struct {
    Exclusion* entries;
    int64_t count, capacity;
    Text names;
    KeySet ids, sequences;  // those of the entries; and the sequences of the proteins that an id has matched
    KeySet matched;         // of both kinds
} Exclusions;

static inline void exclusions_add(Exclusions* x, const Protein* p) {
    Exclusion entry = {key_of_id(p->id), p->key, x->names.length};
    if (entry.id) keys_add(&x->ids, entry.id);
    if (entry.sequence) keys_add(&x->sequences, entry.sequence);
    text_append(&x->names, p->id, strlen(p->id) + 1);
    RESERVE(Exclusion, x->entries, x->capacity, x->count + 1);
    x->entries[x->count++] = entry;
}

static inline void exclusions_take(void* exclusions, const Protein* proteins, int count) {
    for (int i = 0; i < count; i++) exclusions_add((Exclusions*)exclusions, &proteins[i]);
}

// The first field of each line, so a table of MMseqs2's hits serves as it is.
static inline void exclusions_read_ids(Exclusions* x, Input* in, Error* error) {
    char id[FASTA_MAX_ID + 1];
    for (int c; !error->set && (c = input_line_start(in, error)) != INPUT_END; input_skip_line(in, c, error)) {
        int length = 0;
        while (is_blank(c) || c == '"') c = input_byte(in, error);
        for (; c > ' ' && c != ',' && c != '"' && length <= FASTA_MAX_ID; c = input_byte(in, error)) {
            id[length++] = (char)c;
        }
        if (length > FASTA_MAX_ID || c == 0) {
            (void)FAIL_AT(error, in, in->line, "%s", "this is no id; give --exclude one id to a line, or FASTA");
            return;
        }
        id[length] = '\0';
        Protein named = {NULL, 0, id, 0};
        if (length > 0 && id[0] != '#') exclusions_add(x, &named);
    }
}

// A search that found nothing leaves an empty file, which excludes nothing.
static inline void exclusions_read(Exclusions* x, Intake* intake, const char* path) {
    Error* error = intake->error;
    Input* in = error->set ? NULL : input_open(path, error);
    if (!in) return;
    bool readable = input_next(in, error) && input_is_text(in, error);
    if (readable && (looks_like_fasta(in) || table_header_in_view(in, sequence_columns(intake->column)))) {
        Fasta f;
        fasta_start(&f, in, intake->column, error);
        f.numbered = false;  // row 7 of this table is not row 7 of another
        intake_records(intake, &f, exclusions_take, x);
        return;
    }
    if (readable) exclusions_read_ids(x, in, error);
    intake->meter.finished += in->bytes_read;
    input_close(in);
}

// Ask once all the input has been through exclusions_match: a copy may come before the protein that was named.
static inline bool exclusions_have(const Exclusions* x, uint64_t sequence) {
    return keys_find(&x->sequences, sequence) >= 0;
}

static inline bool exclusions_match(Exclusions* x, const Protein* p) {
    if (x->count == 0) return false;
    uint64_t id = key_of_id(p->id);
    if (keys_find(&x->ids, id) >= 0) keys_add(&x->matched, id), keys_add(&x->sequences, p->key);
    if (!exclusions_have(x, p->key)) return false;
    keys_add(&x->matched, p->key);
    return true;
}

// Counts the entries that matched nothing, and frees all.
static inline void exclusions_close(Exclusions* x, Unmatched* unmatched) {
    for (int64_t i = 0; i < x->count; i++) {
        const Exclusion* e = &x->entries[i];
        if (keys_find(&x->matched, e->id) >= 0 || keys_find(&x->matched, e->sequence) >= 0) continue;
        unmatched_add(unmatched, x->names.data + e->name);
        keys_add(&x->matched, e->id ? e->id : e->sequence);  // a table of hits repeats its ids
    }
    keys_free(&x->ids), keys_free(&x->sequences), keys_free(&x->matched);
    free(x->entries), free(x->names.data);
    memset(x, 0, sizeof *x);
}

#endif
