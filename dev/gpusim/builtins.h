// What the driver provides to kernels: printf, assert, malloc, free and the clock.
#pragma once

#include "access.h"
#include "control.h"

static u64 argument(const Warp* w, const Instruction* in, u32 l, int i, size_t bytes) {
    u64 value = 0;
    memcpy(&value, local_memory(w, l) + ((const Call*)in->details)->arguments[i], bytes);
    return value;
}

static void give_result(const Warp* w, const Instruction* in, u32 l, u64 value) {
    const Call* c = in->details;
    memcpy(local_memory(w, l) + c->result, &value, c->result_bytes);
}

static const void* pointer_to(Warp* w, const Instruction* in, u32 l, u64 address, u32 bytes) {
    Operand op = {.file = SCRATCH, .wide = true};
    Request r;
    set_value(w, &op, l, address);
    resolve_any(&r, w, in, &op, GENERIC, bytes, 1, 1U << l);
    return place(&r, l);
}

static const char* string_at(Warp* w, const Instruction* in, u32 l, u64 address) {
    for (u64 at = address; *(const char*)pointer_to(w, in, l, at, 1);) at++;
    return pointer_to(w, in, l, address, 1);
}

// Prints one conversion, such as %-8.3f, and gives where the next argument may start. Each is aligned to its size.
static u64 print_conversion(Warp* w, const Instruction* in, u32 l, Token conversion, u64 arguments) {
    char kind = conversion.at[conversion.length - 1];
    Phrase format = phrase("%.*s", conversion.length, conversion.at);
    if (!strchr("cdiouxXpsaAeEfFgG", kind) || strchr(format.text, '*'))
        finding(w, in, l, "printf's %s is not implemented", format.text);
    u32 bytes = strchr("cdiouxX", kind) && !strpbrk(format.text, "lzjt") ? 4 : 8;
    u64 value = 0, at = round_up(arguments, bytes);
    memcpy(&value, pointer_to(w, in, l, at, bytes), bytes);
    if (kind == 's')
        (void)printf(format.text, value ? string_at(w, in, l, value) : "(null)");
    else if (strchr("aAeEfFgG", kind))
        (void)printf(format.text, as_f64(value));
    else
        (void)printf(format.text, value);
    return at + bytes;
}

HANDLER(device_printf) {
    EACH_LANE_OF(mask) {
        u64 arguments = argument(w, in, l, 1, 8), count = 0;
        for (const char* at = string_at(w, in, l, argument(w, in, l, 0, 8)); *at; at++) {
            int length = *at == '%' ? 1 + (int)strspn(at + 1, "#0123456789-+ .*hlzjt") : 0;
            if (length && at[length] != '%' && at[length]) {
                arguments = print_conversion(w, in, l, (Token){at, length + 1}, arguments);
                count++;
            } else {
                (void)putchar(*at);
            }
            at += at[length] ? length : length - 1;
        }
        give_result(w, in, l, count);
    }
    return in + 1;
}

HANDLER(device_assert) {
    int l = first_lane(mask);
    finding(w, in, l, "%s:%lu: assertion `%s` failed", string_at(w, in, l, argument(w, in, l, 1, 8)),
            argument(w, in, l, 2, 4), string_at(w, in, l, argument(w, in, l, 0, 8)));
}

HANDLER(device_malloc) {
    EACH_LANE_OF(mask) {
        const Allocation* a = allocate(MAX(1, argument(w, in, l, 0, 8)), DEVICE, NULL);
        give_result(w, in, l, a ? a->address : 0);
    }
    return in + 1;
}

HANDLER(device_free) {
    EACH_LANE_OF(mask) {
        u64 address = argument(w, in, l, 0, 8);
        Allocation* a = allocation_near(address);
        if (!address) continue;
        if (!a || a->freed || a->address != address || !a->written)
            finding(w, in, l, "free of what malloc did not give\n  %s", describe_address(address).text);
        release(a);
    }
    return in + 1;
}

static Handler* builtin_named(Token name) {
    if (is(name, "vprintf")) return device_printf;
    if (is(name, "__assertfail")) return device_assert;
    return is(name, "malloc") ? device_malloc : is(name, "free") ? device_free : unimplemented;
}

HANDLER(read_clock) {
    u64 now = nanoseconds();
    EACH_LANE_OF(mask) set_value(w, &in->op[0], l, now);
    return in + 1;
}
