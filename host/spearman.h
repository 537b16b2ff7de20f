// Spearman's correlation: Pearson's, of the ranks. It asks only whether two measures put things in the same order.
#ifndef HOST_SPEARMAN_H
#define HOST_SPEARMAN_H

#include <math.h>

#include "error.h"

typedef struct {
    double x, y;
} Pair;

static inline int compare_x(const void* left, const void* right) {
    double a = ((const Pair*)left)->x, b = ((const Pair*)right)->x;
    return (a > b) - (a < b);
}

// Replaces each x by its rank, less the mean rank, and then lets x and y change places. Equal values share the mean
// of their ranks.
static inline void rank_and_swap(Pair* pairs, int64_t n) {
    qsort(pairs, (size_t)n, sizeof(Pair), compare_x);
    for (int64_t first = 0, end = 0; first < n; first = end) {
        while (end < n && pairs[end].x == pairs[first].x) end++;
        for (int64_t i = first; i < end; i++) pairs[i].x = pairs[i].y, pairs[i].y = (double)(first + end - n) / 2;
    }
}

// Writes over the pairs, none of which may hold NaN. The result is NaN unless both x and y vary.
static inline double spearman(Pair* pairs, int64_t n) {
    if (n < 2) return NAN;
    rank_and_swap(pairs, n);
    rank_and_swap(pairs, n);
    double xy = 0, xx = 0, yy = 0;
    for (const Pair* p = pairs; p < pairs + n; p++) xy += p->x * p->y, xx += p->x * p->x, yy += p->y * p->y;
    return xx > 0 && yy > 0 ? xy / sqrt(xx * yy) : NAN;
}

#endif
