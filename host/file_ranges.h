// Turns the names that a user gave into files, with BioNeMo's ranges: x[000..049] and x_OP_000..049_CL_ both mean
// x000.csv to x049.csv.
#ifndef HOST_FILE_RANGES_H
#define HOST_FILE_RANGES_H

#include "flags.h"

enum { MAX_INPUT_FILES = 100000 };

// The length of the bracket that ends just before `digits` in a name, or 0.
static inline size_t opening_before(const char* name, const char* digits) {
    if (digits - name >= 4 && starts_with(digits - 4, "_OP_")) return 4;
    return digits > name && strchr("[({<", digits[-1]);
}

// The length of the bracket that the text starts with, or 0.
static inline size_t closing_at(const char* text) {
    if (starts_with(text, "_CL_")) return 4;
    return *text && strchr("])}>", *text);
}

typedef struct {
    const char *start, *end;  // in the name; NULL if it has no range
    int64_t first, last;
    int width;  // to which zeros fill the numbers
} Range;

static inline Range find_range(const char* name) {
    Range range = {NULL, NULL, 0, 0, 0};
    for (const char* dots = strstr(name, ".."); dots && !range.start; dots = strstr(dots + 1, "..")) {
        const char *first = dots, *last = dots + 2, *after = last + strspn(last, "0123456789");
        while (first > name && strchr("0123456789", first[-1])) first--;
        size_t open = opening_before(name, first), close = closing_at(after);
        if (!open || !close || first == dots || last == after || dots - first > 9 || after - last > 9) continue;
        Range found = {first - open, after + close, strtoll(first, NULL, 10), strtoll(last, NULL, 10),
                       *first == '0' ? (int)(dots - first) : 0};
        range = found;
    }
    return range;
}

// A name that exists as it stands is never taken for a range. `flag` is for messages.
static inline void files_add(FileList* files, const char* name, const char* flag, Error* error) {
    bool exists = strcmp(name, "-") == 0 || path_exists(name);
    Range r = find_range(name);
    if (!exists && r.start) {
        if (r.first > r.last) error_set(error, "%s: this range runs backwards; check %s", name, flag);
        for (int64_t i = r.first; i <= r.last && !error->set; i++) {
            Path one = path_printf("%.*s%0*" PRId64 "%s", (int)(r.start - name), name, r.width, i, r.end);
            files_add(files, one.s, flag, error);
        }
        return;
    }
    Path path = path_printf("%s", name);
    for (int i = 0; !exists && i < 2; i++) {
        Path longer = path_printf("%s%s", name, i ? ".csv.gz" : ".csv");
        if ((exists = path_exists(longer.s))) path = longer;
    }
    // A mistyped last name should not cost the hour spent on the first.
    if (strcmp(name, "-") != 0 && access(path.s, R_OK) != 0) {
        error_set(error, "%s: %s; check %s", name, strerror(errno), flag);
    }
    if (files->count == MAX_INPUT_FILES) error_set(error, "%s: over %d files; join some", flag, MAX_INPUT_FILES);
    if (error->set) return;
    RESERVE(const char*, files->paths, files->capacity, files->count + 1);
    files->paths[files->count++] = (const char*)checked(strdup(path.s));
}

// Replaces the names by the files that they stand for. End with files_free, whatever happens.
static inline void files_expand(FileList* names, const char* flag, Error* error) {
    FileList files = {NULL, 0, 0};
    for (int i = 0; i < names->count && !error->set; i++) files_add(&files, names->paths[i], flag, error);
    free(names->paths);
    *names = files;
}

static inline void files_free(FileList* files) {
    for (int i = 0; i < files->count; i++) free((void*)files->paths[i]);
    free(files->paths);
}

#endif
