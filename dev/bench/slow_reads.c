// For LD_PRELOAD: makes a local disk as slow to answer as a network file system. Every read waits 2 ms for each MiB
// that it has begun. Page faults cannot be caught from here, so mapping a file pays for all of it at once.
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../host/clock.h"

static atomic_long waits;

static void wait_for(size_t bytes) {
    long requests = (long)((bytes + (1 << 20) - 1) >> 20);
    waits += requests;
    sleep_for(0.002 * (double)requests);
}

// These are what pread and mmap are called in a program built with _FILE_OFFSET_BITS=64.
ssize_t pread64(int fd, void* to, size_t count, int64_t offset) {
    wait_for(count);
    return syscall(SYS_pread64, fd, to, count, offset);
}

void* mmap64(void* address, size_t count, int protection, int flags, int fd, int64_t offset) {
    if (fd >= 0) wait_for(count);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how the kernel answers
    return (void*)syscall(SYS_mmap, address, count, protection, flags, fd, offset);
}

// So that the benchmark can tell that no read went around us.
__attribute__((destructor)) static void report(void) { printf("waits %ld\n", (long)waits); }
