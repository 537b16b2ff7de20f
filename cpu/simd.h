// Vectors of floats, and the little that the tuned operations need of them.
//
// These are the compiler's own vector types, so one source becomes AVX-512, AVX2, NEON or SSE. Any width runs on any
// machine, if slowly, which is how -DLANES=n lets the tests cover the widths that a machine lacks.
#ifndef CPU_SIMD_H
#define CPU_SIMD_H

#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#ifndef REGISTERS
#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#endif

#define VECTOR_NAME (LANES == 16 ? "512-bit vectors" : LANES == 8 ? "256-bit vectors" : "128-bit vectors")

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t VecBits __attribute__((vector_size(4 * LANES)));
typedef float VecAnywhere __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// a * b + c, rounded once if the vector code's is. Compilers do not always fuse a lone chain of these.
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
INLINE float multiply_add(float a, float b, float c) { return a * b + c; }
#endif

INLINE Vec vec_splat(float x) {
    Vec zero = {0};
    return x - zero;  // subtracting zero changes no float, not even -0, so it compiles to nothing
}

INLINE Vec vec_load(const float* p) { return *(const VecAnywhere*)p; }
INLINE void vec_store(float* p, Vec v) { *(VecAnywhere*)p = v; }

// For the end of a row, where only n floats may be left. The other lanes are set to `fill`.
INLINE Vec vec_load_some(const float* p, int64_t n, float fill) {
    if (__builtin_expect(n >= LANES, 1)) return vec_load(p);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < n ? p[i] : fill;
    return vec_load(lanes);
}

INLINE void vec_store_some(float* p, int64_t n, Vec v) {
    if (__builtin_expect(n >= LANES, 1)) {
        vec_store(p, v);
    } else {
        float lanes[LANES];
        vec_store(lanes, v);
        for (int i = 0; i < n; i++) p[i] = lanes[i];
    }
}

INLINE Vec vec_select(VecBits mask, Vec yes, Vec no) { return (Vec)((mask & (VecBits)yes) | (~mask & (VecBits)no)); }

// The larger in each lane, and b where either is NaN. This is the one instruction that compilers do not find alone.
#if LANES == 16 && defined(__AVX512F__)
#include <immintrin.h>
INLINE Vec vec_max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif LANES == 8 && defined(__AVX__)
#include <immintrin.h>
INLINE Vec vec_max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
#else
INLINE Vec vec_max(Vec a, Vec b) { return vec_select((VecBits)(a > b), a, b); }
#endif

INLINE float vec_sum(Vec v) {
    float lanes[LANES];
    vec_store(lanes, v);
    UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLL for (int i = 0; i < half; i++) lanes[i] += lanes[half + i];
    }
    return lanes[0];
}

#define LOG2_E 1.44269504088896340736f

// 2^x for x below 127, to a relative 3e-7. Write x = n + f with n whole and |f| <= 1/2: then 2^n is an exponent
// field, and 2^f a short minimax polynomial. The result stops falling at 2^-64, which is nothing beside a softmax's
// largest term, and keeps later products clear of denormal numbers, on which some processors are very slow.
INLINE Vec vec_exp2(Vec x) {
    x = vec_max(vec_splat(-64), x);
    const float rounder = 12582912 + 127;  // 1.5 * 2^23 pushes the fraction out, and leaves n + 127 in the low bits
    Vec n = x + rounder;
    Vec f = x - (n - rounder);
    Vec p = 0.00967151281f + f * 0.00132647272f;
    p = 1 + f * (0.693146978f + f * (0.240222421f + f * (0.0555073374f + f * p)));
    return p * (Vec)((VecBits)n << 23);
}

// (1 + erf(x / sqrt 2)) / 2, to an absolute 2e-7. The logarithm of the normal distribution's tail is nearly a
// parabola, so a minimax polynomial fits it well, and no division is needed.
INLINE Vec vec_normal_cdf(Vec x) {
    Vec a = (Vec)((VecBits)x & 0x7fffffff);
    Vec p = -0.000191703612f + a * (-0.000161293808f + a * (3.37378108e-05f + a * -2.33494856e-06f));
    p = -1.15110604f + a * (-0.459198282f + a * (-0.0525336132f + a * (0.00712686524f + a * p)));
    Vec tail = vec_exp2(-1 + a * p);
    return vec_select((VecBits)(x > vec_splat(0)), 1 - tail, tail);
}

INLINE Vec vec_normal_pdf(Vec x) { return 0.398942280f * vec_exp2(x * x * (-0.5f * LOG2_E)); }

#endif
