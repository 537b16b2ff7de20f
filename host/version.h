// The release that this is. `make dist` reads it from here.
#ifndef HOST_VERSION_H
#define HOST_VERSION_H

#include "error.h"

#define ESM2_VERSION "0.1.0"

static inline void print_version(void) {
    printf("%s (esm2.c) %s\n", program_name, ESM2_VERSION);
    finish_stdout();
    exit(0);
}

#endif
