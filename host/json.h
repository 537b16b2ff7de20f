// JSON: a strict parser into a tree, and quoting for those who write it.
#ifndef HOST_JSON_H
#define HOST_JSON_H

#include "input.h"

// The depth bounds the stack. The other two bound the heap, to 200 MB: a value costs far more than its two bytes.
enum { JSON_MAX_BYTES = 16 << 20, JSON_MAX_DEPTH = 64, JSON_MAX_VALUES = 1 << 20 };

typedef enum { JSON_NULL, JSON_BOOL, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonType;

typedef struct Json {
    JsonType type;
    int line;
    char* key;           // in an object
    char* text;          // a string's content, or anything else that is not a container as it was written
    struct Json* first;  // member of an array or an object
    struct Json* next;
} Json;

static inline void json_free(Json* value) {
    while (value) {
        Json* next = value->next;
        json_free(value->first);
        free(value->key);
        free(value->text);
        free(value);
        value = next;
    }
}

typedef struct {
    const char *name, *at, *end;
    int line, values;
    Error* error;
} JsonParser;

static inline bool json_expected(JsonParser* p, const char* what) {
    return FAIL(p->error, "%s:%d: not valid JSON: expected %s%s", p->name, p->line, what,
                p->at == p->end ? ", but the text ends" : "");
}

static inline bool json_over_limit(JsonParser* p, int limit, const char* what) {
    return FAIL(p->error, "%s:%d: JSON may have %s %s at most; is it the right file?", p->name, p->line,
                with_commas(limit).s, what);
}

static inline bool json_eat(JsonParser* p, const char* any_of) {
    if (p->at == p->end || *p->at == '\0' || !strchr(any_of, *p->at)) return false;
    p->line += *p->at++ == '\n';
    return true;
}

static inline bool json_eat_all(JsonParser* p, const char* any_of) {
    const char* start = p->at;
    while (json_eat(p, any_of)) continue;
    return p->at > start;
}

static inline bool json_eat_word(JsonParser* p, const char* word) {
    if ((size_t)(p->end - p->at) < strlen(word) || memcmp(p->at, word, strlen(word)) != 0) return false;
    p->at += strlen(word);
    return true;
}

static inline bool json_eat_token(JsonParser* p, const char* token) {
    json_eat_all(p, " \t\r\n");
    return json_eat(p, token);
}

static inline bool json_eat_number(JsonParser* p) {
    const char* digits = "0123456789";
    json_eat(p, "-");
    if (!json_eat(p, "0") && !json_eat_all(p, digits)) return false;
    if (json_eat(p, ".") && !json_eat_all(p, digits)) return false;
    if (!json_eat(p, "eE")) return true;
    json_eat(p, "+-");
    return json_eat_all(p, digits);
}

// The four digits after \u, or 0 if they are not there.
static inline uint32_t json_parse_hex(JsonParser* p) {
    char digits[5] = "";
    for (int i = 0; i < 4; i++) {
        if (!json_eat(p, "0123456789abcdefABCDEF")) return 0;
        digits[i] = p->at[-1];
    }
    return (uint32_t)strtoul(digits, NULL, 16);
}

// The code point after a backslash, or 0: a C string could not hold \u0000 anyway.
static inline uint32_t json_parse_escape(JsonParser* p) {
    const char *written = "\"\\/bfnrt", *meant = "\"\\/\b\f\n\r\t";
    if (json_eat(p, written)) return (uint32_t)meant[strchr(written, p->at[-1]) - written];
    uint32_t code = json_eat(p, "u") ? json_parse_hex(p) : 0;
    JsonParser ahead = *p;
    uint32_t second = is_first_half(code) && json_eat_word(&ahead, "\\u") ? json_parse_hex(&ahead) : 0;
    if ((second & 0xfc00) != 0xdc00) return code;
    *p = ahead;
    return join_halves(code, second);
}

// JSON is UTF-8, and a path need not be. Like Python, we write a stray byte b as the code 0xdc00 + b, which means
// nothing else on its own.
enum { STRAY_BYTE = 0xdc00 };

// From after the opening quote.
static inline bool json_parse_string(char** to, JsonParser* p) {
    Text text = {NULL, 0, 0};
    text_append(&text, "", 0);
    while (!p->error->set && !json_eat(p, "\"")) {
        if (p->at == p->end || (unsigned char)*p->at < ' ') {
            json_expected(p, "a closing quote");
        } else if (json_eat(p, "\\")) {
            uint32_t code = json_parse_escape(p);
            uint8_t bytes[4] = {(uint8_t)code};
            bool stray = code >= STRAY_BYTE + 0x80 && code <= STRAY_BYTE + 0xff;
            if (code == 0) json_expected(p, "an escape such as \\\\ or \\n");
            text_append(&text, bytes, stray ? 1 : (size_t)utf8_encode(bytes, code));
        } else {
            text_append(&text, p->at++, 1);
        }
    }
    *to = text.data;
    return !p->error->set;
}

static inline bool json_parse_value(Json* value, JsonParser* p, int depth);

// From after the opening bracket.
static inline bool json_parse_members(Json* parent, JsonParser* p, int depth) {
    bool object = parent->type == JSON_OBJECT;
    if (depth > JSON_MAX_DEPTH) return json_over_limit(p, JSON_MAX_DEPTH, "levels");
    if (json_eat_token(p, object ? "}" : "]")) return true;
    Json** link = &parent->first;
    do {
        Json* member = *link = NEW(Json, 1);
        link = &member->next;
        if (object && !json_eat_token(p, "\"")) return json_expected(p, "a name in double quotes");
        if (object && !json_parse_string(&member->key, p)) return false;
        if (object && !json_eat_token(p, ":")) return json_expected(p, "':'");
        if (!json_parse_value(member, p, depth + 1)) return false;
    } while (json_eat_token(p, ","));
    return json_eat_token(p, object ? "}" : "]") || json_expected(p, object ? "',' or '}'" : "',' or ']'");
}

static inline bool json_parse_value(Json* value, JsonParser* p, int depth) {
    json_eat_all(p, " \t\r\n");
    value->line = p->line;
    if (++p->values > JSON_MAX_VALUES) return json_over_limit(p, JSON_MAX_VALUES, "values");
    const char* start = p->at;
    if (json_eat(p, "{[")) {
        value->type = *start == '{' ? JSON_OBJECT : JSON_ARRAY;
        return json_parse_members(value, p, depth);
    }
    if (json_eat(p, "\"")) {
        value->type = JSON_STRING;
        return json_parse_string(&value->text, p);
    }
    if (json_eat_word(p, "true") || json_eat_word(p, "false")) {
        value->type = JSON_BOOL;
    } else if (!json_eat_word(p, "null")) {
        value->type = JSON_NUMBER;
        if (!json_eat_number(p)) return json_expected(p, "a value");
    }
    value->text = (char*)checked(strndup(start, (size_t)(p->at - start)));
    return true;
}

// All our JSON is one object. On failure, `root` keeps the members so far, the last of them perhaps unfinished.
static inline bool json_parse_into(Json* root, const char* text, size_t length, const char* name, Error* error) {
    JsonParser p = {name, text, text + length, 1, 0, error};
    root->type = JSON_OBJECT;
    if (!json_eat_token(&p, "{")) return json_expected(&p, "'{'");
    if (!json_parse_members(root, &p, 1)) return false;
    json_eat_all(&p, " \t\r\n");
    return p.at == p.end || json_expected(&p, "nothing after the closing '}'");
}

// NULL on failure; `name` is for the message.
static inline Json* json_parse(const char* text, size_t length, const char* name, Error* error) {
    Json* root = NEW(Json, 1);
    if (json_parse_into(root, text, length, name, error)) return root;
    json_free(root);
    return NULL;
}

static inline Json* json_read(const char* path, Error* error) {
    Text text = {NULL, 0, 0};
    Json* root = read_text(&text, path, JSON_MAX_BYTES, error) ? json_parse(text.data, text.length, path, error) : NULL;
    free(text.data);
    return root;
}

// The getters take NULL, so they can be chained, and give `fallback` unless the value has the right type.
// Of members with the same key the last counts, as in Python: we must read a config.json as transformers does.
static inline const Json* json_get(const Json* object, const char* key) {
    const Json* found = NULL;
    for (const Json* m = object && object->type == JSON_OBJECT ? object->first : NULL; m; m = m->next) {
        if (m->key && strcmp(m->key, key) == 0) found = m;
    }
    return found;
}

// Of an array or an object.
static inline int json_length(const Json* value) {
    int length = 0;
    for (const Json* m = value ? value->first : NULL; m; m = m->next) length++;
    return length;
}

static inline const char* json_string(const Json* value, const char* fallback) {
    return value && value->type == JSON_STRING ? value->text : fallback;
}

static inline double json_number(const Json* value, double fallback) {
    return value && value->type == JSON_NUMBER && value->text ? strtod(value->text, NULL) : fallback;
}

static inline int64_t json_integer(const Json* value, int64_t fallback) {
    if (!value || value->type != JSON_NUMBER) return fallback;
    char* end;
    errno = 0;
    int64_t integer = strtoll(value->text, &end, 10);
    if (*end == '.') end += 1 + strspn(end + 1, "0");  // some tools write 320 as 320.0
    return *end == '\0' && errno == 0 ? integer : fallback;
}

// Each of our formats names itself and its version.
typedef enum { FORMAT_KNOWN, FORMAT_NEWER, FORMAT_FOREIGN } FormatMatch;

static inline FormatMatch json_check_format(const Json* root, const char* format, int newest, const char* path,
                                            Error* error) {
    int64_t version = json_integer(json_get(root, "version"), 0);
    if (strcmp(json_string(json_get(root, "format"), ""), format) != 0 || version < 1) {
        error_set(error, "%s: expected \"format\": \"%s\" and a \"version\"", path, format);
        return FORMAT_FOREIGN;
    }
    if (version <= newest) return FORMAT_KNOWN;
    error_set(error, "%s: version %" PRId64 " is newer than this program's %d; update esm2.c", path, version, newest);
    return FORMAT_NEWER;
}

static inline void json_quote(Text* text, const char* s) {
    text_append(text, "\"", 1);
    for (int length; *s; s += length ? length : 1) {
        length = utf8_length(s);
        if (length == 0 || (uint8_t)*s < ' ') {
            text_printf(text, "\\u%04x", (length ? 0 : STRAY_BYTE) + (uint8_t)*s);
        } else {
            text_printf(text, "%s%.*s", *s == '"' || *s == '\\' ? "\\" : "", length, s);
        }
    }
    text_append(text, "\"", 1);
}

#endif
