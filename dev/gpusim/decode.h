// Turns the text of a kernel, and of the functions it calls, into instructions. This happens once, at its first use.
// An instruction that cannot be decoded is reported only if a thread reaches it.
#pragma once

#include "opcodes.h"

// One of PTX's unlimited registers, and the span of instructions over which it holds a value.
typedef struct {
    int first, last, mentions;
    bool wide, set_first;  // whether its first mention is sure to set it
    u32 slot;
} Register;

typedef struct {
    Token name;
    int at;  // an instruction: the one that has the label, or one that refers to it
} Label;

typedef struct {
    Kernel* kernel;
    u64* constants;
    int constant_count;
    Variable* shared;  // those of the module that this kernel uses
    int shared_count;
    bool uses_dynamic;
    u32 group_scratch;  // its address plus one
    // Of the routine in hand:
    Routine* routine;
    const char* text;
    Variable* symbols;
    Register* registers;
    Label *labels, *references;
    int symbol_count, register_count, label_count, reference_count;
    Token file;
    int line;
} Decoder;

// Takes the next aligned place in a space of which `used` bytes are taken.
static u32 reserve(u32* used, u64 bytes, u64 alignment) {
    u32 at = round_up(*used, alignment);
    *used = at + bytes;
    return at;
}

static Routine* routine_for(Kernel* k, const Function* f) {
    for (int i = 0; i < k->routine_count; i++)
        if (k->routines[i]->function == f) return k->routines[i];
    Routine* r = zeroed(sizeof *r);
    r->function = f;
    k->routines = checked(realloc(k->routines, (k->routine_count + 1) * sizeof(void*)));
    return k->routines[k->routine_count++] = r;
}

// ---- Names

static u32 declare(Decoder* d, Variable v) {
    Kernel* k = d->kernel;
    if (v.space == SHARED) v.address = reserve(&k->static_shared_bytes, v.bytes, v.alignment);
    if (v.space == LOCAL) v.address = reserve(&k->local_bytes, v.bytes, v.alignment);
    if (v.space == PARAM) v.address = reserve(&k->parameter_bytes, v.bytes, v.alignment);
    if (v.space == REGISTER) {
        v.address = d->register_count;
        for (int i = 0; i < MAX(1, v.registers); i++) APPEND(d->registers, d->register_count)->wide = v.type.bytes == 8;
    }
    *APPEND(d->symbols, d->symbol_count) = v;
    return v.address;
}

// Only a kernel's own parameters are shared by its threads. Those of a call are each thread's own.
static u32 declare_local(Decoder* d, Variable v) {
    if (v.space == PARAM) v.space = LOCAL;
    return declare(d, v);
}

// Gives a variable with no name if there is none. For %r12, it gives number 12 of %r<n>.
static Variable look_up(Decoder* d, Token name) {
    for (int i = d->symbol_count - 1; i >= 0; i--) {
        Variable v = d->symbols[i];
        if (!v.registers && same(v.name, name)) return v;
        if (!v.registers || name.length <= v.name.length || memcmp(name.at, v.name.at, v.name.length) != 0) continue;
        char* end;
        long number = strtol(name.at + v.name.length, &end, 10);
        v.address += number;
        if (end == name.at + name.length && number < v.registers) return v;
    }
    for (int i = 0; i < d->shared_count; i++)
        if (same(d->shared[i].name, name)) return d->shared[i];
    const Variable* found = find_variable(d->kernel->module, name);
    if (!found || found->space != SHARED) return found ? *found : (Variable){0};
    Variable v = *found;
    d->uses_dynamic |= !v.bytes;
    v.address =
        v.bytes ? reserve(&d->kernel->static_shared_bytes, v.bytes, v.alignment) : d->kernel->dynamic_shared_start;
    return *APPEND(d->shared, d->shared_count) = v;
}

// ---- Operands

static Operand constant(Decoder* d, u64 value) {
    int i = 0;
    while (i < d->constant_count && d->constants[i] != value) i++;
    if (i == d->constant_count) *APPEND(d->constants, d->constant_count) = value;
    return (Operand){.at = sizeof(Lanes[2]) * i, .file = CONSTANTS, .wide = true};
}

// Gives an operand in NO_FILE for a name that it does not know.
static Operand special_register(Decoder* d, Instruction* in, Token name) {
    for (int i = 0; i < COUNT(OF_THREAD_NAMES); i++)
        if (is(name, OF_THREAD_NAMES[i])) return (Operand){.at = i * sizeof(Lanes), .file = OF_THREAD};
    for (int i = 0; i < COUNT(OF_BLOCK_NAMES); i++)
        if (is(name, OF_BLOCK_NAMES[i])) return (Operand){.at = i * sizeof(Lanes), .file = OF_BLOCK};
    if (is(name, "%reserved_smem_offset_1")) {  // scratch space of cooperative groups
        if (!d->group_scratch) d->group_scratch = 1 + reserve(&d->kernel->static_shared_bytes, 512, 16);
        return constant(d, d->group_scratch - 1);
    }
    if (among(name, "%clock %clock64 %globaltimer")) in->run = read_clock;
    if (in->run == read_clock || among(name, "%smid %envreg0")) return constant(d, 0);
    return is(name, "_") ? (Operand){.file = SCRATCH, .never_read = true} : (Operand){0};
}

static Operand parse_operand(Decoder* d, Instruction* in, bool is_address) {
    bool negated = eat(&d->text, "!");
    Token name = peek(d->text);
    if (isdigit(*name.at) || among(name, "- WARP_SZ")) {
        u64 value = parse_number(&d->text) + parse_offset(&d->text);
        return constant(d, in->type.family == PREDICATE ? truth(value != 0) : value);
    }
    next_token(&d->text);
    Variable v = look_up(d, name);
    u64 offset = parse_offset(&d->text);
    if (v.space == REGISTER) {
        Operand op = {.at = v.address, .file = REGISTERS, .wide = v.type.bytes == 8, .negated = negated};
        op.is_predicate = v.type.family == PREDICATE;
        op.offset = (s32)offset;
        return (u64)(s64)op.offset == offset || !op.wide ? op : (Operand){0};
    }
    if (v.name.length) {
        if (is_address && in->space == PARAM) in->space = v.space;
        return constant(d, v.address + offset + (is_address && in->space == GENERIC ? window(v.space) : 0));
    }
    Function* f = find_function(d->kernel->module, name);
    if (!f) return special_register(d, in, name);
    if (f->body) routine_for(d->kernel, f);
    return constant(d, (u64)f);
}

// Gives whether it knew them all.
static bool parse_operands(Decoder* d, Instruction* in, const Opcode* o) {
    bool outputs =
        !is(peek(d->text), "[") && !among(o->name, "cp nanosleep") && (!among(o->name, "bar barrier") || has(o, "red"));
    for (int braces = 0; !is(peek(d->text), ";");) {
        braces += eat(&d->text, "{");
        bool is_address = eat(&d->text, "[");
        if (in->operands == MAX_OPERANDS || !(in->op[in->operands++] = parse_operand(d, in, is_address)).file)
            return false;
        if (is_address && !eat(&d->text, "]")) return false;
        braces -= eat(&d->text, "}");
        in->outputs += outputs;
        if (!eat(&d->text, "|") && eat(&d->text, ",") && !braces) outputs = false;
    }
    return true;
}

// ---- Statements

static Instruction* add_instruction(Decoder* d, const char* text) {
    Instruction* in = APPEND(d->routine->code, d->routine->length);
    in->text = text;
    in->file = d->file;
    in->line = d->line;
    return in;
}

static void refer_to_label(Decoder* d) {
    *APPEND(d->references, d->reference_count) = (Label){next_token(&d->text), d->routine->length - 1};
}

// call (result), function, (arguments)
static Handler* parse_call(Decoder* d, Instruction* in) {
    Call* c = zeroed(sizeof *c);
    in->details = c;
    if (eat(&d->text, "(")) {
        Variable result = look_up(d, next_token(&d->text));
        if (result.space != LOCAL) return NULL;
        c->result = result.address;
        c->result_bytes = result.bytes;
        skip_past(&d->text, ",");
    }
    Module* m = d->kernel->module;
    const Function* f = find_function(m, peek(d->text));
    in->op[in->operands++] = parse_operand(d, in, false);
    if (eat(&d->text, ",") && eat(&d->text, "("))
        for (; !eat(&d->text, ")"); eat(&d->text, ",")) {
            Variable v = look_up(d, next_token(&d->text));
            if (v.space != LOCAL) return NULL;
            *APPEND(c->arguments, c->argument_count) = v.address;
        }
    if (f && is(f->name, "vprintf")) d->kernel->prints = true;
    if (f && !f->body) return builtin_named(f->name);
    if (f) c->routine = routine_for(d->kernel, f);
    for (int i = 0; !f && i < m->function_count; i++)
        if (m->functions[i].address_taken && m->functions[i].body) routine_for(d->kernel, &m->functions[i]);
    return call;
}

static Handler* choose_return(const Decoder* d, Instruction* in) {
    in->details = d->routine;
    return d->routine == d->kernel->routines[0] ? exit_thread : return_to_caller;
}

static void note_store(Decoder* d, const Instruction* in, const Opcode* o) {
    if ((!among(o->name, "st atom red cp") && !has(o, "store")) || (in->space != SHARED && in->space != GENERIC))
        return;
    u32 bytes = in->run == copy_async ? d->constants[in->op[2].at / sizeof(Lanes[2])]
                                      : (u64)in->type.bytes * MAX(1, in->elements);
    if (bytes) d->kernel->cell_shift = MIN(d->kernel->cell_shift, (u32)__builtin_ctz(bytes));
}

static void parse_instruction(Decoder* d) {
    Instruction* in = add_instruction(d, peek(d->text).at);
    if (eat(&d->text, "@")) in->guard = parse_operand(d, in, false);
    Opcode o = split_opcode(next_token(&d->text));
    read_modifiers(in, &o);
    if (among(o.name, "bra brx")) {
        if (is(o.name, "brx")) in->op[in->operands++] = parse_operand(d, in, false);
        eat(&d->text, ",");
        refer_to_label(d);
        in->run = in->operands ? branch_by_index : branch;
    } else if (is(o.name, "call")) {
        in->run = parse_call(d, in);
    } else if (is(o.name, "ret")) {
        in->run = choose_return(d, in);
    } else if (parse_operands(d, in, &o) && !in->run) {
        in->run = choose_handler(in, &o);
        note_store(d, in, &o);
    }
    if (!in->run) in->run = unimplemented;
    skip_past(&d->text, ";");
}

static void parse_branch_table(Decoder* d) {
    int start = d->routine->length;
    add_instruction(d, d->text);
    do {
        add_instruction(d, d->text)->run = branch;
        refer_to_label(d);
    } while (eat(&d->text, ","));
    d->routine->code[start].run = skip_table;
    d->routine->code[start].op[0].at = d->routine->length - start - 1;
}

static void parse_directive(Decoder* d) {
    Token word = peek(d->text);
    if (eat(&d->text, ".loc")) {
        u64 file = parse_number(&d->text);
        d->file = file < (u64)d->kernel->module->file_count ? d->kernel->module->files[file] : (Token){0};
        d->line = (int)parse_number(&d->text);
        skip_line(&d->text);
        return;
    }
    if (eat(&d->text, ".branchtargets")) {
        parse_branch_table(d);
    } else if (!among(word, ".pragma .callprototype .calltargets")) {
        Variable v = parse_variable(&d->text);
        if (v.space <= GLOBAL) cannot_parse(word.at);
        d->routine->has_arrays |= v.space == LOCAL;
        for (declare_local(d, v); eat(&d->text, ","); declare_local(d, v)) parse_name(&d->text, &v, v.type.bytes);
    }
    skip_past(&d->text, ";");
}

// Up to the closing brace. Names and labels declared here end with it: inline assembly repeats both.
static void parse_scope(Decoder* d) {
    int symbols = d->symbol_count, labels = d->label_count, references = d->reference_count;
    while (!eat(&d->text, "}")) {
        const char* after = d->text;
        Token token = next_token(&after);
        if (!token.length) cannot_parse(d->routine->function->name.at);
        if (eat(&after, ":")) {
            *APPEND(d->labels, d->label_count) = (Label){token, d->routine->length};
            d->text = after;
        } else if (eat(&d->text, "{")) {
            parse_scope(d);
        } else if (!eat(&d->text, ";")) {
            (*token.at == '.' ? parse_directive : parse_instruction)(d);
        }
    }
    for (int i = d->reference_count - 1; i >= references; i--) {
        int label = labels;
        while (label < d->label_count && !same(d->labels[label].name, d->references[i].name)) label++;
        if (label == d->label_count) continue;
        d->routine->code[d->references[i].at].target_index = d->labels[label].at;
        d->references[i] = d->references[--d->reference_count];
    }
    d->symbol_count = symbols;
    d->label_count = labels;
}

// ---- Registers. Those that never hold a value at the same time share a slot, which keeps a warp within the cache.

// The guard is operand -1.
static Operand* register_operand(Instruction* in, int i) {
    Operand* op = i < 0 ? &in->guard : &in->op[i];
    return op->file == REGISTERS ? op : NULL;
}

static bool jumps(const Instruction* in) { return in->run == branch || in->run == branch_by_index; }

static void find_spans(Decoder* d) {
    Instruction* code = d->routine->code;
    int length = d->routine->length, *labels_before = zeroed((length + 1) * sizeof(int));
    for (int at = 0; at < length; at++) {
        if (jumps(&code[at])) labels_before[code[at].target_index] = 1;
        for (int i = code[at].operands - 1; i >= -1; i--) {
            const Operand* op = register_operand(&code[at], i);
            if (!op) continue;
            Register* r = &d->registers[op->at];
            if (!r->mentions++)
                *r = (Register){at, at, 1, r->wide, i >= 0 && i < code[at].outputs && !code[at].guard.file, 0};
            r->last = at;
        }
    }
    for (int at = 0; at < length; at++) labels_before[at + 1] += labels_before[at];
    // A value may be needed all the way round a loop, unless it is set and used with no label between.
    for (Register* r = d->registers; r < d->registers + d->register_count; r++) {
        if (!r->mentions || (r->set_first && labels_before[r->first] == labels_before[r->last])) continue;
        for (bool grew = true; grew;) {
            grew = false;
            for (int at = r->first; at < length; at++) {
                int start = code[at].target_index;
                if (!jumps(&code[at]) || start > MIN(at, r->last) || (r->first <= start && at <= r->last)) continue;
                r->first = MIN(r->first, start);
                r->last = MAX(r->last, at);
                grew = true;
            }
        }
    }
    free(labels_before);
}

static int by_first_mention(const void* a, const void* b) {
    return (*(Register* const*)a)->first - (*(Register* const*)b)->first;
}

static void assign_slots(Decoder* d) {
    Register** sorted = zeroed(d->register_count * sizeof(void*));
    Register** holders = zeroed(d->register_count * sizeof(void*));
    int used = 0, slots = 0;
    for (int i = 0; i < d->register_count; i++)
        if (d->registers[i].mentions) sorted[used++] = &d->registers[i];
    qsort(sorted, used, sizeof(void*), by_first_mention);
    for (int i = 0; i < used; i++) {
        Register* r = sorted[i];
        int s = 0;
        while (s < slots && (holders[s]->last >= r->first || holders[s]->wide != r->wide)) s++;
        r->slot = s < slots ? holders[s]->slot : reserve(&d->kernel->registers, 1 + r->wide, 1);
        holders[s] = r;
        slots += s == slots;
    }
    free(sorted);
    free(holders);
}

// ---- Routines and kernels

static void decode_routine(Decoder* d, int number) {
    Kernel* k = d->kernel;
    Routine* r = d->routine = k->routines[number];
    const Function* f = r->function;
    d->text = f->body;
    d->symbol_count = d->register_count = 0;
    r->local_start = k->local_bytes;
    r->register_start = k->registers;
    if (number) r->link = reserve(&k->local_bytes, sizeof(Link), 8);
    if (f->result.bytes) r->result = declare_local(d, f->result);
    r->parameters = zeroed(f->parameter_count * sizeof(u32));
    for (int i = 0; i < f->parameter_count; i++)
        r->parameters[i] = (number ? declare_local : declare)(d, f->parameters[i]);
    parse_scope(d);
    if (d->reference_count) cannot_parse(d->references[0].name.at);
    Instruction* end = add_instruction(d, "ret;");
    end->run = choose_return(d, end);

    find_spans(d);
    assign_slots(d);
    for (int at = 0; at < r->length; at++) {
        Instruction* in = &r->code[at];
        in->target = &r->code[in->target_index];
        in->order = (4094U - number) << 20 | at;  // lanes inside a call go before those that wait after it
        for (int i = -1; i < in->operands; i++) {
            Operand* op = register_operand(in, i);
            if (!op) continue;
            op->never_read = d->registers[op->at].mentions == 1;
            op->at = d->registers[op->at].slot * sizeof(Lanes);
        }
    }
    r->local_end = k->local_bytes;
    r->register_end = k->registers;
}

// Gives whether the kernel uses dynamic shared memory.
static bool decode_routines(Kernel* k, const Function* f) {
    Decoder d = {.kernel = k};
    k->registers = k->local_bytes = k->parameter_bytes = k->static_shared_bytes = k->routine_count = 0;
    k->cell_shift = 4;
    routine_for(k, f);
    for (int i = 0; i < k->routine_count; i++) decode_routine(&d, i);
    k->local_bytes = round_up(k->local_bytes, 16);
    k->constants = zeroed(d.constant_count * sizeof(Lanes[2]));
    for (int i = 0; i < 2 * d.constant_count; i++) broadcast(&k->constants[i], d.constants[i / 2] >> 32 * (i % 2));
    void* arrays[] = {d.constants, d.shared, d.symbols, d.registers, d.labels, d.references};
    for (int i = 0; i < COUNT(arrays); i++) free(arrays[i]);
    return d.uses_dynamic;
}

// Gives false if the program has no PTX that this device can run.
static bool decode(Kernel* k) {
    if (k->routines) return true;
    load_module(k->module);
    if (!k->module->text) return false;
    k->machine_registers = machine_registers(k->module, k->mangled);
    k->name = readable_name(k->mangled);
    const Function* f = find_function(k->module, k->mangled);
    if (!f || !f->body) fail("the program holds no PTX for kernel %s", k->name);
    // Dynamic shared memory follows the static, whose size is known only after a first pass.
    bool uses_dynamic = decode_routines(k, f);
    k->dynamic_shared_start = uses_dynamic ? round_up(k->static_shared_bytes, 16) : k->static_shared_bytes;
    if (uses_dynamic && k->static_shared_bytes) decode_routines(k, f);
    k->most_dynamic_bytes = 48 * 1024 - (int)k->dynamic_shared_start;
    return true;
}
