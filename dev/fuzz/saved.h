// What the targets for text share: however a file was saved, a reader must say the same about it.
//
// An input is the text, and then two bytes that choose the other way to save it.
#ifndef FUZZ_SAVED_H
#define FUZZ_SAVED_H

#include "fuzz.h"

// Inputs are smaller than a chunk. To get the faults that lie where two chunks meet, we shorten the reader's reads.
static size_t longest_read, drip_bytes;

static inline size_t short_fread(void* to, size_t size, size_t count, FILE* stream) {
    return fread(to, size, longest_read && longest_read < count ? longest_read : count, stream);
}

#define fread short_fread
#include "../../host/input.h"
#undef fread

// A reader may rely on a full first chunk to tell the kind of file. So a target calls this once it is open.
static inline void start_dripping(Input* in) {
    if (!in || !drip_bytes) return;
    REQUIRE(fseek(in->stream, in->at - in->end, SEEK_CUR) == 0);
    in->end = in->at;
    longest_read = drip_bytes;
}

// Reads the file INPUT to its end, and writes down all that it was told.
typedef void (*Reader)(Text* told, Error* error);

// What a reader makes of these bytes, with its refusal at the end. The caller frees it.
static inline Text transcript(Reader reader, const char* bytes, size_t count, bool* accepted) {
    put_file(INPUT, bytes, count);
    Text told = {NULL, 0, 0};
    Error error = NO_ERROR;
    reader(&told, &error);
    longest_read = drip_bytes = 0;
    if (error.set) require_clear(&error, INPUT ":");
    text_printf(&told, "%s", error.message);
    *accepted = !error.set;
    return told;
}

static inline void require_told(const Text* expected, Reader reader, const char* bytes, size_t count) {
    bool accepted;
    Text told = transcript(reader, bytes, count, &accepted);
    bool same = told.data && expected->data && strcmp(told.data, expected->data) == 0;
    if (!same) (void)fprintf(stderr, "expected:\n%s\nbut got:\n%s\n", expected->data, told.data);
    REQUIRE(same);
    free(told.data);
}

// A gzip member that stores its text as it is, which is quick to make and has the right checksum.
static inline void append_gzip(Text* file, const char* text, size_t count) {
    uint16_t lengths[2] = {(uint16_t)count, (uint16_t)~count};
    uint32_t trailer[2] = {checksum(0, text, count), (uint32_t)count};
    text_append(file, "\x1f\x8b\x08\0\0\0\0\0\0\x03\x01", 11);
    text_append(file, lengths, sizeof lengths);
    text_append(file, text, count);
    text_append(file, trailer, sizeof trailer);
}

// Whether it is ASCII with Unix line endings, and would not look like a tar archive if its bytes moved.
static inline bool is_plain(const char* text, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if ((uint8_t)text[i] > 127 || text[i] == '\r' || (count - i >= 5 && memcmp(text + i, "ustar", 5) == 0)) {
            return false;
        }
    }
    return true;
}

typedef enum { DRIPPING, GZIP, GZIP_CUT_SHORT, CRLF, LONE_CR, UTF8_MARK, UTF16_LITTLE, UTF16_BIG, WAYS } Way;

static inline void append_recoded(Text* file, const char* text, size_t count, Way way) {
    const char* mark = way == UTF8_MARK ? "\xef\xbb\xbf" : way == UTF16_LITTLE ? "\xff\xfe" : "\xfe\xff";
    text_printf(file, "%s", way >= UTF8_MARK ? mark : "");
    for (const char* c = text; c < text + count; c++) {
        if (way == UTF16_BIG) text_append(file, "", 1);
        if (*c == '\n' && (way == CRLF || way == LONE_CR)) text_append(file, "\r", 1);
        if (*c != '\n' || way != LONE_CR) text_append(file, c, 1);
        if (way == UTF16_LITTLE) text_append(file, "", 1);
    }
}

static inline void check_saved_otherwise(const Text* told, Reader reader, const char* text, size_t count, Way way,
                                         size_t number) {
    bool gzip = count >= 2 && memcmp(text, "\x1f\x8b", 2) == 0;
    bool utf16 = count >= 2 && (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0);
    Text file = {NULL, 0, 0};
    if (way == DRIPPING && !gzip && !utf16) {
        drip_bytes = 1 + number % 40;
        require_told(told, reader, text, count);
    } else if (way == GZIP && !gzip) {
        size_t half = count * number / 255;
        append_gzip(&file, text, half);
        append_gzip(&file, text + half, count - half);
        require_told(told, reader, file.data, file.length);
    } else if (way == GZIP_CUT_SHORT) {
        bool accepted;
        append_gzip(&file, text, count);
        free(transcript(reader, file.data, 2 + (file.length - 3) * number / 255, &accepted).data);
        REQUIRE(!accepted);
    } else if (way >= CRLF && is_plain(text, count)) {
        append_recoded(&file, text, count, way);
        drip_bytes = way == CRLF ? number % 4 : 0;
        require_told(told, reader, file.data, file.length);
    }
    free(file.data);
}

// `check_accepted` adds what the target knows about its own format.
static inline int fuzz_text(Reader reader, void (*check_accepted)(const Text* told, const char* text, size_t count),
                            const uint8_t* data, size_t size) {
    if (size < 2) return 0;
    const char* text = (const char*)data;
    size_t count = size - 2;
    bool accepted;
    Text told = transcript(reader, text, count, &accepted);
    if (accepted) check_accepted(&told, text, count);
    check_saved_otherwise(&told, reader, text, count, (Way)(data[count] % WAYS), data[count + 1]);
    free(told.data);
    return 0;
}

#endif
