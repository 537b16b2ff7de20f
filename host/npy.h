// Writes a matrix of floats in NumPy's .npy format, version 1.0, a few rows at a time.
//
// The header holds the number of rows, so it is written last. Until then, zeros keep its place, and NumPy refuses
// the file.
#ifndef HOST_NPY_H
#define HOST_NPY_H

#include "files.h"

enum { NPY_HEADER_BYTES = 128 };  // the format asks for a multiple of 64

static inline void npy_start(Output* out) {
    static const char zeros[NPY_HEADER_BYTES] = {0};
    output_write(out, zeros, sizeof zeros);
}

// After all the rows have gone through output_write.
static inline void npy_finish(Output* out, int columns) {
    enum { PREFIX = 10, REST = NPY_HEADER_BYTES - PREFIX };  // the magic word, the version, and the length of the rest
    int64_t rows = (out->size - NPY_HEADER_BYTES) / ((int64_t)sizeof(float) * columns);
    Path shape = path_printf("{'descr': '<f4', 'fortran_order': False, 'shape': (%" PRId64 ", %d), }", rows, columns);
    if (out->error->set) return;
    if (fseek(out->stream, 0, SEEK_SET) != 0 ||
        fprintf(out->stream, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, (int)REST, 0, REST - 1, shape.s) != NPY_HEADER_BYTES) {
        write_failed(out->error, out->path.s);
    }
}

#endif
