// The bytes of a text file, however it was saved: plain or gzip, UTF-8 or UTF-16, on disk or down a pipe.
//
// The form is told by the content and never by the name. What comes out is UTF-8 without a byte-order mark.
#ifndef HOST_INPUT_H
#define HOST_INPUT_H

#include "files.h"

enum { INPUT_CHUNK = 1 << 16, INPUT_MAX_SKIPPED_MIB = 64, INPUT_END = -1 };

typedef enum { ENCODING_UNKNOWN, ENCODING_UTF8, ENCODING_UTF16_LITTLE, ENCODING_UTF16_BIG } Encoding;

typedef struct {
    const char* name;  // for messages
    FILE* stream;
    bool gzip, inside_member;
    z_stream zlib;  // next_in and avail_in are the unused part of `raw`, for plain files too
    Encoding encoding;
    uint32_t first_half;  // of a UTF-16 pair
    uint8_t raw[INPUT_CHUNK], unzipped[INPUT_CHUNK], recoded[2 * INPUT_CHUNK];

    const uint8_t *at, *end;  // the chunk that input_next delivered; the reader moves `at`
    int64_t bytes_read;       // of the file as it is stored
    int64_t line;             // that input_byte has reached, from 1
    bool after_return;        // the last byte was '\r', so a '\n' now is the same line ending
} Input;

static inline bool input_read_raw(Input* in, Error* error) {
    if (in->zlib.avail_in > 0) return true;
    in->zlib.next_in = in->raw;
    in->zlib.avail_in = (uInt)fread(in->raw, 1, sizeof in->raw, in->stream);
    in->bytes_read += in->zlib.avail_in;
    if (ferror(in->stream)) return read_failed(error, in->name, errno);
    return in->zlib.avail_in > 0;
}

static inline void input_close(Input* in) {
    if (in->gzip) (void)inflateEnd(&in->zlib);
    if (in->stream != stdin) (void)fclose(in->stream);
    free(in);
}

// Not standard input, and not a pipe.
static inline bool can_read_twice(const char* path) {
    struct stat status;
    return strcmp(path, "-") != 0 && !starts_with(path, "/dev/") && stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

// "-" is standard input. NULL on failure.
static inline Input* input_open(const char* path, Error* error) {
    FILE* stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    if (!stream) {
        read_failed(error, path, errno);
        return NULL;
    }
    Input* in = NEW(Input, 1);
    in->name = stream == stdin ? "standard input" : path;
    in->stream = stream;
    in->line = 1;
    in->gzip = input_read_raw(in, error) && in->zlib.avail_in >= 2 && in->raw[0] == 0x1f && in->raw[1] == 0x8b;
    if (in->gzip && inflateInit2(&in->zlib, 16 + MAX_WBITS) != Z_OK) DIE("out of memory");
    if (!error->set) return in;
    input_close(in);
    return NULL;
}

// Fills `unzipped`. Joined gzip files are one gzip file with several members. zlib's own gzread takes a damaged
// later member for trailing rubbish and stops without a word, so we drive inflate ourselves.
static inline size_t input_inflate(Input* in, Error* error) {
    z_stream* z = &in->zlib;
    z->next_out = in->unzipped;
    z->avail_out = sizeof in->unzipped;
    while (z->avail_out > 0 && !error->set) {
        bool more = input_read_raw(in, error);
        if (!more && !in->inside_member) break;
        if (!in->inside_member && *z->next_in == 0) {  // tapes and some tools pad with zeros
            z->next_in++, z->avail_in--;
            continue;
        }
        in->inside_member = true;
        int status = inflate(z, Z_NO_FLUSH);
        if (status == Z_STREAM_END) {
            in->inside_member = false;
            status = inflateReset(z);
        }
        if (status == Z_BUF_ERROR) error_set(error, "%s: the gzip data is cut short; download it again", in->name);
        if (status != Z_OK) {
            error_set(error, "%s: the gzip data is damaged (%s); download it again", in->name,
                      z->msg ? z->msg : zError(status));
        }
    }
    return sizeof in->unzipped - z->avail_out;
}

// Every chunk but the last is full, so a 16-bit unit never lies across two.
static inline void input_recode(Input* in, Error* error) {
    if ((in->end - in->at) % 2 != 0) error_set(error, "%s: this UTF-16 text is cut short; copy it again", in->name);
    uint8_t* to = in->recoded;
    int big = in->encoding == ENCODING_UTF16_BIG;
    for (const uint8_t* from = in->at; from + 1 < in->end; from += 2) {
        uint32_t unit = (uint32_t)from[!big] << 8 | from[big];
        if (!is_first_half(unit)) to += utf8_encode(to, in->first_half ? join_halves(in->first_half, unit) : unit);
        in->first_half = is_first_half(unit) ? unit : 0;
    }
    in->at = in->recoded;
    in->end = to;
}

static inline bool input_has(const Input* in, size_t offset, const char* bytes) {
    return (size_t)(in->end - in->at) >= offset + strlen(bytes) && memcmp(in->at + offset, bytes, strlen(bytes)) == 0;
}

// Points in->at and in->end at the next chunk. False at the end of the file, or on an error.
static inline bool input_next(Input* in, Error* error) {
    if (in->gzip) {
        in->at = in->unzipped;
        in->end = in->at + input_inflate(in, error);
    } else {
        input_read_raw(in, error);
        in->at = in->zlib.next_in;
        in->end = in->at + in->zlib.avail_in;
        in->zlib.avail_in = 0;
    }
    if (in->encoding == ENCODING_UNKNOWN) {
        in->encoding = input_has(in, 0, "\xff\xfe")   ? ENCODING_UTF16_LITTLE
                       : input_has(in, 0, "\xfe\xff") ? ENCODING_UTF16_BIG
                                                      : ENCODING_UTF8;
        in->at += in->encoding != ENCODING_UTF8 ? 2 : input_has(in, 0, "\xef\xbb\xbf") ? 3 : 0;
    }
    if (in->encoding != ENCODING_UTF8) input_recode(in, error);
    return !error->set && in->at < in->end;
}

// If the first chunk shows that this is some other kind of file: what it is, and what to do about it.
static inline const char* input_wrong_kind(const Input* in) {
    static const struct {
        size_t offset;
        const char *magic, *advice;
    } kinds[] = {
        {0, "\x28\xb5\x2f\xfd", "zstd data; unpack it with `zstd -d`"},
        {0, "BZh", "bzip2 data; unpack it with `bunzip2`"},
        {0, "\xfd\x37zXZ", "xz data; unpack it with `unxz`"},
        {0, "\x1f\x8b", "gzip inside gzip; unpack it once with `gunzip`"},
        {0, "PK\x03\x04", "a zip archive or an Office document; unpack it, or save it as plain text"},
        {0, "\xd0\xcf\x11\xe0", "an Office document; save it as CSV or plain text"},
        {257, "ustar", "a tar archive; unpack it with `tar xf`"},
        {0, "PAR1", "Parquet; export it as text, as docs/data.md shows"},
        {0, "SQLite format 3", "an SQLite database; export it as text, as docs/data.md shows"},
        {0, "version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"},
        {0, "{\\rtf", "rich text; save it as plain text"},
        {0, "<", "an HTML or XML page, perhaps from a failed download; check the address and download it again"},
        {0, "@", "FASTQ; give protein FASTA"},
    };
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (input_has(in, kinds[i].offset, kinds[i].magic)) return kinds[i].advice;
    }
    return NULL;
}

static inline bool input_is_text(const Input* in, Error* error) {
    const char* kind = *in->at == '>' ? NULL : input_wrong_kind(in);
    return !kind || FAIL(error, "%s:1: this looks like %s", in->name, kind);
}

// Opens a file for one of the readers, with its first chunk in view. `wanted` says what it should hold.
static inline Input* input_open_text(const char* path, const char* wanted, Error* error) {
    Input* in = input_open(path, error);
    if (!in) return NULL;
    if (!input_next(in, error)) error_set(error, "%s: the file is empty; give %s", in->name, wanted);
    if (!error->set && input_is_text(in, error)) return in;
    input_close(in);
    return NULL;
}

// ---------------------------------------------------------------------------------------------------------------------
// Bytes and lines

// Sets an error that starts with the file and a line, and is false.
#define FAIL_AT(error, in, line, format, ...) FAIL(error, "%s:%" PRId64 ": " format, (in)->name, line, __VA_ARGS__)

static inline bool is_blank(int c) { return c == ' ' || c == '\t' || c == '\f' || c == '\v'; }
static inline bool ends_line(int c) { return c == '\n' || c == INPUT_END; }

// The next byte, with every kind of line ending as '\n'. INPUT_END at the end, and if the file cannot be read.
static inline int input_byte(Input* in, Error* error) {
    while (in->at < in->end || input_next(in, error)) {
        int c = *in->at++;
        bool repeated = c == '\n' && in->after_return;
        in->after_return = c == '\r';
        if (repeated) continue;
        if (c != '\r' && c != '\n') return c;
        in->line++;
        return '\n';
    }
    return INPUT_END;
}

// Takes the next byte only if it is this one.
static inline bool input_eat(Input* in, int byte, Error* error) {
    bool found = (in->at < in->end || input_next(in, error)) && *in->at == byte;
    if (found) in->at++;
    return found;
}

// The first byte of a line. Files joined with `cat` bring their byte-order marks along.
static inline int input_line_start(Input* in, Error* error) {
    int c = input_byte(in, error);
    return c == 0xef && input_eat(in, 0xbb, error) && input_eat(in, 0xbf, error) ? input_byte(in, error) : c;
}

static inline bool input_line_too_long(const Input* in, Error* error) {
    return FAIL_AT(error, in, in->line, "this line is over %d MiB; is it the right file?", INPUT_MAX_SKIPPED_MIB);
}

// A crash or a broken transfer leaves runs of zeros where records were.
static inline bool input_has_zeros(const Input* in, Error* error) {
    return FAIL_AT(error, in, in->line, "%s", "byte 0x00 is not text; save the file as UTF-8, or copy it again");
}

// Reads on from the byte c, to the end of its line.
static inline void input_skip_line(Input* in, int c, Error* error) {
    for (int64_t skipped = 0; !ends_line(c); c = input_byte(in, error)) {
        const uint8_t* stop = (const uint8_t*)memchr(in->at, '\n', (size_t)(in->end - in->at));
        if (!stop) stop = in->end;
        const uint8_t* sooner = (const uint8_t*)memchr(in->at, '\r', (size_t)(stop - in->at));
        if (sooner) stop = sooner;
        if (c == 0 || memchr(in->at, 0, (size_t)(stop - in->at))) input_has_zeros(in, error);
        skipped += 1 + (stop - in->at);
        if (skipped > (int64_t)INPUT_MAX_SKIPPED_MIB << 20) input_line_too_long(in, error);
        in->at = stop;
        if (error->set) return;
    }
}

// Appends a whole file, of at most `limit` bytes, to `text`.
static inline bool read_text(Text* text, const char* path, size_t limit, Error* error) {
    text_append(text, "", 0);
    Input* in = input_open(path, error);
    if (!in) return false;
    while (!error->set && input_next(in, error)) {
        text_append(text, in->at, (size_t)(in->end - in->at));
        if (text->length > limit) error_set(error, "%s: over %zu bytes, too large; is it the right file?", path, limit);
    }
    input_close(in);
    return !error->set;
}

#endif
