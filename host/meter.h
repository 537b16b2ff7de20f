// The progress line of a pass over input files, on stderr. A terminal gets one line that is redrawn; a log gets a new
// one now and then, and so none from a short run.
#ifndef HOST_METER_H
#define HOST_METER_H

#include "clock.h"
#include "files.h"

typedef struct {
    int64_t total;     // bytes in all files as they are stored, or -1 if one is a pipe
    int64_t finished;  // bytes in those that have been read
    double started, shown;
    bool terminal;
} Meter;

static inline Meter meter_start(void) {
    Meter m = {0, 0, seconds_now(), seconds_now(), isatty(STDERR_FILENO) != 0};
    return m;
}

static inline void meter_expect(Meter* m, const char* path) {
    struct stat status;
    bool known = (strcmp(path, "-") == 0 ? fstat(STDIN_FILENO, &status) : stat(path, &status)) == 0;
    m->total = m->total >= 0 && known && S_ISREG(status.st_mode) ? m->total + status.st_size : -1;
}

// Before anything else is printed.
static inline void meter_clear(const Meter* m) {
    if (m->terminal) (void)fputs("\033[K", stderr);
}

static inline void meter_show(Meter* m, const char* line) {
    if (m->terminal) {
        (void)fprintf(stderr, "\033[K\033[?7l%s\033[?7h\r", line);  // erase, and write without wrapping
    } else {
        note("%s", line);
    }
    m->shown = seconds_now();
}

static inline Path meter_line(const char* what, int64_t count, int64_t bytes, int64_t total, double seconds) {
    double rate = (double)bytes / seconds, left = total > bytes ? (double)(total - bytes) : 0;
    Phrase end = phrase("%s read", as_bytes((double)bytes).s);
    if (total > 0) end = phrase("%.0f%%  %.20s left", 100 - 100 * left / (double)total, as_duration(left / rate).s);
    return path_printf("%s %s  %s/s  %s", with_commas(count).s, what, as_bytes(rate).s, end.s);
}

// `bytes` have been read of the present file.
static inline void meter_update(Meter* m, const char* what, int64_t count, int64_t bytes) {
    double now = seconds_now();
    if (now - m->shown < (m->terminal ? 0.25 : 10)) return;
    meter_show(m, meter_line(what, count, m->finished + bytes, m->total, now - m->started).s);
}

// For the work between and after the files.
static inline void meter_stage(Meter* m, const char* what) {
    if (seconds_now() - m->started >= (m->terminal ? 0.25 : 10)) meter_show(m, what);
}

#endif
