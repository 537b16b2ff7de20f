// Tables. Fields are trimmed and within their row, and the rows come back the same when saved as strict CSV.
#include "saved.h"
// ...which must come first.
#include "../../host/table.h"

#define COLUMN "sequence|mutant"

static bool ambiguous;  // a row names the column too, so it may be taken for the header

// With every field in quotes.
static void print_row(Text* told, const Table* t, const TableRow* row) {
    for (int i = 0; i < t->header.count; i++) {
        const char* field = table_field(row, i);
        size_t length = strlen(field);
        REQUIRE(length == 0 || (!isspace((uint8_t)field[0]) && !isspace((uint8_t)field[length - 1])));
        REQUIRE(i >= row->count || row->fields[i].start + length == row->fields[i].end);
        text_printf(told, "\"");
        for (const char* c = field; *c; c++) text_append(told, *c == '"' ? "\"\"" : c, *c == '"' ? 2 : 1);
        text_printf(told, "\"%c", i + 1 < t->header.count ? t->delimiter : '\n');
    }
    REQUIRE(!*table_field(row, -1) && !*table_field(row, t->header.count));
}

static void read_rows(Text* told, Error* error) {
    Table t;
    ambiguous = false;
    if (table_open(&t, INPUT, COLUMN, error)) {
        start_dripping(t.input);
        REQUIRE(t.column >= 0 && t.column < t.header.count && strchr(TABLE_DELIMITERS, t.delimiter));
        print_row(told, &t, &t.header);
    }
    for (int64_t line = t.header.line; table_next(&t, error); line = t.row.line) {
        REQUIRE(!error->set && t.row.line > line && table_filled(&t.row) > 0);
        ambiguous |= table_find(&t.row, COLUMN) >= 0;
        print_row(told, &t, &t.row);
        double number;
        if (table_number(&number, &t, t.column)) REQUIRE(*table_field(&t.row, t.column));
    }
    table_close(&t);
}

static void read_back(const Text* told, const char* text, size_t count) {
    (void)text, (void)count;
    if (!ambiguous && !strstr(told->data, "ustar")) require_told(told, read_rows, told->data, told->length);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) { return fuzz_text(read_rows, read_back, data, size); }
