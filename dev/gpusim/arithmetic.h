// Instructions that work lane by lane. Most are one line: the opcode, the types, and a C expression of the
// operands a, b, c and d. The macros turn that into a loop over 32 lanes, which the compiler vectorises.
//
// An .approx instruction gives a result at least as good as the hardware's, not the same bits.
#pragma once

#include <fenv.h>

#include "machine.h"

typedef struct Operation {
    const char* opcodes;  // separated by spaces
    Handler* run;
    const struct Operation* next;
} Operation;

static const Operation* operations;

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-narrowing-conversions): the arguments are types, and an
// instruction's result is cut to its type
typedef bool pred;
typedef f32 f16, bf16;

#define ACCESSORS(T, words, read, write)                                 \
    enum { WORDS_##T = words };                                          \
    INLINE T get_##T(const Lanes* r, int l) {                            \
        u64 x = r[0].lane[l];                                            \
        return words == 2 ? (x |= (u64)r[1].lane[l] << 32, read) : read; \
    }                                                                    \
    INLINE void put_##T(Lanes* r, int l, T x) {                          \
        r[0].lane[l] = (u32)(write);                                     \
        if (words == 2) r[1].lane[l] = (u64)(write) >> 32;               \
    }
ACCESSORS(u16, 1, x, x)
ACCESSORS(s16, 1, x, x)
ACCESSORS(u32, 1, x, x)
ACCESSORS(s32, 1, x, x)
ACCESSORS(u64, 2, x, x)
ACCESSORS(s64, 2, x, x)
ACCESSORS(f32, 1, as_f32(x), f32_bits(x))
ACCESSORS(f64, 2, as_f64(x), f64_bits(x))
ACCESSORS(f16, 1, from_f16(x), to_f16(x))
ACCESSORS(bf16, 1, from_bf16(x), to_bf16(x))
ACCESSORS(pred, 1, (u32)x != 0, truth(x))

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define ENLIST(name, opcodes)                                            \
    __attribute__((constructor)) static void JOIN(enlist_, name)(void) { \
        static Operation operation = {opcodes, name, NULL};              \
        operation.next = operations;                                     \
        operations = &operation;                                         \
    }

// R is the type of the result, and A, B and C those of the operands. Loads of operands that go unused disappear.
#define DEFINE(name, opcodes, R, A, B, C, expression)                                                               \
    HANDLER(name) {                                                                                                 \
        const Lanes *x = operand(w, in, 1), *y = operand(w, in, 2), *z = operand(w, in, 3), *t = operand(w, in, 4); \
        Lanes result[2];                                                                                            \
        EACH_LANE {                                                                                                 \
            A a = get_##A(x, l);                                                                                    \
            B b = get_##B(y, l);                                                                                    \
            C c = get_##C(z, l);                                                                                    \
            u32 d = get_u32(t, l);                                                                                  \
            (void)b, (void)c, (void)d;                                                                              \
            put_##R(result, l, expression);                                                                         \
        }                                                                                                           \
        for (int i = 0; i < WORDS_##R; i++) assign(operand(w, in, 0) + i, result + i, mask);                        \
        return in + 1;                                                                                              \
    }                                                                                                               \
    ENLIST(name, opcodes)
#define NAMED(name, ...) DEFINE(name, __VA_ARGS__)
#define MIXED(...) NAMED(JOIN(JOIN(JOIN(line_, __LINE__), _), __COUNTER__), __VA_ARGS__)
#define OP(opcodes, T, expression) MIXED(opcodes, T, T, T, T, expression)
#define CONVERT(opcodes, R, T, expression) MIXED(opcodes, R, T, T, T, expression)

// One expression for a family of types. With ANY_SIGN, signed and unsigned give the same bits.
#define ANY_SIGN_OF(name, n) name ".u" #n " " name ".s" #n " " name ".b" #n
#define ANY_SIGN(name, e) OP(ANY_SIGN_OF(name, 16) " " ANY_SIGN_OF(name, 32), u32, e) OP(ANY_SIGN_OF(name, 64), u64, e)
#define SIGNED_TYPES(name, e) OP(name ".s16", s16, e) OP(name ".s32", s32, e) OP(name ".s64", s64, e)
#define INTEGERS(name, e) SIGNED_TYPES(name, e) OP(name ".u16", u16, e) OP(name ".u32", u32, e) OP(name ".u64", u64, e)
#define FLOATS(name, e) OP(name ".f32", f32, e) OP(name ".f64", f64, e)
#define HALVES(name, e) OP(name ".f16", f16, e) OP(name ".bf16", bf16, e)

// clang-format off

// ---- Integers

ANY_SIGN("and", a & b)
ANY_SIGN("or", a | b)
ANY_SIGN("xor", a ^ b)
ANY_SIGN("not", ~a)
ANY_SIGN("neg", -a)
ANY_SIGN("sub", a - b)
ANY_SIGN("mul.lo", a * b)
ANY_SIGN("mad.lo", a * b + c)
OP(ANY_SIGN_OF("add", 16) " " ANY_SIGN_OF("add", 32), u32, a + b)
OP("and.pred", u32, a & b)
OP("or.pred", u32, a | b)
OP("xor.pred", u32, a ^ b)
OP("not.pred", u32, ~a)
OP(ANY_SIGN_OF("selp", 16) " " ANY_SIGN_OF("selp", 32) " selp.f32", u32, c ? a : b)
MIXED(ANY_SIGN_OF("selp", 64) " selp.f64", u64, u64, u64, u32, c ? a : b)
INTEGERS("min", MIN(a, b))
INTEGERS("max", MAX(a, b))
SIGNED_TYPES("abs", a < 0 ? -a : a)
OP("add.sat.s32", s32, MAX(INT32_MIN, MIN(INT32_MAX, (s64)a + b)))
OP("sub.sat.s32", s32, MAX(INT32_MIN, MIN(INT32_MAX, (s64)a - b)))

// Lanes that are switched off divide too, so no divisor may trap. A double holds any quotient of 32-bit integers.
INLINE s32 divide_s32(s32 a, s32 b) { return b == -1 ? -a : b ? (s32)((f64)a / (b | !b)) : -1; }
INLINE u32 divide_u32(u32 a, u32 b) { return b > 1 ? (u32)(s32)((f64)a / MAX(b, 2)) : b ? a : ALL; }
INLINE s64 divide_s64(s64 a, s64 b) { return b == -1 ? -a : b ? a / b : -1; }
INLINE u64 divide_u64(u64 a, u64 b) { return b ? a / b : UINT64_MAX; }
#define DIVISION(T, divide) OP("div." #T, T, divide(a, b)) OP("rem." #T, T, a - divide(a, b) * b)
DIVISION(s16, divide_s32) DIVISION(s32, divide_s32) DIVISION(s64, divide_s64)
DIVISION(u16, divide_u32) DIVISION(u32, divide_u32) DIVISION(u64, divide_u64)

#define HIGH_PRODUCT(T, Wide) \
    OP("mul.hi." #T, T, (Wide)a * b >> 8 * sizeof a) OP("mad.hi." #T, T, ((Wide)a * b >> 8 * sizeof a) + c)
#define PRODUCT(T, Wide) HIGH_PRODUCT(T, Wide) \
    CONVERT("mul.wide." #T, Wide, T, (Wide)a * b) MIXED("mad.wide." #T, Wide, T, T, Wide, (Wide)a * b + c)
PRODUCT(s16, s32) PRODUCT(u16, u32) PRODUCT(s32, s64) PRODUCT(u32, u64)
HIGH_PRODUCT(s64, __int128) HIGH_PRODUCT(u64, unsigned __int128)
OP("mul24.lo.u32", u32, (a & 0xffffff) * (b & 0xffffff))
OP("mul24.lo.s32", s32, (a << 8 >> 8) * (b << 8 >> 8))
MIXED("sad.s32", u32, s32, s32, u32, (a < b ? b - a : a - b) + c)
OP("sad.u32", u32, (a < b ? b - a : a - b) + c)
#define DOT4(T, i) ((T)(a >> 8 * (i)) * (T)(b >> 8 * (i)))
OP("dp4a.s32.s32", u32, c + DOT4(s8, 0) + DOT4(s8, 1) + DOT4(s8, 2) + DOT4(s8, 3))
OP("dp4a.u32.u32", u32, c + DOT4(u8, 0) + DOT4(u8, 1) + DOT4(u8, 2) + DOT4(u8, 3))

// ---- Bits

#define SHIFTS(n) \
    MIXED("shl.b" #n, u##n, u##n, u32, u32, b < n ? a << b : 0) \
    MIXED("shr.u" #n " shr.b" #n, u##n, u##n, u32, u32, b < n ? a >> b : 0) \
    MIXED("shr.s" #n, s##n, s##n, u32, u32, a >> MIN(b, n - 1))
SHIFTS(16) SHIFTS(32) SHIFTS(64)
OP("shf.l.wrap.b32", u32, ((u64)b << 32 | a) << (c & 31) >> 32)
OP("shf.r.wrap.b32", u32, ((u64)b << 32 | a) >> (c & 31))
OP("shf.l.clamp.b32", u32, ((u64)b << 32 | a) << MIN(c, 32) >> 32)
OP("shf.r.clamp.b32", u32, ((u64)b << 32 | a) >> MIN(c, 32))

INLINE u64 low_bits(u32 n) { return n < 64 ? (1ULL << n) - 1 : UINT64_MAX; }
INLINE u32 leading_zeros(u64 a) { return a ? __builtin_clzll(a) : 64; }
INLINE u64 field(u64 a, u32 start, u32 length) { return start < 64 ? a >> start & low_bits(length) : 0; }
INLINE s64 signed_field(s64 a, u32 start, u32 length) {
    u32 unused = 64 - MIN(length, 64);
    return length ? (s64)((u64)(a >> MIN(start, 63)) << unused) >> unused : 0;
}
INLINE u64 insert_field(u64 a, u64 b, u32 start, u32 length) {
    return start < 64 ? (b & ~(low_bits(length) << start)) | (a & low_bits(length)) << start : b;
}
INLINE u64 reverse(u64 a) {
    a = (a & 0x5555555555555555) << 1 | (a >> 1 & 0x5555555555555555);
    a = (a & 0x3333333333333333) << 2 | (a >> 2 & 0x3333333333333333);
    return __builtin_bswap64((a & 0x0f0f0f0f0f0f0f0f) << 4 | (a >> 4 & 0x0f0f0f0f0f0f0f0f));
}
#define BIT_FIELDS(n) \
    CONVERT("popc.b" #n, u32, u##n, __builtin_popcountll(a)) \
    CONVERT("clz.b" #n, u32, u##n, leading_zeros(a) - (64 - n)) \
    CONVERT("bfind.u" #n, u32, u##n, 63 - leading_zeros(a)) \
    CONVERT("bfind.s" #n, u32, s##n, 63 - leading_zeros(a < 0 ? ~a : a)) \
    CONVERT("bfind.shiftamt.u" #n, u32, u##n, a ? leading_zeros(a) - (64 - n) : ALL) \
    OP("brev.b" #n, u##n, reverse(a) >> (64 - n)) \
    MIXED("bfe.u" #n, u##n, u##n, u32, u32, field(a, b & 255, c & 255)) \
    MIXED("bfe.s" #n, s##n, s##n, u32, u32, signed_field(a, b & 255, c & 255)) \
    MIXED("bfi.b" #n, u##n, u##n, u##n, u32, insert_field(a, b, c & 255, d & 255))
BIT_FIELDS(32) BIT_FIELDS(64)
OP("bmsk.clamp.b32", u32, low_bits(b) << MIN(a, 32))

INLINE u32 pick_byte(u32 a, u32 b, u32 selector) {
    u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 255;
    return selector & 8 ? (byte >> 7) * 255 : byte;
}
#define PICK(i) (pick_byte(a, b, c >> 4 * (i)) << 8 * (i))
OP("prmt.b32", u32, PICK(0) | PICK(1) | PICK(2) | PICK(3))
#define TERM(i) (truth(d >> (i) & 1) & ((i) & 4 ? a : ~a) & ((i) & 2 ? b : ~b) & ((i) & 1 ? c : ~c))
OP("lop3.b32", u32, TERM(0) | TERM(1) | TERM(2) | TERM(3) | TERM(4) | TERM(5) | TERM(6) | TERM(7))

// The nth set bit of a, counting up or down from bit `start`.
static u32 find_set_bit(u32 a, u32 start, s32 n) {
    if (!n) return start < 32 && a >> start & 1 ? start : ALL;
    for (s32 step = n > 0 ? 1 : -1; start < 32; start += step)
        if (a >> start & 1 && !(n -= step)) return start;
    return ALL;
}
OP("fns.b32", u32, find_set_bit(a, b, c))

// ---- Addresses

#define WINDOW(name, space) \
    OP("cvta." name ".u64", u64, a + window(space)) OP("cvta.to." name ".u64", u64, a - window(space)) \
    CONVERT("isspacep." name, pred, u64, space_of(a) == (space))
WINDOW("shared", SHARED) WINDOW("local", LOCAL) WINDOW("param", PARAM)
CONVERT("isspacep.global", pred, u64, space_of(a) == GLOBAL)

// ---- Floating point

// ex2 is in every softmax, and the C library's does not vectorise. Taylor's series of 2^f for |f| <= 1/2.
INLINE f32 power_of_two(f32 x) {
    f32 clamped = x < -160 ? -160 : x > 160 ? 160 : x, shifted = clamped + 0x1.8p23F;
    f32 f = clamped - (shifted - 0x1.8p23F);
    f32 high = 9.618129108e-3F + f * (1.333355815e-3F + f * (1.540353039e-4F + f * 1.525273380e-5F));
    f32 series = 1 + f * (6.931471806e-1F + f * (2.402265070e-1F + f * (5.550410866e-2F + f * high)));
    s32 n = (s32)(f32_bits(shifted) - f32_bits(0x1.8p23F));
    return series * as_f32((u32)(n / 2 + 127) << 23) * as_f32((u32)(n - n / 2 + 127) << 23);
}

// A NaN loses to a number, and -0 is less than +0.
#define LESSER(a, b) (isnan(b) || a < b || (a == b && copysign(1, a) < 0) ? a : b)
#define GREATER(a, b) (isnan(b) || a > b || (a == b && copysign(1, b) < 0) ? a : b)
#define ALL_FLOATS(name, e) FLOATS(name, e) HALVES(name, e)
ALL_FLOATS("add", a + b)
ALL_FLOATS("sub", a - b)
ALL_FLOATS("mul", a * b)
ALL_FLOATS("neg", -a)
ALL_FLOATS("abs", fabs(a))
ALL_FLOATS("min", LESSER(a, b))
ALL_FLOATS("max", GREATER(a, b))
ALL_FLOATS("min.NaN", isunordered(a, b) ? NAN : LESSER(a, b))
ALL_FLOATS("max.NaN", isunordered(a, b) ? NAN : GREATER(a, b))
OP("fma.f32 mad.f32", f32, fmaf(a, b, c))
OP("fma.f64 mad.f64", f64, fma(a, b, c))
HALVES("fma", round_to_odd((f64)a * b + c))
FLOATS("div", a / b)
FLOATS("rcp", 1 / a)
FLOATS("copysign", copysign(b, a))
OP("sqrt.f32", f32, sqrtf(a))
OP("sqrt.f64", f64, sqrt(a))
FLOATS("rsqrt", 1 / sqrt(a))
OP("ex2.f32", f32, power_of_two(a)) HALVES("ex2", power_of_two(a))
OP("tanh.f32", f32, tanhf(a)) HALVES("tanh", tanhf(a))
OP("lg2.f32", f32, log2f(a))
OP("sin.f32", f32, sinf(a))
OP("cos.f32", f32, cosf(a))

// ---- Comparisons

#define TEST(opcodes, T, e) CONVERT(opcodes, pred, T, e)
#define TEST_FLOATS(name, e) TEST(name ".f32", f32, e) TEST(name ".f64", f64, e)
#define COMPARE_FLOATS(name, e) \
    TEST_FLOATS("setp." name, e) TEST("setp." name ".f16", f16, e) TEST("setp." name ".bf16", bf16, e)
#define EQUALITY(name, e) \
    TEST(ANY_SIGN_OF(name, 16), u16, e) TEST(ANY_SIGN_OF(name, 32), u32, e) TEST(ANY_SIGN_OF(name, 64), u64, e)
#define ORDER_OF(n, name, alias, e) \
    TEST("setp." name ".s" #n, s##n, e) TEST("setp." name ".u" #n " setp." alias ".u" #n, u##n, e)
#define ORDER(name, alias, e) \
    ORDER_OF(16, name, alias, e) ORDER_OF(32, name, alias, e) ORDER_OF(64, name, alias, e) COMPARE_FLOATS(name, e)
EQUALITY("setp.eq", a == b)
EQUALITY("setp.ne", a != b)
ORDER("lt", "lo", a < b)
ORDER("le", "ls", a <= b)
ORDER("gt", "hi", a > b)
ORDER("ge", "hs", a >= b)
COMPARE_FLOATS("eq", a == b)
COMPARE_FLOATS("ne", (a < b) | (a > b))
COMPARE_FLOATS("equ", !((a < b) | (a > b)))
COMPARE_FLOATS("neu", a != b)
COMPARE_FLOATS("ltu", !(a >= b))
COMPARE_FLOATS("leu", !(a > b))
COMPARE_FLOATS("gtu", !(a <= b))
COMPARE_FLOATS("geu", !(a < b))
COMPARE_FLOATS("num", !isunordered(a, b))
COMPARE_FLOATS("nan", isunordered(a, b))
TEST_FLOATS("testp.finite", isfinite(a))
TEST_FLOATS("testp.infinite", isinf(a))
TEST_FLOATS("testp.number", !isnan(a))
TEST_FLOATS("testp.notanumber", isnan(a))

// ---- The common conversions. `convert`, below, does the rest.

CONVERT("cvt.u64.u32 cvt.s64.u32", u64, u32, a)
CONVERT("cvt.s64.s32 cvt.u64.s32", s64, s32, a)
CONVERT("cvt.u32.u16", u32, u16, a)
CONVERT("cvt.s32.s16", s32, s16, a)
CONVERT("cvt.rn.f32.s32", f32, s32, a)
CONVERT("cvt.rn.f32.u32", f32, u32, a)
CONVERT("cvt.rn.f32.f64", f32, f64, a)
CONVERT("cvt.rn.f64.s32", f64, s32, a)
CONVERT("cvt.f64.f32", f64, f32, a)
CONVERT("cvt.f32.f16", f32, f16, a)
CONVERT("cvt.f32.bf16", f32, bf16, a)
CONVERT("cvt.rn.f16.f32", f16, f32, a)
CONVERT("cvt.rn.bf16.f32", bf16, f32, a)
CONVERT("cvt.rn.f16x2.f32", u32, f32, to_f16(a) << 16 | to_f16(b))
CONVERT("cvt.rn.bf16x2.f32", u32, f32, to_bf16(a) << 16 | to_bf16(b))
CONVERT("cvt.rni.s32.f32", s32, f32, isnan(a) ? 0 : a >= 0x1p31F ? INT32_MAX : (s32)rintf(MAX(a, -0x1p31F)))
OP("cvt.rna.tf32.f32", u32, (a & 0x7f800000) == 0x7f800000 ? a : (a + 0x1000) & ~0x1fffU)
OP("cvt.sat.f32.f32", f32, a > 0 ? MIN(a, 1) : 0)
OP("cvt.rni.f32.f32", f32, rintf(a))
OP("cvt.rzi.f32.f32", f32, truncf(a))

// NOLINTEND(bugprone-macro-parentheses, bugprone-narrowing-conversions)

// ---- Moves, and sums of addresses

HANDLER(move_32) {
    assign(operand(w, in, 0), operand(w, in, 1), mask);
    return in + 1;
}
// clang-format on
ENLIST(move_32, ANY_SIGN_OF("mov", 16) " " ANY_SIGN_OF("mov", 32) " mov.f32 mov.pred cvt.u32.u64 cvt.u16.u32")

HANDLER(move_64) {
    for (int i = 0; i < 2; i++) assign(operand(w, in, 0) + i, operand(w, in, 1) + i, mask);
    return in + 1;
}
ENLIST(move_64, ANY_SIGN_OF("mov", 64) " mov.f64 cvta.global.u64 cvta.to.global.u64 cvta.const.u64 cvta.to.const.u64")

// Addresses are added so often that this is worth doing without joining the halves.
HANDLER(add_64) {
    const Lanes *a = operand(w, in, 1), *b = operand(w, in, 2);
    Lanes low, high;
    EACH_VECTOR {
        low.vector[v] = a[0].vector[v] + b[0].vector[v];
        high.vector[v] = a[1].vector[v] + b[1].vector[v] - (Bits)(low.vector[v] < a[0].vector[v]);
    }
    assign(operand(w, in, 0), &low, mask);
    assign(operand(w, in, 0) + 1, &high, mask);
    return in + 1;
}
ENLIST(add_64, "add.s64 add.u64")

// ---- The other conversions, and packing

static long double real_value(u64 bits, Type type) {
    if (type.family == SIGNED) return (s64)extend(bits, type);
    if (type.family == UNSIGNED) return extend(bits, type);
    if (type.bytes == 2) return type.family == BFLOAT ? from_bf16(bits) : from_f16(bits);
    return type.bytes == 4 ? as_f32(bits) : as_f64(bits);
}

enum { NEAREST, TO_ZERO, DOWN, UP, TO_INTEGER = 4 };

// Rounds to the nearest, then steps to a neighbour if that was the wrong way.
static u64 float_bits(long double x, Type type, int rounding) {
    u64 bits = type.bytes == 8         ? f64_bits((f64)x)
               : type.bytes == 4       ? f32_bits((f32)x)
               : type.family == BFLOAT ? to_bf16(round_to_odd((f64)x))
                                       : to_f16(round_to_odd((f64)x));
    long double nearest = fabsl(real_value(bits, type));
    if (rounding == NEAREST) return bits;
    bool away_from_zero = rounding == (x < 0 ? DOWN : UP);
    return away_from_zero ? bits + (nearest < fabsl(x)) : bits - (nearest > fabsl(x));
}

static u64 converted(const Instruction* in, u64 bits, Type to) {
    long double (*const to_integer[])(long double) = {rintl, truncl, floorl, ceill};
    bool from_integer = in->source_type.family <= SIGNED;
    if (from_integer && to.family <= SIGNED && !in->saturate) return extend(extend(bits, in->source_type), to);
    long double x = real_value(bits, in->source_type);
    if (in->flush && !from_integer && in->source_type.bytes == 4 && fabsl(x) < 0x1p-126) x *= 0;
    if (in->rounding & TO_INTEGER) x = to_integer[in->rounding % TO_INTEGER](x);
    if (to.family > SIGNED) {
        if (in->saturate) x = x > 0 ? MIN(x, 1) : 0;
        if (in->flush && to.bytes == 4 && fabsl(x) < 0x1p-126) x *= 0;
        return float_bits(in->relu && x < 0 ? 0 : x, to, in->rounding % TO_INTEGER);
    }
    long double most = low_bits(8 * to.bytes - (to.family == SIGNED)), least = to.family == SIGNED ? -most - 1 : 0;
    if (isnan(x)) return to.bytes == 8 || in->source_type.bytes == 8 ? 1ULL << (8 * to.bytes - 1) : 0;
    x = MAX(least, MIN(x, most));
    return x < 0 ? (u64)(s64)x : (u64)x;
}

HANDLER(convert) {
    Type to = {in->type.family, in->type.bytes >> in->type.pair, false};
    EACH_LANE_OF(mask) {
        u64 result = converted(in, value_of(w, &in->op[1], l), to);
        if (in->type.pair) result = result << 16 | converted(in, value_of(w, &in->op[2], l), to);
        set_value(w, &in->op[0], l, result);
    }
    return in + 1;
}

// mov.b32 d, {a, b} and its like.
HANDLER(pack) {
    u32 parts = in->operands - 1, bits = 8 * in->type.bytes / parts;
    Lanes result[2] = {0};
    for (u32 i = 0; i < parts; i++) {
        const Lanes* part = operand(w, in, (int)i + 1);
        EACH_VECTOR result[i * bits / 32].vector[v] |= (part->vector[v] & (u32)low_bits(bits)) << i * bits % 32;
    }
    assign(operand(w, in, 0), &result[0], mask);
    if (in->type.bytes == 8) assign(operand(w, in, 0) + 1, &result[1], mask);
    return in + 1;
}

HANDLER(unpack) {
    u32 parts = in->outputs, bits = 8 * in->type.bytes / parts;
    const Lanes *source = operand(w, in, in->outputs), whole[2] = {source[0], source[in->type.bytes == 8]};
    for (u32 i = 0; i < parts; i++) {
        Lanes part;
        EACH_VECTOR part.vector[v] = whole[i * bits / 32].vector[v] >> i * bits % 32;
        assign(operand(w, in, (int)i), &part, mask);
    }
    return in + 1;
}

// ---- Instructions that are another with something added

// For in->inner: its result goes to the first scratch register, and its operands come from the next three.
#define IN_SCRATCH(i) \
    { .at = (i) * sizeof(Lanes), .file = SCRATCH }
static const Instruction ON_SCRATCH = {.op = {IN_SCRATCH(0), IN_SCRATCH(1), IN_SCRATCH(2), IN_SCRATCH(3)}};

static void run_rounded(Warp* w, const Instruction* in, const Instruction* operands, Mask mask) {
    static const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    if (in->rounding) (void)fesetround(modes[in->rounding]);
    in->inner(w, operands, mask);
    if (in->rounding) (void)fesetround(FE_TONEAREST);
}

HANDLER(rounded) {
    run_rounded(w, in, in, mask);
    return in + 1;
}

// For .ftz, .sat and .relu, on floats of 32 bits or 16, and for pairs of 16.
HANDLER(modified) {
    Type type = in->source_type;
    u32 bits = 8 * type.bytes >> type.pair, sign = 1U << (bits - 1);
    u32 infinity = bits == 32 ? 0x7f800000 : type.family == BFLOAT ? 0x7f80 : 0x7c00, one = infinity >> 1 & infinity;
    u32 kept = in->flush ? sign : ALL, *x = w->scratch[0].lane;  // of a subnormal number
    Lanes result = {0};
    for (u32 shift = 0; shift < 8U * type.bytes; shift += bits) {
        for (int i = 1; i < in->operands; i++) {
            const Lanes* source = operand(w, in, i);
            EACH_VECTOR {
                Bits value = source->vector[v] >> shift;
                w->scratch[i].vector[v] = value & ((Bits)((value & infinity) != 0) | kept);
            }
        }
        run_rounded(w, in, &ON_SCRATCH, ALL);
        if (in->flush) EACH_LANE x[l] &= x[l] & infinity ? ALL : sign;
        if (in->saturate) EACH_LANE x[l] = x[l] > infinity ? 0 : MIN(x[l], one);
        if (in->relu) EACH_LANE x[l] = x[l] & sign ? 0 : x[l];
        EACH_LANE result.lane[l] |= x[l] << shift;
    }
    assign(operand(w, in, 0), &result, mask);
    return in + 1;
}

// setp with a second result or a third operand, and set, which gives a number. Either may compare pairs.
enum { ALONE, AND, OR, XOR };
HANDLER(compare) {
    Instruction plain = {.op = {IN_SCRATCH(0), in->op[in->outputs], in->op[in->outputs + 1]}};
    in->inner(w, &plain, ALL);
    Mask results[2] = {mask_of(w->scratch), ~mask_of(w->scratch)};
    if (in->source_type.pair) {
        for (int i = 1; i < 3; i++) EACH_LANE w->scratch[i].lane[l] = operand(w, &plain, i)->lane[l] >> 16;
        in->inner(w, &ON_SCRATCH, ALL);
        results[1] = mask_of(w->scratch);
    }
    Mask c = in->mode == ALONE ? 0 : predicate(w, &in->op[in->outputs + 2]);
    for (int i = 0; i < 2; i++)
        results[i] = in->mode == AND ? results[i] & c : in->mode == OR ? results[i] | c : results[i] ^ c;
    bool halves = in->source_type.pair && in->type.family != PREDICATE;
    Type type = {in->type.family, halves ? 2 : in->type.bytes, false};
    u32 yes = type.family == FLOAT || type.family == BFLOAT ? float_bits(1, type, NEAREST) : low_bits(8 * type.bytes);
    for (int i = 0; i < in->outputs; i++)
        EACH_LANE_OF(mask)
            set_value(w, &in->op[i], l, (results[i] >> l & 1) * yes | (halves & results[1] >> l) * yes << 16);
    return in + 1;
}

// add.cc, subc, madc.hi.cc and the rest, from which wider integers are built.
enum { CARRY_IN = 1, CARRY_OUT = 2, SUBTRACT = 4, HIGH_HALF = 8 };
HANDLER(with_carry) {
    typedef unsigned __int128 u128;
    int bits = 8 * in->type.bytes;
    EACH_LANE_OF(mask) {
        u64 a = extend(value_of(w, &in->op[1], l), in->type), b = extend(value_of(w, &in->op[2], l), in->type);
        if (in->operands == 4) {
            u128 product = in->type.family == SIGNED ? (u128)((__int128)(s64)a * (s64)b) : (u128)a * b;
            a = product >> (in->mode & HIGH_HALF ? bits : 0);
            b = value_of(w, &in->op[3], l);
        }
        u128 x = a & low_bits(bits), y = (u128)(b & low_bits(bits)) + (in->mode & CARRY_IN ? w->carry.lane[l] : 0);
        u128 result = in->mode & SUBTRACT ? x - y : x + y;
        if (in->mode & CARRY_OUT) w->carry.lane[l] = result >> bits & 1;
        set_value(w, &in->op[0], l, result);
    }
    return in + 1;
}
