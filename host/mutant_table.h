// Copies a table of mutants, row by row, with a score added to each.
//
// A file is read twice: first to check every row and see which positions are needed, before the model has started.
// Rows are not kept. Only a correlation needs memory, two numbers for each.
#ifndef HOST_MUTANT_TABLE_H
#define HOST_MUTANT_TABLE_H

#include "infer_options.h"
#include "mutants.h"
#include "proteins.h"
#include "spearman.h"
#include "table_writer.h"

#define MUTANT_COLUMNS "mutant|mutants|mutation|mutations"

typedef struct {
    const Options* options;
    WildType wild_type;
    bool* mutated;  // (length) whether a row changes that residue; NULL for a pipe, which has not been read yet
    Table in;
    Claims claims;
    int measured_column;  // or -1

    // Of the row that mutant_table_next delivered
    Mutant mutant;
    double measured;  // or NaN

    TableWriter out;
    int64_t rows, unusual;  // so far
    Pair* pairs;
    int64_t num_pairs, capacity;
} MutantTable;

// The name as it was typed comes first, since a table may have both "Score" and "score".
static inline int column_named(const TableRow* header, const char* name) {
    for (int i = 0; i < header->count; i++) {
        if (strcmp(table_field(header, i), name) == 0) return i;
    }
    return -1;
}

static inline bool mutant_table_start(MutantTable* t, Error* error) {
    const Options* o = t->options;
    if (!table_open(&t->in, o->mutants.s, MUTANT_COLUMNS, error)) return false;
    const TableRow* header = &t->in.header;
    if (!t->in.row_waiting) return FAIL(error, "%s: no row below the header; add mutants", t->in.input->name);
    if (column_named(header, o->score_column.s) >= 0) {
        return FAIL_AT(error, t->in.input, header->line,
                       "there is a column '%s' already; give ours another name with --score-column", o->score_column.s);
    }
    t->measured_column = o->spearman.s[0] ? column_named(header, o->spearman.s) : -1;
    if (!o->spearman.s[0] || t->measured_column >= 0) return true;
    t->measured_column = table_find(header, o->spearman.s);
    return t->measured_column >= 0 || table_lacks(&t->in, o->spearman.s, error);
}

// Reads on, for the rows that follow are evidence of the right numbering.
static inline bool mutant_does_not_fit(MutantTable* t, Substitution s, Error* error) {
    WildType w = t->wild_type;
    Phrase name = phrase("%s", table_field(&t->in.row, t->in.column));
    Path truth = letter_at(w, s.position)
                     ? path_printf("the wild type has %c at %" PRId64, letter_at(w, s.position), s.position)
                     : path_printf("the wild type goes from %" PRId64 " to %" PRId64, w.first_position,
                                   w.first_position + w.length - 1);
    int64_t line = t->in.row.line;
    Error later = NO_ERROR;
    t->claims.count -= t->claims.count == MAX_CLAIMS;  // this row's must be among them
    Mutant culprit = {&s, 1, 1};
    claims_add(&t->claims, &culprit);
    while (t->claims.count < MAX_CLAIMS && table_next(&t->in, &later)) {
        if (!mutant_parse(&t->mutant, table_field(&t->in.row, t->in.column))) claims_add(&t->claims, &t->mutant);
    }
    return FAIL_AT(error, t->in.input, line, "'%s' does not fit: %s; %s", name.s, truth.s,
                   numbering_advice(&t->claims, w).s);
}

static inline bool mutant_table_read_measure(MutantTable* t, Error* error) {
    static const char* const missing[] = {"", "NA", "N/A", "#N/A", "null", "None", "ND", "-"};
    const char* cell = table_field(&t->in.row, t->measured_column);
    if (table_number(&t->measured, &t->in, t->measured_column)) return true;
    t->measured = NAN;
    for (size_t i = 0; i < sizeof missing / sizeof *missing; i++) {
        if (strcasecmp(cell, missing[i]) == 0) return true;
    }
    return FAIL_AT(error, t->in.input, t->in.row.line,
                   "'%.40s' in column '%s' is not a number; correct it, or leave the cell empty", cell,
                   t->options->spearman.s);
}

// Reads a row, and checks it against the wild type. False at the end, or on an error.
static inline bool mutant_table_next(MutantTable* t, Error* error) {
    if (!table_next(&t->in, error)) return false;
    const char *name = table_field(&t->in.row, t->in.column), *problem = mutant_parse(&t->mutant, name);
    if (problem) return FAIL_AT(error, t->in.input, t->in.row.line, "'%.60s' %s", name, problem);
    claims_add(&t->claims, &t->mutant);
    for (const Substitution* s = t->mutant.changes; s < t->mutant.changes + t->mutant.count; s++) {
        if (letter_at(t->wild_type, s->position) != s->from) return mutant_does_not_fit(t, *s, error);
    }
    return mutant_table_read_measure(t, error);
}

static inline void mutant_table_survey(MutantTable* t, Error* error) {
    t->mutated = NEW(bool, t->wild_type.length);
    while (mutant_table_next(t, error)) {
        for (int64_t i = 0; i < t->mutant.count; i++) {
            t->mutated[t->mutant.changes[i].position - t->wild_type.first_position] = true;
        }
    }
    if (error->set) return;
    table_close(&t->in);
    mutant_table_start(t, error);
}

static inline void mutant_table_open(MutantTable* t, const Options* o, const Protein* protein, Error* error) {
    memset(t, 0, sizeof *t);
    char* letters = NEW(char, protein->length);
    for (int64_t i = 0; i < protein->length; i++) letters[i] = esm2_token_name(protein->tokens[1 + i])[0];
    WildType wild_type = {letters, protein->length, o->first_position};
    t->options = o, t->wild_type = wild_type;
    if (mutant_table_start(t, error) && can_read_twice(o->mutants.s)) mutant_table_survey(t, error);
    table_writer_open(&t->out, o->out, error);
    for (int i = 0; i < t->in.header.count; i++) table_put(&t->out, table_field(&t->in.header, i));
    table_put(&t->out, o->score_column.s);
    table_end_row(&t->out);
}

// Writes the row that was read last.
static inline void mutant_table_put(MutantTable* t, double score) {
    for (int i = 0; i < t->in.header.count; i++) table_put(&t->out, table_field(&t->in.row, i));
    table_put_number(&t->out, score);
    table_end_row(&t->out);
    t->rows++, t->unusual += mutant_is_unusual(&t->mutant);
    if (isnan(t->measured)) return;
    Pair pair = {score, t->measured};
    RESERVE(Pair, t->pairs, t->capacity, t->num_pairs + 1);
    t->pairs[t->num_pairs++] = pair;
}

static inline void mutant_table_close(MutantTable* t) {
    table_close(&t->in);
    free((char*)t->wild_type.letters), free(t->mutated), free(t->mutant.changes), free(t->pairs);
}

#endif
