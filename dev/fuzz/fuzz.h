// What the fuzz targets share. fuzz.py builds them, makes their seeds, and runs them in a scratch folder.
#ifndef FUZZ_FUZZ_H
#define FUZZ_FUZZ_H

#include "../../host/files.h"

#define INPUT "input"

// libFuzzer calls this, with ever new bytes.
int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

// A broken promise counts as a crash, so libFuzzer keeps the input.
#define REQUIRE(condition)                                                                  \
    do {                                                                                    \
        if (!(condition)) {                                                                 \
            (void)fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition); \
            abort();                                                                        \
        }                                                                                   \
    } while (0)

// Emptying a file first would make some file systems write it to the disk at once.
static inline void put_file(const char* path, const void* bytes, size_t count) {
    int fd = open(path, O_WRONLY | O_CREAT, 0666);
    REQUIRE(fd >= 0 && (count == 0 || write(fd, bytes, count) == (ssize_t)count));
    REQUIRE(ftruncate(fd, (off_t)count) == 0 && close(fd) == 0);
}

// A refusal is one line that starts with the file's name, and it never blames the system for the content.
static inline void require_clear(const Error* error, const char* name) {
    REQUIRE(error->set && !error->may_pass && starts_with(error->message, name));
    REQUIRE(strlen(error->message) > strlen(name) + 2 && !strpbrk(error->message, "\r\n"));
    REQUIRE(strlen(error->message) < sizeof error->message - 1);  // or the remedy at its end would be lost
}

#endif
