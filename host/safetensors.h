// The safetensors format: the length of a JSON header in 8 bytes, the header, then each tensor's bytes.
#ifndef HOST_SAFETENSORS_H
#define HOST_SAFETENSORS_H

#include <math.h>

#include "json.h"

// The optimizer of the deepest model that we allow has 32,000 tensors. The header has JSON's limits too.
enum { MAX_TENSORS = 1 << 16, MAX_TENSOR_NAME = 512, MAX_RANK = 8 };

typedef struct {
    const char *name, *dtype;
    int rank;
    int64_t shape[MAX_RANK];
    int64_t count;         // elements
    int64_t start, bytes;  // in the file
} StoredTensor;

typedef struct {
    File file;
    Json* header;
    StoredTensor* tensors;
    int count;
} Safetensors;

static inline void safetensors_close(Safetensors* st) {
    file_close(&st->file);
    json_free(st->header);
    free(st->tensors);
    st->header = NULL;
    st->tensors = NULL;
}

static inline bool safetensors_is_tensor(const Json* entry) {
    return entry->key && strcmp(entry->key, "__metadata__") != 0;
}

static inline bool safetensors_header_length(int64_t* length, const File* file, Error* error) {
    const char* path = file->path.s;
    char start[9] = "";
    if (!file_read(start, file, 0, file->size > 8 ? 9 : 8, error)) return false;
    memcpy(length, start, sizeof *length);
    if (memcmp(start, "version ", 8) == 0) return FAIL(error, "%s: a Git LFS pointer, not the file", path);
    if (*length >= 0 && *length <= JSON_MAX_BYTES) return true;
    if (start[8] != '{') return FAIL(error, "%s: this does not start as a safetensors file does", path);
    return FAIL(error, "%s: a header of %" PRIu64 " bytes, where the limit is %d MiB", path, (uint64_t)*length,
                JSON_MAX_BYTES >> 20);
}

// Too many tensors may also be too much JSON. The count says more, so it is checked even if parsing stopped early.
static inline bool safetensors_parse_header(Safetensors* st, int64_t length, Error* error) {
    Error cause = NO_ERROR;
    char* text = NEW(char, length);
    st->header = NEW(Json, 1);
    if (file_read(text, &st->file, 8, length, error)) {
        json_parse_into(st->header, text, (size_t)length, st->file.path.s, &cause);
    }
    free(text);
    int tensors = 0;
    for (const Json* entry = st->header->first; entry; entry = entry->next) tensors += safetensors_is_tensor(entry);
    if (tensors > MAX_TENSORS) {
        return FAIL(error, "%s: more than the limit of %s tensors", st->file.path.s, with_commas(MAX_TENSORS).s);
    }
    if (cause.set) return FAIL(error, "%s", cause.message);
    st->tensors = NEW(StoredTensor, tensors);
    return !error->set;
}

static inline bool safetensors_describe(StoredTensor* t, const Json* entry, int64_t data_start, const File* file,
                                        Error* error) {
    const char* path = file->path.s;
    const Json *shape = json_get(entry, "shape"), *offsets = json_get(entry, "data_offsets");
    t->name = entry->key;
    t->dtype = json_string(json_get(entry, "dtype"), NULL);
    if (strlen(t->name) > MAX_TENSOR_NAME) {
        return FAIL(error, "%s: the name %.40s... is over the limit of %d bytes", path, t->name, MAX_TENSOR_NAME);
    }
    if (json_length(shape) > MAX_RANK) {
        return FAIL(error, "%s: %s has more than the limit of %d dimensions", path, t->name, MAX_RANK);
    }
    bool sound = t->dtype && shape && shape->type == JSON_ARRAY && json_length(offsets) == 2;
    t->count = 1;
    for (const Json* side = sound ? shape->first : NULL; side && sound; side = side->next) {
        int64_t length = t->shape[t->rank++] = json_integer(side, -1);
        sound = length >= 0 && !__builtin_mul_overflow(t->count, length, &t->count);
    }
    int64_t first = sound ? json_integer(offsets->first, -1) : -1;
    int64_t end = sound ? json_integer(offsets->first->next, -1) : -1;
    if (first < 0 || end < first) return FAIL(error, "%s: the header's entry for %s is damaged", path, t->name);
    if (end > file->size - data_start) {
        return FAIL(error, "%s: cut short at %" PRId64 " bytes, before the end of %s", path, file->size, t->name);
    }
    t->start = data_start + first;
    t->bytes = end - first;
    return true;
}

static inline int compare_tensor_names(const void* left, const void* right) {
    return strcmp(((const StoredTensor*)left)->name, ((const StoredTensor*)right)->name);
}

static inline int compare_tensor_places(const void* left, const void* right) {
    const StoredTensor *a = (const StoredTensor*)left, *b = (const StoredTensor*)right;
    return a->start != b->start ? (a->start > b->start ? 1 : -1) : (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

// The format wants each name once, and each byte in exactly one tensor. It has no checksum, so this is the only sign
// of a copy that gained bytes on its way, and it keeps a small file from passing for a huge model.
static inline bool safetensors_check_layout(const Safetensors* st, int64_t data_start, Error* error) {
    const char* path = st->file.path.s;
    StoredTensor *sorted = NEW(StoredTensor, st->count), *end = sorted + st->count;
    memcpy(sorted, st->tensors, sizeof *sorted * (size_t)st->count);
    qsort(sorted, (size_t)st->count, sizeof *sorted, compare_tensor_names);
    for (const StoredTensor* t = sorted + 1; t < end; t++) {
        if (compare_tensor_names(t - 1, t) == 0) error_set(error, "%s: the header has %s twice", path, t->name);
    }
    qsort(sorted, (size_t)st->count, sizeof *sorted, compare_tensor_places);
    int64_t at = data_start;
    for (const StoredTensor* t = sorted; t < end; at = t->start + t->bytes, t++) {
        if (t->start != at) error_set(error, "%s: %s does not start where the tensor before it ends", path, t->name);
    }
    free(sorted);
    if (at != st->file.size) {
        error_set(error, "%s: %" PRId64 " bytes, where its header accounts for %" PRId64, path, st->file.size, at);
    }
    return !error->set;
}

// Reads the header and checks it against the file's size. End with safetensors_close, whatever this returns.
static inline bool safetensors_open(Safetensors* st, Path path, Error* error) {
    memset(st, 0, sizeof *st);
    int64_t length;
    if (!file_open(&st->file, path, error) || !safetensors_header_length(&length, &st->file, error)) return false;
    if (!safetensors_parse_header(st, length, error)) return false;
    for (const Json* entry = st->header->first; entry; entry = entry->next) {
        if (!safetensors_is_tensor(entry)) continue;
        if (!safetensors_describe(&st->tensors[st->count++], entry, 8 + length, &st->file, error)) return false;
    }
    return safetensors_check_layout(st, 8 + length, error);
}

static inline const StoredTensor* safetensors_find(const Safetensors* st, const char* name) {
    for (int i = 0; i < st->count; i++) {
        // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): every member of an object has a key
        if (strcmp(st->tensors[i].name, name) == 0) return &st->tensors[i];
    }
    return NULL;
}

static inline float float_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static inline float float_from_half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                 : exponent == 0 ? ldexpf((float)fraction, -24)
                                 : ldexpf((float)(1024 + fraction), exponent - 25);
    return bits >> 15 ? -size : size;
}

// Reads elements first .. first + count - 1 of an F32, F16, BF16 or I32 tensor, as floats.
static inline bool safetensors_read(float* to, const Safetensors* st, const StoredTensor* t, int64_t first,
                                    int64_t count, Error* error) {
    bool f32 = strcmp(t->dtype, "F32") == 0, i32 = strcmp(t->dtype, "I32") == 0;
    bool f16 = strcmp(t->dtype, "F16") == 0, bf16 = strcmp(t->dtype, "BF16") == 0;
    int64_t size = f32 || i32 ? 4 : 2;
    if (!f32 && !i32 && !f16 && !bf16) {
        return FAIL(error, "%s: %s is %.20s, not F32, F16 or BF16", st->file.path.s, t->name, t->dtype);
    }
    if (t->bytes % size != 0 || t->bytes / size != t->count || first + count > t->count) {
        return FAIL(error, "%s: the size of %s does not match its shape", st->file.path.s, t->name);
    }
    if (!file_read(to, &st->file, t->start + first * size, count * size, error)) return false;
    for (int64_t i = count - 1; i >= 0 && !f32; i--) {  // from the end, so that widening in place overwrites nothing
        int32_t bits = 0;
        memcpy(&bits, (const char*)to + i * size, (size_t)size);
        to[i] = i32 ? (float)bits : f16 ? float_from_half((uint16_t)bits) : float_from_bits((uint32_t)bits << 16);
    }
    return true;
}

// To write a file: declare each F32 tensor, write the header, then write their floats in the same order.
typedef struct {
    Text entries;
    int64_t bytes;
} SafetensorsHeader;

// A vector has 0 columns.
static inline void safetensors_declare(SafetensorsHeader* header, const char* name, int64_t rows, int64_t columns) {
    int64_t end = header->bytes + 4 * rows * (columns ? columns : 1);
    text_printf(&header->entries, ",\"%s\":{\"dtype\":\"F32\",\"shape\":[%" PRId64, name, rows);
    if (columns) text_printf(&header->entries, ",%" PRId64, columns);
    text_printf(&header->entries, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", header->bytes, end);
    header->bytes = end;
}

// All that comes before the floats. It frees the header, and the caller frees the result.
static inline Text safetensors_finish_header(SafetensorsHeader* header) {
    Text text = {NULL, 0, 0};
    uint64_t length = 0;
    text_append(&text, &length, sizeof length);
    text_printf(&text, "{\"__metadata__\":{\"format\":\"pt\"}%s}",
                header->entries.data);                        // transformers looks for "pt"
    while (text.length % 8 != 0) text_append(&text, " ", 1);  // keeps the floats aligned
    length = text.length - sizeof length;
    memcpy(text.data, &length, sizeof length);
    free(header->entries.data);
    return text;
}

#endif
