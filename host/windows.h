// How a protein that is longer than the model's reach is read: through overlapping windows.
//
// Windows are cut as training crops are, after <cls> and <eos> have been added. They are evenly spaced, at most half a
// window apart, and two neighbours divide their overlap in the middle. So every token belongs to exactly one window,
// and sees there at least a quarter of a window on either side, or the protein's end.
#ifndef HOST_WINDOWS_H
#define HOST_WINDOWS_H

#include <stdint.h>

// In tokens, counted from the protein's <cls>.
typedef struct {
    int64_t start, length;  // what the model sees
    int64_t first, end;     // the part of it whose results count
} Window;

// `size` is at least 2.
static inline int64_t window_count(int64_t tokens, int64_t size) {
    int64_t stride = size / 2;
    return tokens <= size ? 1 : 1 + (tokens - size + stride - 1) / stride;
}

static inline Window window_at(int64_t i, int64_t tokens, int64_t size) {
    Window w = {0, tokens, 0, tokens};
    int64_t gaps = window_count(tokens, size) - 1, slack = tokens - size;
    if (gaps == 0) return w;
    w.start = i * slack / gaps;
    w.length = size;
    if (i > 0) w.first = ((i - 1) * slack / gaps + w.start + size) / 2;
    if (i < gaps) w.end = (w.start + (i + 1) * slack / gaps + size) / 2;
    return w;
}

#endif
