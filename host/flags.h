// Command-line flags from one table, which parsing, --help and JSON configs all walk.
#ifndef HOST_FLAGS_H
#define HOST_FLAGS_H

#include <math.h>
#include <stddef.h>

#include "json.h"
#include "version.h"

typedef enum {
    FLAG_SWITCH,   // bool
    FLAG_INTEGER,  // int64_t, from `least` to `most`
    FLAG_REAL,     // double, likewise
    FLAG_CHOICE,   // int64_t: the place of the word in `value`, which reads "a|b|c"
    FLAG_PATH,     // Path
    FLAG_TEXT,     // Path, though it names no file
    FLAG_FILES,    // FileList
    FLAG_HEADING,  // only a line of --help
    FLAG_FOREIGN   // another program's flag: `help` says what to use instead
} FlagType;

// What happens if a setting differs when a run is resumed.
typedef enum {
    KIND_COMMAND,     // not a setting: it is not saved, and a config cannot hold it
    KIND_SHORTHAND,   // another way to give a setting: a config can hold it, but only that setting is saved
    KIND_IDENTITY,    // refused, because it would be a different run
    KIND_ADJUSTABLE,  // logged
    KIND_MACHINE      // chosen anew at each start
} FlagKind;

typedef struct {
    const char* names;  // "name|other-spelling"; NULL ends the table
    FlagType type;
    FlagKind kind;
    size_t offset;  // of its value in the program's struct
    double least, most;
    const char* value;  // as --help shows it
    const char* help;
} Flag;

// A flag that is no setting, in a program whose struct is called Options.
#define OPTION(name, type, field, least, most, value, help) \
    { name, type, KIND_COMMAND, offsetof(Options, field), least, most, value, help }
#define HEADING(text) \
    { "", FLAG_HEADING, KIND_COMMAND, 0, 0, 0, "", text }
#define FOREIGN(names, advice) \
    { names, FLAG_FOREIGN, KIND_COMMAND, 0, 0, 0, "", advice }
#define END_OF_FLAGS \
    { NULL, FLAG_HEADING, KIND_COMMAND, 0, 0, 0, "", "" }

typedef struct {
    const char** paths;
    int count, capacity;
} FileList;

enum { MAX_FLAGS = 128 };

// A table, the struct that it fills, and which of its flags the user gave.
typedef struct {
    const Flag* table;
    void* values;
    bool given[MAX_FLAGS];
} Flags;

// Word i of "a|b|c", or an empty one past the end.
static inline Phrase nth_word(const char* words, int64_t i) {
    for (; i > 0 && *words; words++) i -= *words == '|';
    return phrase("%.*s", (int)strcspn(words, "|"), words);
}

static inline int64_t word_index(const char* words, const char* word) {
    for (int64_t i = 0; nth_word(words, i).s[0]; i++) {
        if (strcmp(nth_word(words, i).s, word) == 0) return i;
    }
    return -1;
}

static inline Phrase swap_character(Phrase p, char from, char to) {
    for (char* c = p.s; (c = strchr(c, from)) != NULL;) *c = to;
    return p;
}

static inline Phrase flag_name(const Flag* flag) { return nth_word(flag->names, 0); }

// Whether the user gave the flag that fills `field`.
static inline bool flag_given(const Flags* flags, const void* field) {
    for (int i = 0; flags->table[i].names; i++) {
        if (flags->given[i] && (const char*)flags->values + flags->table[i].offset == field) return true;
    }
    return false;
}

// ---------------------------------------------------------------------------------------------------------------------
// One flag's value

// Takes 500_000 and 5e5 too.
static inline bool flag_parse_number(void* field, const Flag* flag, const char* text) {
    Phrase digits = {""};
    size_t length = 0;
    for (const char* c = text; *c; c++) {
        if (!strchr("0123456789+-.eE_", *c) || length == sizeof digits.s - 1) return false;
        if (*c != '_') digits.s[length++] = *c;
    }
    char* end;
    double x = strtod(digits.s, &end);
    if (length == 0 || *end != '\0' || !(x >= flag->least && x <= flag->most)) return false;
    if (flag->type == FLAG_REAL) {
        *(double*)field = x;
        return true;
    }
    int64_t exact = strtoll(digits.s, &end, 10);  // a double would round a long seed
    *(int64_t*)field = *end == '\0' ? exact : (int64_t)x;
    return x == floor(x);
}

// `place` starts a message: "--lr", or "run.json:3: \"lr\"".
static inline bool flag_set(Flags* flags, const Flag* flag, const char* text, const char* place, Error* error) {
    void* field = (char*)flags->values + flag->offset;
    flags->given[flag - flags->table] = true;
    if (flag->type == FLAG_INTEGER || flag->type == FLAG_REAL) {
        return flag_parse_number(field, flag, text) ||
               FAIL(error, "%s takes a %snumber from %s to %s, not '%s'", place,
                    flag->type == FLAG_INTEGER ? "whole " : "", exactly(flag->least).s, exactly(flag->most).s, text);
    }
    if (flag->type == FLAG_CHOICE) {
        *(int64_t*)field = word_index(flag->value, text);
        return *(int64_t*)field >= 0 || FAIL(error, "%s takes one of %s, not '%s'", place, flag->value, text);
    }
    if (text[0] == '\0') {
        return FAIL(error, "%s takes %s, not an empty string", place, flag->type == FLAG_TEXT ? flag->value : "a path");
    }
    if (flag->type == FLAG_FILES) {
        FileList* list = (FileList*)field;
        RESERVE(const char*, list->paths, list->capacity, list->count + 1);
        list->paths[list->count++] = text;
        return true;
    }
    int length = (int)strlen(text);
    while (length > 1 && text[length - 1] == '/') length--;
    *(Path*)field = path_printf("%.*s", length, text);
    return true;
}

// A setting's value as the user would type it.
static inline Path flag_show(const Flag* flag, const void* values) {
    const void* field = (const char*)values + flag->offset;
    if (flag->type == FLAG_INTEGER) return path_printf("%" PRId64, *(const int64_t*)field);
    if (flag->type == FLAG_REAL) return path_printf("%s", exactly(*(const double*)field).s);
    if (flag->type == FLAG_CHOICE) return path_printf("%s", nth_word(flag->value, *(const int64_t*)field).s);
    return *(const Path*)field;
}

static inline void flag_copy(const Flag* flag, void* to, const void* from) {
    size_t size = flag->type == FLAG_PATH || flag->type == FLAG_TEXT ? sizeof(Path) : sizeof(int64_t);
    memcpy((char*)to + flag->offset, (const char*)from + flag->offset, size);
}

// ---------------------------------------------------------------------------------------------------------------------
// Finding a flag

// How many characters must be added, removed or changed to turn a into b.
static inline int edit_distance(Phrase a, Phrase b) {
    int row[sizeof b.s], n = (int)strlen(b.s);
    for (int j = 0; j <= n; j++) row[j] = j;
    for (int i = 0; a.s[i]; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= n; j++) {
            int changed = diagonal + (a.s[i] != b.s[j - 1]), skipped = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = changed < skipped ? changed : skipped;
        }
    }
    return row[n];
}

// Dashes and underscores are the same. `place` is the name as the user wrote it, and where.
static inline const Flag* flag_find(const Flag* table, Phrase name, const char* place, Error* error) {
    name = swap_character(name, '_', '-');
    Phrase nearest = {""};
    int least = 1000;
    for (const Flag* flag = table; flag->names; flag++) {
        if (word_index(flag->names, name.s) >= 0) {
            if (flag->type != FLAG_FOREIGN) return flag;
            error_set(error, "%s is BioNeMo's; %s", place, flag->help);
            return NULL;
        }
        for (int i = 0; flag->type != FLAG_FOREIGN && nth_word(flag->names, i).s[0]; i++) {
            Phrase known = nth_word(flag->names, i);
            int distance = strlen(name.s) > 2 && strstr(known.s, name.s) ? 1 : edit_distance(name, known);
            if (distance < least) least = distance, nearest = known;
        }
    }
    error_set(error, "%s is unknown; did you mean --%s? --help lists them all", place, nearest.s);
    return NULL;
}

// ---------------------------------------------------------------------------------------------------------------------
// The command line

static inline void flags_print_help(const Flag* table) {
    enum { MARGIN = 32 };
    for (const Flag* flag = table; flag->names; flag++) {
        if (flag->type == FLAG_HEADING) printf("%s%s\n", flag == table ? "" : "\n", flag->help);
        if (flag->type == FLAG_HEADING || flag->type == FLAG_FOREIGN) continue;
        int used = printf("  --%s %s", flag_name(flag).s, flag->value);
        if (used >= MARGIN) printf("\n");
        printf("%*s%s\n", used >= MARGIN ? MARGIN : MARGIN - used, "", flag->help);
        int i = 1;
        for (; nth_word(flag->names, i).s[0]; i++) {
            printf("%*s%s --%s", i == 1 ? MARGIN : 0, "", i == 1 ? "also spelled" : " and", nth_word(flag->names, i).s);
        }
        if (i > 1) printf("\n");
    }
    printf("\n--version prints the release.\n");
    finish_stdout();
}

// Reads the flag at argv[at] with its values, and returns where the next one starts.
static inline int flags_parse_one(Flags* flags, int argc, char** argv, int at, Error* error) {
    const char *word = argv[at++], *equals = strchr(word, '=');
    Phrase written = phrase("%.*s", (int)strcspn(word, "="), word);
    if (word[0] != '-') error_set(error, "'%s' does not follow a flag that takes it; see --help", word);
    const Flag* flag = flag_find(flags->table, phrase("%s", written.s + strspn(written.s, "-")), written.s, error);
    if (!flag || error->set) return at;
    if (flag->type == FLAG_SWITCH) {
        if (equals) error_set(error, "%s takes no value", written.s);
        flags->given[flag - flags->table] = *((bool*)flags->values + flag->offset) = true;
        return at;
    }
    int values = 0;
    if (equals) values++, flag_set(flags, flag, equals + 1, written.s, error);
    for (; at < argc && !starts_with(argv[at], "--") && (values == 0 || flag->type == FLAG_FILES); values++) {
        flag_set(flags, flag, argv[at++], written.s, error);
    }
    if (values == 0) error_set(error, "%s needs a value: %s %s", written.s, written.s, flag->value);
    return at;
}

// Takes `--a b` and `--a=b`. Exits after --help and --version, and on bad usage.
static inline void flags_parse(Flags* flags, int argc, char** argv) {
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) flags_print_help(flags->table), exit(0);
        if (strcmp(argv[i], "--version") == 0) print_version();
    }
    Error error = NO_ERROR;
    for (int at = 1; at < argc && !error.set;) at = flags_parse_one(flags, argc, argv, at, &error);
    if (error.set) DIE_USAGE("%s", error.message);
}

// ---------------------------------------------------------------------------------------------------------------------
// Settings as JSON: "num_steps": 600 for --num-steps 600

// Null stands for a setting that is not given. "format" and "version" are left to the caller.
static inline bool flags_from_json(Flags* flags, const Json* object, const char* path, Error* error) {
    for (const Json* m = object->first; m; m = m->next) {
        if (strcmp(m->key, "format") == 0 || strcmp(m->key, "version") == 0) continue;
        Path place = path_printf("%.1000s:%d: \"%.60s\"", path, m->line, m->key);
        const Flag* flag = flag_find(flags->table, phrase("%s", m->key), place.s, error);
        if (!flag) return false;
        if (flag->kind == KIND_COMMAND) return FAIL(error, "%s belongs on the command line; remove it", place.s);
        if (flags->given[flag - flags->table]) return FAIL(error, "%s is set twice; remove one", place.s);
        if (m->type == JSON_NULL) continue;
        if (m->type != JSON_NUMBER && m->type != JSON_STRING)
            return FAIL(error, "%s takes a number or a string", place.s);
        if (!flag_set(flags, flag, m->text, place.s, error)) return false;
    }
    return true;
}

// Appends each setting as a member of an object that already has one.
static inline void flags_to_json(Text* text, const Flag* table, const void* values) {
    for (const Flag* flag = table; flag->names; flag++) {
        if (flag->kind == KIND_COMMAND || flag->kind == KIND_SHORTHAND) continue;
        Path shown = flag_show(flag, values);
        text_printf(text, ",\n  \"%s\": ", swap_character(flag_name(flag), '-', '_').s);
        if (flag->type == FLAG_INTEGER || flag->type == FLAG_REAL || !shown.s[0]) {
            text_printf(text, "%s", shown.s[0] ? shown.s : "null");
        } else {
            json_quote(text, shown.s);
        }
    }
}

#endif
