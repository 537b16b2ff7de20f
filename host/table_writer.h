// Writes a table that R, pandas and spreadsheets all read alike: CSV, or with tabs if its name ends in .tsv.
#ifndef HOST_TABLE_WRITER_H
#define HOST_TABLE_WRITER_H

#include <math.h>
#include <strings.h>

#include "draft.h"

typedef struct {
    Draft draft;
    char separator;
    Text row;
    int cells;        // in that row
    int64_t defused;  // cells that could have been formulas
} TableWriter;

// A spreadsheet runs a cell that starts with one of these characters, quoted or not, and ids come from strangers'
// files. A number or a lone sign is harmless, and has to stay what it is.
static inline bool could_be_formula(const char* cell) {
    cell += strspn(cell, " \t\r\n");
    if (*cell == '=' || *cell == '@') return true;
    if (*cell != '+' && *cell != '-') return false;
    const char* rest = cell + 1 + strspn(cell + 1, "0123456789.,");
    if (rest > cell + 1 && (*rest == 'e' || *rest == 'E')) {
        rest += rest[1] == '+' || rest[1] == '-' ? 2 : 1;
        rest += strspn(rest, "0123456789");
    }
    return rest[strspn(rest, " %")] != '\0' && strcasecmp(cell, "-inf") != 0;
}

static inline void table_start_cell(TableWriter* t) {
    if (t->cells++ > 0) text_append(&t->row, &t->separator, 1);
}

// An apostrophe is how a spreadsheet marks text. A semicolon is quoted too, since some would split the cell there.
static inline void table_put(TableWriter* t, const char* cell) {
    bool quoted = strpbrk(cell, ",;\t\"\r\n") != NULL, defused = could_be_formula(cell);
    table_start_cell(t);
    text_append(&t->row, "\"", quoted);
    text_append(&t->row, "'", defused);
    for (const char* c = cell; *c; c++) text_append(&t->row, *c == '"' ? "\"\"" : c, *c == '"' ? 2 : 1);
    text_append(&t->row, "\"", quoted);
    t->defused += defused;
}

static inline void table_put_integer(TableWriter* t, int64_t n) {
    table_start_cell(t);
    text_printf(&t->row, "%" PRId64, n);
}

// NaN is an empty cell, which is how tables say that a value is missing.
static inline void table_put_number(TableWriter* t, double x) {
    table_start_cell(t);
    if (!isnan(x)) text_printf(&t->row, "%.6f", x);
}

static inline void table_end_row(TableWriter* t) {
    text_append(&t->row, "\n", 1);
    output_write(&t->draft.out, t->row.data, t->row.length);
    t->row.length = 0;
    t->cells = 0;
}

// `columns` ends with NULL.
static inline void table_put_header(TableWriter* t, const char* const* columns) {
    for (; *columns; columns++) table_put(t, *columns);
    table_end_row(t);
}

// End with table_writer_finish; or with table_writer_close, and then publish t->draft along with others.
static inline void table_writer_open(TableWriter* t, Path name, Error* error) {
    memset(t, 0, sizeof *t);
    t->separator = ends_with(name.s, ".tsv") ? '\t' : ',';
    draft_open(&t->draft, name, error);
}

static inline void table_writer_close(TableWriter* t) {
    free(t->row.data);
    if (t->defused == 0 || t->draft.out.error->set) return;
    note("%s: put an apostrophe before %s of its cells, which a spreadsheet would have run as formulas",
         t->draft.name.s, with_commas(t->defused).s);
}

static inline void table_writer_finish(TableWriter* t) {
    Draft* draft = &t->draft;
    table_writer_close(t);
    drafts_publish(&draft, 1, draft->out.error);
}

#endif
