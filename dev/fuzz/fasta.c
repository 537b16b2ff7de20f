// FASTA, and tables of proteins. Residues are real tokens, and agree with a reader that is too simple to be wrong.
#include "saved.h"
// ...which must come first.
#include "../../host/fasta.h"

static bool was_table;

static void read_proteins(Text* told, Error* error) {
    Fasta f;
    if (fasta_open(&f, INPUT, error)) start_dripping(f.input);
    was_table = f.table.input != NULL;
    for (int64_t line = 0, records = 1; fasta_next(&f, error); line = f.line, records++) {
        REQUIRE(!error->set && f.line > line && f.records == records && f.repairs.unknown >= 0);
        for (const char* c = f.id; *c; c++) REQUIRE((uint8_t)*c > ' ');
        for (int64_t i = 0; i < f.length; i++) REQUIRE(f.residues[i] >= 'A' && f.residues[i] <= 'Z');
        REQUIRE(f.length >= 0 && !memchr(f.residues, 'J', (size_t)f.length));
        text_printf(told, "%" PRId64 " >%s %.*s\n", f.line, f.id, (int)f.length, f.residues);
    }
    REQUIRE(!fasta_next(&f, error));
    fasta_close(&f);
}

static const char* past_blanks(const char* c, const char* end) {
    while (c < end && is_blank(*c)) c++;
    return c;
}

static void end_record(Text* expected) {
    if (expected->length == 0) return;
    if (expected->data[expected->length - 1] == '*') expected->length--;
    for (char* c = expected->data + expected->length - 1; *c != ' '; c--) {
        if (*c == '*' || *c == 'J') *c = 'X';
    }
    text_printf(expected, "\n");
}

// The rules of docs/data.md, for plain FASTA that is known to be good.
static void compare_with_the_rules(const Text* told, const char* text, size_t count) {
    if (was_table || !is_plain(text, count)) return;
    Text expected = {NULL, 0, 0};
    const char *end = text + count, *stop;
    for (int line = 1; text < end; line++, text = stop + (stop < end)) {
        stop = (const char*)memchr(text, '\n', (size_t)(end - text));
        if (!stop) stop = end;
        const char* c = past_blanks(text, stop);
        if (c < stop && *c == '>') {
            end_record(&expected);
            text_printf(&expected, "%d >", line);
            for (c = past_blanks(c + 1, stop); c != stop && *c > ' '; c++) text_append(&expected, c, 1);
            text_printf(&expected, " ");
        } else if (c < stop && expected.length > 0 && !is_comment_mark(*c)) {
            for (; c < stop; c++) {
                if (isalpha(*c) || *c == '*') text_printf(&expected, "%c", toupper(*c));
            }
        }
    }
    end_record(&expected);
    REQUIRE(expected.data && strcmp(expected.data, told->data) == 0);
    free(expected.data);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    return fuzz_text(read_proteins, compare_with_the_rules, data, size);
}
