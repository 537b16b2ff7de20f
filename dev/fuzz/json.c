// JSON. Whatever is accepted is a sound tree, comes back the same when written out, and is refused without its end.
#include "../../host/json.h"

#include "fuzz.h"

static void check_number(const Json* value) {
    char* end;
    double number = strtod(value->text, &end);
    REQUIRE(end > value->text && *end == '\0' && json_number(value, -1) == number);
    int64_t integer = json_integer(value, 0);
    REQUIRE(integer != json_integer(value, 1) || (double)integer == number);  // unless it is the fallback
}

// Writes a value out, and checks it on the way. `line` is that of the value before it.
static void print(Text* text, const Json* value, int depth, int* line) {
    REQUIRE(depth == 1 || value->line >= *line);
    if (depth > 1) *line = value->line;
    if (value->type != JSON_OBJECT && value->type != JSON_ARRAY) {
        REQUIRE(value->text && !value->first);
        if (value->type == JSON_NUMBER) check_number(value);
        value->type == JSON_STRING ? json_quote(text, value->text) : text_printf(text, "%s", value->text);
        return;
    }
    bool object = value->type == JSON_OBJECT;
    REQUIRE(depth <= JSON_MAX_DEPTH && !value->text);
    text_printf(text, object ? "{" : "[");
    for (const Json* m = value->first; m; m = m->next) {
        REQUIRE((m->key != NULL) == object);
        if (m->key && !m->next) REQUIRE(json_get(value, m->key) == m);
        if (m->key) json_quote(text, m->key), text_printf(text, ":");
        print(text, m, depth + 1, line);
        if (m->next) text_printf(text, ",");
    }
    text_printf(text, object ? "}" : "]");
}

static bool same_text(const char* a, const char* b) { return a && b ? strcmp(a, b) == 0 : a == b; }

static bool same_values(const Json* a, const Json* b) {
    for (; a && b; a = a->next, b = b->next) {
        if (a->type != b->type || !same_text(a->key, b->key) || !same_text(a->text, b->text)) return false;
        if (!same_values(a->first, b->first)) return false;
    }
    return a == b;
}

static void check_tree(const Json* root, int lines) {
    Text text = {NULL, 0, 0};
    int line = 1;
    print(&text, root, 1, &line);
    REQUIRE(root->type == JSON_OBJECT && line <= lines);
    Error error = NO_ERROR;
    Json* again = json_parse(text.data, text.length, INPUT, &error);
    REQUIRE(same_values(root, again));
    REQUIRE(!json_parse(text.data, text.length - 1, INPUT, &error));
    json_free(again);
    free(text.data);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    int lines = 1;
    for (size_t i = 0; i < size; i++) lines += data[i] == '\n';
    Error error = NO_ERROR, cause = NO_ERROR;
    Json* root = json_parse((const char*)data, size, INPUT, &error);
    REQUIRE((root == NULL) == error.set);
    if (root) {
        check_tree(root, lines);
        if (json_check_format(root, "format", 1, INPUT, &cause) != FORMAT_KNOWN) require_clear(&cause, INPUT);
    } else {
        require_clear(&error, INPUT ":");
        long line = strtol(error.message + strlen(INPUT ":"), NULL, 10);
        REQUIRE(line >= 1 && line <= lines);
    }
    json_free(root);
    return 0;
}
