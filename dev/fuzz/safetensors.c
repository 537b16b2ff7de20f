// Safetensors. The tensors of an accepted file fill it exactly, and read back as the bytes that are there.
//
// An input is tried as a whole file. Since almost any change spoils the header's length, it is also tried as a
// header, a zero byte and the data, with the right length put in front.
#include "../../host/safetensors.h"

#include "fuzz.h"

// By another route than the reader's: a half's bits, moved into a float, give 2^-112 times its value.
static float stored_value(const char* dtype, const char* bytes, int64_t i) {
    uint32_t bits = 0;
    size_t size = ends_with(dtype, "32") ? 4 : 2;
    memcpy(&bits, bytes + (size_t)i * size, size);
    if (strcmp(dtype, "I32") == 0) return (float)(int32_t)bits;
    if (strcmp(dtype, "F16") != 0) return float_from_bits(size == 4 ? bits : bits << 16);
    uint32_t moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
    return (bits & 0x7c00) == 0x7c00 ? float_from_bits(moved | 0x7f800000) : float_from_bits(moved) * 0x1p112f;
}

// Into a buffer of exactly that size, so that ASan sees one byte too many.
static bool check_read(const Safetensors* st, const StoredTensor* t, int64_t first, int64_t count, const char* file) {
    Error error = NO_ERROR;
    float* values = NEW(float, count);
    bool read = safetensors_read(values, st, t, first, count, &error);
    if (!read) require_clear(&error, INPUT);
    for (int64_t i = 0; read && i < count; i++) {
        float expected = stored_value(t->dtype, file + t->start, first + i);
        REQUIRE(isnan(expected) ? isnan(values[i]) : values[i] == expected);
    }
    free(values);
    return read;
}

static void check_tensor(const Safetensors* st, const StoredTensor* t, const char* file) {
    REQUIRE(safetensors_find(st, t->name) == t && t->rank <= MAX_RANK);
    uint64_t product = 1;
    for (int i = 0; i < t->rank; i++) product *= (uint64_t)t->shape[i];
    REQUIRE(t->count >= 0 && (uint64_t)t->count == product);
    int64_t count = t->count < t->bytes ? t->count : t->bytes;  // a shape may lie
    if (!check_read(st, t, 0, count, file)) return;
    REQUIRE(count == t->count && check_read(st, t, count / 2, count - count / 2, file));
    REQUIRE(!check_read(st, t, count, 1, file));
}

static void check_file(const char* file, size_t size) {
    put_file(INPUT, file, size);
    Error error = NO_ERROR;
    Safetensors st;
    if (safetensors_open(&st, path_printf(INPUT), &error)) {
        uint64_t header;
        memcpy(&header, file, sizeof header);
        REQUIRE(!error.set && 8 + header <= size);
        int* uses = NEW(int, size);
        for (const StoredTensor* t = st.tensors; t < st.tensors + st.count; t++) {
            for (int64_t i = 0; i < t->bytes; i++) uses[t->start + i]++;
            check_tensor(&st, t, file);
        }
        for (size_t i = 0; i < size; i++) REQUIRE(uses[i] == (i >= 8 + header));
        free(uses);
    } else {
        require_clear(&error, INPUT);
    }
    safetensors_close(&st);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    check_file((const char*)data, size);
    uint64_t header = strnlen((const char*)data, size);
    Text file = {NULL, 0, 0};
    text_append(&file, &header, sizeof header);
    text_append(&file, data, header);
    if (header < size) text_append(&file, data + header + 1, size - header - 1);
    check_file(file.data, file.length);
    free(file.data);
    return 0;
}
