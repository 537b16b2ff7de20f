// Finds the PTX in a program, and the functions and variables in the PTX. Bodies stay text until they are launched.
#pragma once

#include <elf.h>

#include "lanes.h"
#include "memory.h"

// ---- Tokens

typedef struct {
    const char* at;
    int length;
} Token;

static bool same(Token a, Token b) { return a.length == b.length && !memcmp(a.at, b.at, a.length); }
static Token token_of(const char* text) { return (Token){text, (int)strlen(text)}; }
static bool is(Token token, const char* text) { return same(token, token_of(text)); }
static bool starts(const char* text, const char* prefix) { return !strncmp(text, prefix, strlen(prefix)); }
static char* string_of(Token token) { return checked(strndup(token.at, token.length)); }

// Whether a list of words, separated by spaces, has this one.
static bool among(Token token, const char* words) {
    for (const char* at = words; *at; at += *at == ' ') {
        Token word = {at, (int)strcspn(at, " ")};
        if (same(word, token)) return true;
        at += word.length;
    }
    return false;
}

static void skip_line(const char** text) { *text += strcspn(*text, "\n"); }

// A token is a word, which may hold dots and double colons, a string, or one other character. The end is empty.
static Token next_token(const char** text) {
    while (isspace(**text) || starts(*text, "//") || starts(*text, "/*")) {
        if (isspace(**text)) ++*text;
        if (starts(*text, "//")) skip_line(text);
        if (starts(*text, "/*")) *text = strstr(*text, "*/") + 2;
    }
    const char *start = *text, *at = start;
    while (isalnum(*at) || (*at && strchr("_$%.", *at)) || starts(at, "::")) at += *at == ':' ? 2 : 1;
    if (at == start && *at) at += *at == '"' ? strcspn(at + 1, "\"") + 2 : 1;
    *text = at;
    return (Token){start, (int)(at - start)};
}

static Token peek(const char* text) { return next_token(&text); }

static bool eat(const char** text, const char* expected) {
    return is(peek(*text), expected) && next_token(text).length;
}

static void skip_past(const char** text, const char* end) {
    for (Token token = next_token(text); token.length && !is(token, end);) token = next_token(text);
}

_Noreturn static void cannot_parse(const char* text) { fail("cannot parse the PTX at: %.100s", text); }

// An integer, or the bits of a float written as 0f3F800000 or 0d3FF0000000000000.
static u64 parse_number(const char** text) {
    while (eat(text, "+")) continue;
    bool negative = eat(text, "-");
    Token token = next_token(text);
    if (is(token, "WARP_SZ")) return 32;
    if (!isdigit(*token.at) || memchr(token.at, '.', token.length)) cannot_parse(token.at);
    int prefix = *token.at == '0' ? tolower(token.at[1]) : 0;
    if (prefix == 'f' || prefix == 'd')
        return strtoull(token.at + 2, NULL, 16) ^ (u64)negative << (prefix == 'f' ? 31 : 63);
    u64 value = prefix == 'b' ? strtoull(token.at + 2, NULL, 2) : strtoull(token.at, NULL, 0);
    return negative ? -value : value;
}

static u64 parse_offset(const char** text) { return among(peek(*text), "+ -") ? parse_number(text) : 0; }

// ---- Types and declarations

typedef enum { NO_TYPE, UNSIGNED, SIGNED, FLOAT, BFLOAT, TFLOAT, PREDICATE } Family;

typedef struct {
    u8 family, bytes;
    bool pair;  // of 16-bit floats
} Type;

static Type type_named(Token name) {
    if (among(name, "f16x2 bf16x2")) return (Type){*name.at == 'b' ? BFLOAT : FLOAT, 4, true};
    if (is(name, "bf16")) return (Type){BFLOAT, 2, false};
    if (is(name, "tf32")) return (Type){TFLOAT, 4, false};
    if (is(name, "pred")) return (Type){PREDICATE, 4, false};
    if (!among(name, "b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 f16 f32 f64")) return (Type){0};
    return (Type){*name.at == 'f' ? FLOAT : *name.at == 's' ? SIGNED : UNSIGNED, strtol(name.at + 1, NULL, 10) / 8, 0};
}

typedef enum { GENERIC, GLOBAL, SHARED, LOCAL, PARAM, REGISTER } Space;

static Space space_named(Token name) {
    if (among(name, "global const")) return GLOBAL;
    if (among(name, "shared shared::cta")) return SHARED;
    if (among(name, "param param::entry param::func")) return PARAM;
    return is(name, "local") ? LOCAL : is(name, "reg") ? REGISTER : GENERIC;
}

typedef struct {
    Token name;
    Space space;
    Type type;
    u64 bytes, alignment;
    int registers;  // %r<7> declares seven
    bool managed;
    u64 address;              // in its space; for registers, the number of the first
    const char* initializer;  // text
} Variable;

static void parse_name(const char** text, Variable* v, u64 element_bytes) {
    v->name = next_token(text);
    v->bytes = element_bytes;
    if (eat(text, "<")) {
        v->registers = (int)parse_number(text);
        skip_past(text, ">");
    }
    for (; eat(text, "["); skip_past(text, "]")) v->bytes *= is(peek(*text), "]") ? 0 : parse_number(text);
}

// For example .shared .align 4 .b8 tile[1024]
static Variable parse_variable(const char** text) {
    Variable v = {0};
    u64 elements = 1;
    bool pointer = false;  // what follows .ptr describes what is pointed to
    while (*peek(*text).at == '.') {
        const char* at = peek(*text).at + 1;
        Token word = {at, (int)strcspn(at, ". \t\n(")};
        *text = at + word.length;
        pointer |= is(word, "ptr");
        u64 alignment = is(word, "align") ? parse_number(text) : 0;
        if (pointer) continue;
        if (alignment) v.alignment = alignment;
        if (space_named(word)) v.space = space_named(word);
        if (type_named(word).family) v.type = type_named(word);
        if (among(word, "v2 v4")) elements = word.at[1] - '0';
        if (is(word, "attribute")) {
            v.managed = true;
            skip_past(text, ")");
        }
    }
    parse_name(text, &v, elements * v.type.bytes);
    if (!v.alignment) v.alignment = MAX(1, elements * v.type.bytes);
    return v;
}

// ---- Modules

typedef struct {
    Token name;
    const char* body;  // after its opening brace; NULL for what the driver provides, such as vprintf
    Variable *parameters, result;
    int parameter_count;
    u64 most_threads;  // from __launch_bounds__
    bool address_taken;
} Function;

typedef struct {
    const u8* fatbin;
    const char* text;  // NULL if all its PTX is for newer devices
    const u8* code;    // machine code that this device could run, if there is any
    bool loaded;
    int target;
    Function* functions;
    Variable* variables;
    Token* files;  // that .loc refers to
    int function_count, variable_count, file_count;
} Module;

static Function* find_function(const Module* m, Token name) {
    for (int i = 0; i < m->function_count; i++)
        if (same(m->functions[i].name, name)) return &m->functions[i];
    return NULL;
}

static Variable* find_variable(const Module* m, Token name) {
    for (int i = 0; i < m->variable_count; i++)
        if (same(m->variables[i].name, name)) return &m->variables[i];
    return NULL;
}

static void skip_braces(const char** text) {
    for (int depth = 1; depth && **text; ++*text) depth += (**text == '{') - (**text == '}');
}

static void parse_function(Module* m, const char** text) {
    Function f = {0};
    while (eat(text, ".attribute")) skip_past(text, ")");
    if (eat(text, "(")) {
        f.result = parse_variable(text);
        skip_past(text, ")");
    }
    f.name = next_token(text);
    if (eat(text, "("))
        for (; !eat(text, ")"); eat(text, ",")) *APPEND(f.parameters, f.parameter_count) = parse_variable(text);
    for (Token token; token = next_token(text), token.length && !is(token, ";");) {
        if (is(token, ".pragma")) skip_past(text, ";");
        if (among(token, ".maxntid .reqntid"))
            for (f.most_threads = parse_number(text); eat(text, ",");) f.most_threads *= parse_number(text);
        if (!is(token, "{")) continue;
        f.body = *text;
        skip_braces(text);
        break;
    }
    Function* slot = find_function(m, f.name);
    if (!slot) slot = APPEND(m->functions, m->function_count);
    if (!slot->body) *slot = f;
}

// A number, a name, generic(name) + 4, or one byte of any of these, chosen by a mask: 0xff00(name).
static u64 parse_initial_value(Module* m, const char** text) {
    if (isdigit(*peek(*text).at) || is(peek(*text), "-")) {
        u64 number = parse_number(text);
        if (!eat(text, "(")) return number;
        u64 value = parse_initial_value(m, text);
        skip_past(text, ")");
        return (value & number) >> __builtin_ctzll(number);
    }
    bool generic = eat(text, "generic") && eat(text, "(");
    Token name = next_token(text);
    if (generic) skip_past(text, ")");
    Function* f = find_function(m, name);
    const Variable* v = find_variable(m, name);
    if (f) f->address_taken = true;
    if (!f && !v) cannot_parse(name.at);
    return (f ? (u64)f : v->address) + parse_offset(text);
}

static void initialize(Module* m, const Variable* v) {
    u8* data = range_at(as_pointer(v->address), v->bytes, "an initializer").data;
    const char* text = v->initializer;
    for (u64 at = 0; !eat(&text, ";");) {
        if (eat(&text, "{") || eat(&text, "}") || eat(&text, ",")) continue;
        u64 value = parse_initial_value(m, &text);
        if (at >= v->bytes) cannot_parse(v->name.at);
        memcpy(data + at, &value, v->type.bytes);
        at += v->type.bytes;
    }
}

static void parse_module(Module* m) {
    const char* text = m->text;
    for (Token token; token = peek(text), token.length;) {
        if (eat(&text, ".entry") || eat(&text, ".func")) {
            parse_function(m, &text);
        } else if (among(token, ".global .const .shared")) {
            Variable* v = APPEND(m->variables, m->variable_count);
            *v = parse_variable(&text);
            if (v->space == GLOBAL)
                v->address = allocate(MAX(v->bytes, 1), v->managed ? MANAGED : DEVICE, string_of(v->name))->address;
            if (eat(&text, "=")) v->initializer = text;
            text += strcspn(text, ";");
        } else if (eat(&text, ".file")) {
            u64 number = parse_number(&text);
            while ((u64)m->file_count <= number) (void)APPEND(m->files, m->file_count);
            m->files[number] = next_token(&text);
        } else if (is(next_token(&text), "{")) {
            skip_braces(&text);  // debugging sections
        }
    }
    for (int i = 0; i < m->variable_count; i++)
        if (m->variables[i].initializer) initialize(m, &m->variables[i]);
}

// ---- The fat binary: a header, then a series of images, each either PTX or machine code for one architecture

_Noreturn static void ask_for_flags(const char* problem) {
    fail("%s; build it with nvcc -cudart shared --no-compress -gencode arch=compute_80,code=compute_80", problem);
}

static void load_module(Module* m) {
    typedef struct {
        u16 kind, version;
        u32 header_bytes;
        u64 bytes;
        u32 compressed_bytes, unknown, code_version, arch;
    } Image;
    enum { PTX_IMAGE = 1, CODE_IMAGE = 2 };
    if (m->loaded) return;
    m->loaded = true;
    bool any = false;
    const u8 *at = m->fatbin + *(const u16*)(m->fatbin + 6), *end = at + *(const u64*)(m->fatbin + 8);
    for (const Image* image; at < end; at += image->header_bytes + image->bytes) {
        image = (const Image*)at;
        bool compatible = (int)image->arch / 10 == settings.arch / 10 && (int)image->arch <= settings.arch;
        if (image->kind == CODE_IMAGE && compatible && !image->compressed_bytes) m->code = at + image->header_bytes;
        if (image->kind != PTX_IMAGE) continue;
        if (image->compressed_bytes) ask_for_flags("the program's PTX is compressed");
        any = true;
        if ((int)image->arch > settings.arch || (int)image->arch < m->target) continue;
        m->target = (int)image->arch;
        m->text = (const char*)at + image->header_bytes;
    }
    if (!any) ask_for_flags("the program holds no PTX");
    if (m->text) parse_module(m);
}

// How many registers a thread takes is decided by ptxas, which notes it in the machine code's .nv.info section: a
// series of records, each a format, an attribute, a size and, in one format, that many bytes. Gives 0 if not known.
static int machine_registers(const Module* m, Token kernel) {
    enum { NV_INFO = SHT_LOPROC, SIZED = 4, REGISTER_COUNT = 0x2f };
    const Elf64_Ehdr* elf = (const Elf64_Ehdr*)m->code;
    for (int i = 0; elf && i < elf->e_shnum; i++) {
        const Elf64_Shdr *sections = (const Elf64_Shdr*)(m->code + elf->e_shoff), *info = &sections[i];
        if (info->sh_type != NV_INFO) continue;
        const Elf64_Sym* table = (const Elf64_Sym*)(m->code + sections[info->sh_link].sh_offset);
        const char* names = (const char*)m->code + sections[sections[info->sh_link].sh_link].sh_offset;
        const u8 *at = m->code + info->sh_offset, *end = at + info->sh_size;
        for (; at < end; at += 4 + (at[0] == SIZED ? *(const u16*)(at + 2) : 0)) {
            const u32* record = (const u32*)at;
            if (at[1] == REGISTER_COUNT && is(kernel, names + table[record[1]].st_name)) return (int)record[2];
        }
    }
    return 0;
}

// A program with the runtime linked into it would never call us, and would only say that there is no driver.
__attribute__((constructor)) static void refuse_a_static_runtime(void) {
    FILE* file = dlsym(RTLD_NEXT, "cudaMalloc") ? NULL : fopen("/proc/self/exe", "rb");
    if (!file) return;
    Elf64_Ehdr elf;
    Elf64_Shdr section;
    char names[4096];
    size_t length = 0;
    if (fread(&elf, sizeof elf, 1, file) == 1 &&
        !fseek(file, (long)(elf.e_shoff + elf.e_shstrndx * sizeof section), SEEK_SET) &&
        fread(&section, sizeof section, 1, file) == 1 && !fseek(file, (long)section.sh_offset, SEEK_SET))
        length = fread(names, 1, MIN(sizeof names, section.sh_size), file);
    (void)fclose(file);
    if (memmem(names, length, ".nv_fatbin", 10)) ask_for_flags("the CUDA runtime is linked into the program");
}

// With its template arguments, and without its return type or parameters.
static char* readable_name(Token mangled) {
    void* library = dlopen("libstdc++.so.6", RTLD_LAZY);
    char* (*demangle)(const char*, char*, size_t*, int*) = library ? dlsym(library, "__cxa_demangle") : NULL;
    char* plain = string_of(mangled);
    char* name = demangle && starts(plain, "_Z") ? demangle(plain, NULL, NULL, NULL) : NULL;
    if (!name) return plain;
    free(plain);
    size_t end = strlen(name), start = starts(name, "void ") ? 5 : 0;
    for (int depth = 0; end > start && (depth || name[end] != '(');) {
        end--;
        depth += (name[end] == ')') - (name[end] == '(');
    }
    name[end] = '\0';
    return memmove(name, name + start, end - start + 1);
}
