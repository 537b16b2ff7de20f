// Reads a table (CSV or TSV) as spreadsheets and scripts really save it, one row at a time, in bounded memory.
//
//     Table t;
//     table_open(&t, path, "mutant|mutation", &error);
//     while (table_next(&t, &error)) puts(table_field(&t.row, t.column));
//     table_close(&t);
//
// The caller names a column that must be there. That settles what guessing could not: the header is the first row with
// that name in it, whatever lies above is a title, and the delimiter is the one beside the name.
#ifndef HOST_TABLE_H
#define HOST_TABLE_H

#include <ctype.h>

#include "input.h"

#define TABLE_DELIMITERS "\t;,|"  // the earlier, the less likely as a part of a column's name

enum { TABLE_MAX_ROW_MIB = 4, TABLE_MAX_COLUMNS = 16384, TABLE_MAX_TITLE_ROWS = 100 };

typedef struct {
    size_t start, end;  // in the row's text
    char delimiter;     // that followed it, or 0
} TableField;

typedef struct {
    Text text;  // the fields without their quotes, each followed by a 0
    TableField* fields;
    int count, capacity;
    int64_t line;  // on which it starts
} TableRow;

typedef struct {
    Input* input;
    char delimiter;  // 0 while the header is sought, when each of TABLE_DELIMITERS counts
    int column;      // the one that table_open looked for, or -1 if the file lacks it
    TableRow header;
    TableRow row;      // that table_next delivered
    bool row_waiting;  // table_open has read the first already
} Table;

// Without quotes and the blanks around it. Empty if the row is too short, or the column is -1.
static inline const char* table_field(const TableRow* row, int column) {
    return column >= 0 && column < row->count ? row->text.data + row->fields[column].start : "";
}

// ---------------------------------------------------------------------------------------------------------------------
// Splitting a row into fields

static inline bool table_is_delimiter(const Table* t, int c) {
    return t->delimiter ? c == t->delimiter : c > 0 && strchr(TABLE_DELIMITERS, c);
}

// Adds the byte c to the row, and the letters that follow it, which cannot end a field.
static inline bool table_take(Table* t, int c, Error* error) {
    Input* in = t->input;
    if (c == 0) return input_has_zeros(in, error);
    const uint8_t *letters = in->at, byte = (uint8_t)c;
    while (c != '\n' && in->at < in->end && *in->at >= 'A' && *in->at <= 'z') in->at++;
    text_append(&t->row.text, &byte, 1);
    text_append(&t->row.text, letters, (size_t)(in->at - letters));
    return t->row.text.length <= (size_t)TABLE_MAX_ROW_MIB << 20 ||
           FAIL_AT(error, in, t->row.line, "this row is over %d MiB; shorten it, or close its quote",
                   TABLE_MAX_ROW_MIB);
}

// Reads from after an opening quote, and returns the byte after the closing one. Two quotes stand for one.
static inline int table_read_quoted(Table* t, Error* error) {
    Input* in = t->input;
    int64_t first_line = in->line;
    int c = input_byte(in, error);
    while (c != INPUT_END && (c != '"' || input_eat(in, '"', error)) && table_take(t, c, error)) {
        c = input_byte(in, error);
    }
    bool closed = c == '"', several_lines = in->line > first_line;
    c = input_byte(in, error);
    // A stray quote would swallow the rows up to the next one, which then closes in the middle of a field.
    if (!closed || (several_lines && !ends_line(c) && !table_is_delimiter(t, c))) {
        (void)FAIL_AT(error, in, first_line, "%s", "a quote opens here and does not close; close it, or remove it");
    }
    return c;
}

// Reads a field from its first byte c, and returns the byte that ended it.
static inline int table_read_field(Table* t, int c, Error* error) {
    TableRow* row = &t->row;
    size_t start = row->text.length;
    while (c == ' ' && input_eat(t->input, ' ', error)) continue;
    if (c == '"' || (c == ' ' && input_eat(t->input, '"', error))) c = table_read_quoted(t, error);
    while (!ends_line(c) && !table_is_delimiter(t, c) && table_take(t, c, error)) c = input_byte(t->input, error);
    TableField field = {start, row->text.length, (char)(ends_line(c) ? 0 : c)};
    RESERVE(TableField, row->fields, row->capacity, row->count + 1);
    row->fields[row->count++] = field;
    text_append(&row->text, "", 1);
    if (row->count > TABLE_MAX_COLUMNS) {
        (void)FAIL_AT(error, t->input, row->line, "over %d columns; is it the right file?", TABLE_MAX_COLUMNS);
    }
    return c;
}

// A field without the blanks around it, of which a no-break space is one.
static inline TableField table_trimmed(const TableRow* row, int column) {
    TableField f = row->fields[column];
    const char* text = row->text.data;
    while (f.start < f.end && (isspace((uint8_t)text[f.start]) || starts_with(text + f.start, "\xc2\xa0"))) {
        f.start += text[f.start] == '\xc2' ? 2 : 1;
    }
    while (f.start < f.end) {
        bool no_break = f.end - f.start >= 2 && starts_with(text + f.end - 2, "\xc2\xa0");
        if (!no_break && !isspace((uint8_t)text[f.end - 1])) break;
        f.end -= no_break ? 2 : 1;
    }
    return f;
}

static inline int table_filled(const TableRow* row) {
    int filled = 0;
    for (int i = 0; i < row->count; i++) filled += table_trimmed(row, i).start < table_trimmed(row, i).end;
    return filled;
}

// The next row that is not empty. False at the end of the file, or on an error.
static inline bool table_read_row(Table* t, Error* error) {
    do {
        t->row.text.length = t->row.count = 0;
        t->row.line = t->input->line;
        int c = input_line_start(t->input, error);
        if (c == INPUT_END) return false;
        while (!ends_line(table_read_field(t, c, error)) && !error->set) c = input_byte(t->input, error);
    } while (!error->set && table_filled(&t->row) == 0);
    return !error->set;
}

// Joins the fields that were split at anything but the true delimiter, and trims them all.
static inline void table_settle(TableRow* row, char delimiter) {
    int count = 0;
    for (int i = 0; i < row->count; i++, count++) {
        size_t start = row->fields[i].start;
        for (; row->fields[i].delimiter && row->fields[i].delimiter != delimiter; i++) {
            row->text.data[row->fields[i].end] = row->fields[i].delimiter;
        }
        row->fields[i].start = start;
        row->fields[count] = table_trimmed(row, i);
        row->text.data[row->fields[count].end] = '\0';
    }
    row->count = count;
}

// ---------------------------------------------------------------------------------------------------------------------
// The header

static inline int table_name_letter(char c) { return c == ' ' || c == '-' ? '_' : tolower((uint8_t)c); }

// The column with the earliest of these names, "a|b|c", or -1. "Protein ID" is the same as "protein_id".
static inline int table_find(const TableRow* row, const char* names) {
    for (size_t length; *names; names += length + (names[length] == '|')) {
        length = strcspn(names, "|");
        for (int column = 0; column < row->count; column++) {
            TableField f = table_trimmed(row, column);
            if (row->text.data[f.start] == '#' && names[0] != '#') f.start++;  // a header written as a comment
            bool same = f.end - f.start == length;
            for (size_t i = 0; same && i < length; i++) {
                same = table_name_letter(row->text.data[f.start + i]) == table_name_letter(names[i]);
            }
            if (same) return column;
        }
    }
    return -1;
}

// Whether the first line has a column with one of these names. It only looks, so any reader can still take the file.
static inline bool table_header_in_view(const Input* in, const char* names) {
    TableRow row = {{NULL, 0, 0}, NULL, 0, 0, 1};
    size_t length = 0;
    while (in->at + length < in->end && in->at[length] != '\n' && in->at[length] != '\r') length++;
    text_append(&row.text, in->at, length);
    for (size_t at = 0; at <= row.text.length; at = row.fields[row.count - 1].end + 1) {
        TableField field = {at, at + strcspn(row.text.data + at, "\"" TABLE_DELIMITERS), 0};
        RESERVE(TableField, row.fields, row.capacity, row.count + 1);
        row.fields[row.count++] = field;
    }
    bool found = table_find(&row, names) >= 0;
    free(row.text.data), free(row.fields);
    return found;
}

// The delimiter on either side of a field, or else a comma.
static inline char table_delimiter_at(const TableRow* row, int column) {
    for (const char* d = TABLE_DELIMITERS; *d; d++) {
        if (row->fields[column].delimiter == *d || (column > 0 && row->fields[column - 1].delimiter == *d)) return *d;
    }
    return ',';
}

static inline void table_take_as_header(Table* t) {
    TableRow former = t->header;
    t->header = t->row;
    t->row = former;
}

// Sets the error for a column that is not there, with those that are.
static inline bool table_lacks(const Table* t, const char* names, Error* error) {
    Text found = {NULL, 0, 0};
    for (int i = 0; i < t->header.count && found.length < 600; i++) {
        text_printf(&found, "%s'%.40s'", i ? ", " : "", table_field(&t->header, i));
    }
    error_set(error, "%s:%" PRId64 ": no column is named '%.*s'; found %s; rename the right one", t->input->name,
              t->header.count ? t->header.line : 1, (int)strcspn(names, "|"), names, found.data ? found.data : "none");
    free(found.data);
    return false;
}

// Leaves the header in t->header; or, for the error, the likeliest row: the first with several fields.
static inline bool table_seek_header(Table* t, const char* names, Error* error) {
    for (int rows = 0; rows <= TABLE_MAX_TITLE_ROWS && table_read_row(t, error); rows++) {
        bool found = table_find(&t->row, names) >= 0;
        if (found || t->header.count == 0 || (table_filled(&t->header) < 2 && table_filled(&t->row) >= 2)) {
            table_take_as_header(t);
        }
        if (found) return true;
    }
    return false;
}

// Starts on a file from input_open_text, which the table then owns.
static inline bool table_start(Table* t, Input* input, const char* names, Error* error) {
    memset(t, 0, sizeof *t);
    t->input = input;
    if (!input) return false;
    if (!table_seek_header(t, names, error)) {
        if (!error->set) t->column = -1;
        return table_lacks(t, names, error);
    }
    // A title may be the very word that we look for. Then the header is the fuller row below it.
    while ((t->row_waiting = table_read_row(t, error)) && table_find(&t->row, names) >= 0 &&
           table_filled(&t->row) > table_filled(&t->header)) {
        table_take_as_header(t);
    }
    t->delimiter = table_delimiter_at(&t->header, table_find(&t->header, names));
    table_settle(&t->header, t->delimiter);
    t->column = table_find(&t->header, names);
    return t->column >= 0 ? !error->set : table_lacks(t, names, error);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

// Finds the header by a column with one of these names, "a|b|c". End with table_close, whatever this returns.
static inline bool table_open(Table* t, const char* path, const char* names, Error* error) {
    return table_start(t, input_open_text(path, "a table with a header row", error), names, error);
}

static inline void table_close(Table* t) {
    if (t->input) input_close(t->input);
    free(t->header.text.data), free(t->header.fields);
    free(t->row.text.data), free(t->row.fields);
    memset(t, 0, sizeof *t);
}

// Tables that were joined with `cat` repeat it.
static inline bool table_row_is_header(const Table* t) {
    for (int i = 0; i < t->header.count; i++) {
        if (strcmp(table_field(&t->row, i), table_field(&t->header, i)) != 0) return false;
    }
    return true;
}

// Reads the next row into t->row. False at the end of the file, or on an error.
static inline bool table_next(Table* t, Error* error) {
    do {
        if (error->set || !(t->row_waiting || table_read_row(t, error))) return false;
        t->row_waiting = false;
        table_settle(&t->row, t->delimiter);
    } while (table_row_is_header(t));
    // A delimiter inside a field has moved the rest to the right, and some other column into the place of ours.
    for (int i = t->header.count; i < t->row.count; i++) {
        if (!*table_field(&t->row, i)) continue;
        return FAIL_AT(error, t->input, t->row.line, "%d fields, but the header has %d; quote any field with %s in it",
                       t->row.count, t->header.count,
                       (t->delimiter == '\t' ? phrase("a tab") : phrase("'%c'", t->delimiter)).s);
    }
    return true;
}

// A field of this row as a number, with a decimal point or, unless commas part the fields, a decimal comma.
static inline bool table_number(double* number, const Table* t, int column) {
    const char* field = table_field(&t->row, column);
    Phrase digits = phrase("%s", field);
    char *comma = strchr(digits.s, ','), *end;
    if (comma && t->delimiter != ',') *comma = '.';
    *number = strtod(digits.s, &end);
    return end > digits.s && (size_t)(end - digits.s) == strlen(field);
}

#endif
