// Strings: growing ones, paths, and numbers as people like to read them.
#ifndef HOST_TEXT_H
#define HOST_TEXT_H

#include "error.h"

// A string that grows. It starts as {NULL, 0, 0}, and its owner frees `data`.
typedef struct {
    char* data;
    size_t length, capacity;
} Text;

static inline void text_append(Text* text, const void* bytes, size_t count) {
    RESERVE(char, text->data, text->capacity, text->length + count + 1);
    memcpy(text->data + text->length, bytes, count);
    text->length += count;
    text->data[text->length] = '\0';
}

PRINTF_LIKE(2) static inline void text_printf(Text* text, const char* format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    size_t count = (size_t)vsnprintf(NULL, 0, format, arguments);
    RESERVE(char, text->data, text->capacity, text->length + count + 1);
    (void)vsnprintf(text->data + text->length, count + 1, format, again);
    text->length += count;
    va_end(again);
    va_end(arguments);
}

// Writes a code point as UTF-8, and returns how many bytes that took: at most 4.
static inline int utf8_encode(uint8_t* to, uint32_t code) {
    int count = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (int i = count - 1; i > 0; i--, code >>= 6) to[i] = (uint8_t)(0x80 | (code & 0x3f));
    to[0] = (uint8_t)(count == 1 ? code : (0xff00 >> count) | code);
    return count;
}

// The bytes in the character at s, or 0 if they are not UTF-8: that is, not what utf8_encode writes for a code point.
static inline int utf8_length(const char* s) {
    const uint8_t* bytes = (const uint8_t*)s;
    int count = *bytes < 0x80 ? 1 : *bytes < 0xe0 ? 2 : *bytes < 0xf0 ? 3 : 4;
    uint32_t code = count == 1 ? *bytes : *bytes & (0x7fu >> count);
    for (int i = 1; i < count; i++) {
        if (bytes[i] == 0) return 0;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    uint8_t again[4];
    bool exists = code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
    return exists && utf8_encode(again, code) == count && memcmp(again, s, (size_t)count) == 0 ? count : 0;
}

// UTF-16, and so JSON, writes a code point above 0xffff as two halves.
static inline bool is_first_half(uint32_t unit) { return (unit & 0xfc00) == 0xd800; }
static inline uint32_t join_halves(uint32_t first, uint32_t second) {
    return 0x10000 + ((first & 0x3ff) << 10) + (second & 0x3ff);
}

static inline bool starts_with(const char* s, const char* start) { return strncmp(s, start, strlen(start)) == 0; }

static inline bool ends_with(const char* s, const char* end) {
    return strlen(s) >= strlen(end) && strcmp(s + strlen(s) - strlen(end), end) == 0;
}

// Paths and short phrases are values, so nobody has to free them: fopen(path_in(folder, "config.json").s, "r").
typedef struct {
    char s[4096];
} Path;

typedef struct {
    char s[64];
} Phrase;

PRINTF_LIKE(1) static inline Path path_printf(const char* format, ...) {
    Path path;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path.s, sizeof path.s, format, arguments);
    va_end(arguments);
    if (length >= (int)sizeof path.s) DIE("%.60s...: this path is too long; use a shorter one", path.s);
    return path;
}

static inline Path path_in(const char* folder, const char* name) { return path_printf("%s/%s", folder, name); }

PRINTF_LIKE(1) static inline Phrase phrase(const char* format, ...) {
    Phrase p;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(p.s, sizeof p.s, format, arguments);
    va_end(arguments);
    return p;
}

// 7,512,353
static inline Phrase with_commas(int64_t n) {
    Phrase digits = phrase("%" PRId64, n), p = {""};
    size_t length = strlen(digits.s), at = 0;
    for (size_t i = 0; i < length; i++) {
        if (i > 0 && (length - i) % 3 == 0 && digits.s[i - 1] != '-') p.s[at++] = ',';
        p.s[at++] = digits.s[i];
    }
    return p;
}

// The fewest digits that read back as the same number: 0.1, not 0.10000000000000001.
static inline Phrase exactly(double x) {
    int digits = 15;
    while (digits < 17 && strtod(phrase("%.*g", digits, x).s, NULL) != x) digits++;
    return phrase("%.*g", digits, x);
}

static inline Phrase as_bytes(double bytes) {
    if (bytes < 1e6) return phrase("%.0f kB", bytes / 1e3);
    return bytes < 1e9 ? phrase("%.0f MB", bytes / 1e6) : phrase("%.1f GB", bytes / 1e9);
}

static inline Phrase as_duration(double seconds) {
    int64_t s = (int64_t)(seconds < 1e15 ? seconds + 0.5 : 1e15), m = s / 60, h = m / 60;
    if (h >= 24) return phrase("%" PRId64 "d %02dh", h / 24, (int)(h % 24));
    if (h > 0) return phrase("%dh %02dm", (int)h, (int)(m % 60));
    return m > 0 ? phrase("%dm %02ds", (int)m, (int)(s % 60)) : phrase("%ds", (int)s);
}

#endif
