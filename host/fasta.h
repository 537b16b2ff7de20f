// Reads proteins as people really save them, as FASTA or in a table, one record at a time and in bounded memory.
// Every program takes its sequences from here. docs/data.md has the rules.
#ifndef HOST_FASTA_H
#define HOST_FASTA_H

#include "table.h"

enum { FASTA_MAX_RESIDUES = 1000000, FASTA_MAX_ID = 4000 };

// What a table may call its columns, the likeliest first.
#define SEQUENCE_COLUMNS "sequence|sequences|protein_sequence|amino_acid_sequence|aa_sequence|aa_seq|seq|text"
#define ID_COLUMNS "record_name|id|ur90_id|ur50_id|accession|entry|protein_id|sequence_id|seq_id|name|record_id"

// `column` is the user's name for the one with the sequences, or NULL.
static inline const char* sequence_columns(const char* column) { return column ? column : SEQUENCE_COLUMNS; }

// What the reader changed on the way.
typedef struct {
    int64_t gaps;     // '-' and '.' removed
    int64_t unknown;  // 'J' and inner '*' read as 'X'
} FastaRepairs;

typedef struct {
    Input* input;
    Table table;      // if the file is one, table.input is set
    int id_column;    // or -1
    bool numbered;    // the table has no ids, so the records' numbers serve
    bool at_header;   // the next record's '>' has been read
    int64_t stop_at;  // the length just after the latest '*'
    int64_t records;  // so far
    FastaRepairs repairs;

    // The record that fasta_next delivered.
    int64_t line;               // on which it starts
    char id[FASTA_MAX_ID + 1];  // the header's first word; in a table without ids, the record's number
    char* residues;             // upper-case letters, not terminated
    int64_t length;             // may be 0
} Fasta;

// ---------------------------------------------------------------------------------------------------------------------
// Residues

typedef uint8_t Letters __attribute__((vector_size(16)));

// Nearly all of a file is runs of letters that need no repair. Takes one, 16 bytes at a time, and returns its end.
// What it leaves, near the end of a chunk or of the room, fasta_take_byte takes.
static inline const uint8_t* fasta_take_letters(Fasta* f, const uint8_t* at, const uint8_t* end) {
    int64_t length = f->length;
    for (int run = 16; run == 16 && end - at >= 16 && length + 16 <= FASTA_MAX_RESIDUES; at += run, length += run) {
        Letters upper;
        memcpy(&upper, at, 16);
        upper &= 0xdf;  // the bit that makes a letter lower case
        memcpy(f->residues + length, &upper, 16);
        Letters other = (Letters)((upper < 'A') | (upper > 'Z') | (upper == 'J'));
        uint64_t halves[2];
        memcpy(halves, &other, 16);
        if (halves[0] | halves[1]) {
            run = halves[0] ? __builtin_ctzll(halves[0]) / 8 : 8 + __builtin_ctzll(halves[1]) / 8;
        }
    }
    f->length = length;
    return at;
}

static inline bool fasta_too_long(const Fasta* f, int64_t line, Error* error) {
    return FAIL_AT(error, f->input, line, "'%.60s' has over %s residues; remove it, or check that this is protein",
                   f->id, with_commas(FASTA_MAX_RESIDUES).s);
}

static inline bool fasta_junk(const Fasta* f, int c, int64_t line, Error* error) {
    if (c == '>' && !f->table.input) {
        return FAIL_AT(error, f->input, line, "%s",
                       "'>' inside a sequence; if files were joined, put a newline between them");
    }
    return FAIL_AT(error, f->input, line, "%s in the sequence of '%.60s' is not a residue; remove it",
                   (c > ' ' && c < 127 ? phrase("'%c'", c) : phrase("byte 0x%02x", c)).s, f->id);
}

// Any byte of a sequence. Spaces and position numbers are only layout, and so is 0xa0, a web page's no-break space.
static inline bool fasta_take_byte(Fasta* f, int c, int64_t line, Error* error) {
    int upper = c & 0xdf;
    if ((upper >= 'A' && upper <= 'Z') || c == '*') {
        if (f->length > FASTA_MAX_RESIDUES) return fasta_too_long(f, line, error);
        bool unknown = upper == 'J' || c == '*';
        f->residues[f->length++] = (char)(unknown ? 'X' : upper);
        f->repairs.unknown += unknown;
        if (c == '*') f->stop_at = f->length;
    } else if (c == '-' || c == '.') {
        f->repairs.gaps++;
    } else if (!is_blank(c) && c != '\n' && c != 0xa0 && (c < '0' || c > '9')) {
        return fasta_junk(f, c, line, error);
    }
    return true;
}

// DNA and RNA read cleanly, since each base is also an amino acid's letter. In proteins those make about a quarter.
#define BASES "ACGTUN"

static inline bool mostly_bases(int64_t bases, int64_t residues) { return bases > residues * 9 / 10; }

static inline void warn_of_bases(const Fasta* f, int64_t bases, int64_t residues) {
    note("warning: %s is %" PRId64 "%% A, C, G, T, U and N; if it is DNA or RNA, translate it first", f->input->name,
         100 * bases / residues);
}

static inline bool fasta_long_id(const Fasta* f, Error* error) {
    return FAIL_AT(error, f->input, f->line, "the id is over %d bytes; shorten it%s", FASTA_MAX_ID,
                   f->table.input ? "" : ", or put the sequence on its own line");
}

// ---------------------------------------------------------------------------------------------------------------------
// A record of FASTA

static inline bool is_comment_mark(int c) { return c == ';' || c == '#' || c == '!'; }

// The first byte of a line that counts.
static inline int fasta_line_start(Fasta* f, Error* error) {
    int c = input_line_start(f->input, error);
    while (is_blank(c)) c = input_byte(f->input, error);
    return c;
}

static inline void fasta_read_header(Fasta* f, Error* error) {
    Input* in = f->input;
    f->line = in->line;
    int c = input_byte(in, error), length = 0;
    while (is_blank(c)) c = input_byte(in, error);
    for (; c > ' ' && length < FASTA_MAX_ID; c = input_byte(in, error)) f->id[length++] = (char)c;
    f->id[length] = '\0';
    if (c > ' ') {
        fasta_long_id(f, error);
    } else {
        input_skip_line(in, c, error);
    }
}

// One line of sequence, from its first byte c.
static inline void fasta_read_line(Fasta* f, int c, Error* error) {
    for (Input* in = f->input; !ends_line(c); c = input_byte(in, error)) {
        if (c == 0xc2 && input_eat(in, 0xa0, error)) continue;
        if (!fasta_take_byte(f, c, in->line, error)) return;
        in->at = fasta_take_letters(f, in->at, in->end);
    }
}

static inline bool fasta_read_record(Fasta* f, Error* error) {
    if (!f->at_header) return false;
    fasta_read_header(f, error);
    int c = INPUT_END;
    while (!error->set && (c = fasta_line_start(f, error)) != '>' && c != INPUT_END) {
        if (is_comment_mark(c)) {
            input_skip_line(f->input, c, error);
        } else {
            fasta_read_line(f, c, error);
        }
    }
    f->at_header = c == '>';
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// A row of a table

static inline bool fasta_read_row(Fasta* f, Error* error) {
    if (!table_next(&f->table, error)) return false;
    f->line = f->table.row.line;
    Phrase number = {""};
    if (f->numbered) number = phrase("%" PRId64, f->records + 1);
    const char* id = f->numbered ? number.s : table_field(&f->table.row, f->id_column);
    id += strspn(id, "> ");  // of a header that was pasted in
    size_t length = 0;
    while ((uint8_t)id[length] > ' ') length++;
    if (length > FASTA_MAX_ID) return fasta_long_id(f, error);
    memcpy(f->id, id, length);
    f->id[length] = '\0';

    const char* cell = table_field(&f->table.row, f->table.column);
    const uint8_t *at = (const uint8_t*)cell, *end = at + strlen(cell);
    while ((at = fasta_take_letters(f, at, end)) < end) {
        if (at[0] == 0xc2 && at[1] == 0xa0) at++;
        if (!fasta_take_byte(f, *at++, f->line, error)) return false;
    }
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// Either

static inline void fasta_close(Fasta* f) {
    if (f->input && !f->table.input) input_close(f->input);
    table_close(&f->table);
    free(f->residues);
    f->input = NULL;
    f->residues = NULL;
}

static inline bool fasta_begin(Fasta* f, Input* input) {
    memset(f, 0, sizeof *f);
    f->residues = NEW(char, FASTA_MAX_RESIDUES + 1);  // with room for a final '*'
    f->input = input;
    return input != NULL;
}

static inline bool fasta_begin_table(Fasta* f, const char* column, Error* error) {
    if (!table_start(&f->table, f->input, sequence_columns(column), error)) return false;
    f->id_column = table_find(&f->table.header, ID_COLUMNS);
    f->numbered = f->id_column < 0;
    return true;
}

// By the first chunk: a line starts with '>', or there is nothing but comments so far.
static inline bool looks_like_fasta(const Input* in) {
    bool line_start = true, only_comments = true;
    for (const uint8_t* c = in->at; c < in->end; c++) {
        bool ending = *c == '\n' || *c == '\r';
        if (line_start && *c == '>') return true;
        if (line_start && (is_blank(*c) || *c == 0xef || *c == 0xbb || *c == 0xbf)) continue;
        only_comments &= !line_start || ending || is_comment_mark(*c);
        line_start = ending;
    }
    return only_comments && in->end - in->at > INPUT_CHUNK / 4;
}

// A table whose first column has pasted headers looks like FASTA too. But it starts with its columns' names, and each
// of its first three lines has a delimiter, where FASTA has a line of sequence among them.
static inline bool looks_like_table(const Input* in, const char* column) {
    if (*in->at == '>' || is_comment_mark(*in->at)) return false;
    const uint8_t* c = in->at;
    for (int line = 0; line < 3 && c < in->end; line++) {
        bool delimited = false;
        for (; c < in->end && *c != '\n' && *c != '\r'; c++) delimited |= *c && strchr(TABLE_DELIMITERS, *c);
        while (c < in->end && (*c == '\n' || *c == '\r')) c++;
        if (!delimited) return false;
    }
    return table_header_in_view(in, sequence_columns(column));
}

// Starts on a file from input_open_text, which the reader then owns: FASTA, past any title, or else a table.
static inline bool fasta_start(Fasta* f, Input* in, const char* column, Error* error) {
    if (!fasta_begin(f, in)) return false;
    if (!looks_like_fasta(in) || looks_like_table(in, column)) {
        Error as_table = NO_ERROR;
        if (fasta_begin_table(f, column, &as_table)) return true;
        bool lacks_column = f->table.column < 0;
        if (!lacks_column || f->table.header.count > 1) return FAIL(error, "%s", as_table.message);
    }
    for (int c; !f->table.input && !error->set && (c = fasta_line_start(f, error)) != INPUT_END;) {
        f->at_header = c == '>';
        if (f->at_header) return true;
        input_skip_line(in, c, error);
    }
    return FAIL(error,
                "%s: no line starts with '>'; give protein FASTA, with a >name line above each sequence, or a "
                "table with a column named 'sequence'",
                in->name);
}

// Opens FASTA or a table, as the content shows. End with fasta_close, whatever this returns.
static inline bool fasta_open(Fasta* f, const char* path, Error* error) {
    return fasta_start(f, input_open_text(path, "protein FASTA", error), NULL, error);
}

// The same for a file that the user says is a table.
static inline bool fasta_open_table(Fasta* f, const char* path, const char* column, Error* error) {
    return fasta_begin(f, input_open_text(path, "a table of proteins", error)) && fasta_begin_table(f, column, error);
}

// Reads the next record. False at the end of the file, or on an error.
static inline bool fasta_next(Fasta* f, Error* error) {
    if (error->set) return false;
    f->length = f->stop_at = 0;
    if (!(f->table.input ? fasta_read_row(f, error) : fasta_read_record(f, error))) return false;
    f->records++;
    if (f->length > 0 && f->stop_at == f->length) f->length--, f->repairs.unknown--;  // the stop codon
    return f->length > FASTA_MAX_RESIDUES ? fasta_too_long(f, f->line, error) : !error->set;
}

#endif
