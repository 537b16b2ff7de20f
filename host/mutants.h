// Mutants as people name them: A5G is alanine 5 changed to glycine, and A1P:D2N has two such substitutions.
//
// Positions are often counted from a precursor, so the first residue of the sequence at hand may have any number.
// When the letters do not fit, the table itself shows which number that is.
#ifndef HOST_MUTANTS_H
#define HOST_MUTANTS_H

#include <ctype.h>
#include <strings.h>

#include "text.h"

typedef struct {
    int64_t position;  // as the table counts
    char from, to;     // upper-case letters
} Substitution;

// Starts as all zeros, serves for many, and its owner frees `changes`.
typedef struct {
    Substitution* changes;
    int64_t count, capacity;
} Mutant;

#define MUTANT_SEPARATORS ":;,+/ \t"

// Moves *text past it. J is ambiguous and has no token.
static inline bool substitution_parse(Substitution* s, const char** text) {
    const char* at = *text;
    if (!isalpha((uint8_t)*at)) return false;
    s->from = (char)(*at++ & ~0x20);
    size_t sign = *at == '-', digits = strspn(at + sign, "0123456789");
    if (digits < 1 || digits > 9) return false;
    s->position = strtoll(at, NULL, 10);
    at += sign + digits;
    s->to = (char)(*at & ~0x20);
    *text = at + 1;
    return isalpha((uint8_t)*at) && s->to != 'J' && (at[1] == '\0' || strchr(MUTANT_SEPARATORS, at[1]));
}

static inline int compare_positions(const void* left, const void* right) {
    int64_t a = ((const Substitution*)left)->position, b = ((const Substitution*)right)->position;
    return (a > b) - (a < b);
}

// What is wrong with the name, to follow it in a message, or NULL. "WT" has no substitution.
static inline const char* mutant_parse(Mutant* m, const char* text) {
    m->count = 0;
    if (strcasecmp(text, "WT") == 0) return NULL;
    while (*(text += strspn(text, MUTANT_SEPARATORS))) {
        RESERVE(Substitution, m->changes, m->capacity, m->count + 1);
        if (!substitution_parse(&m->changes[m->count++], &text)) {
            return "is not like A5G or A1P:D2N; use one-letter codes, and remove stops, insertions and deletions";
        }
    }
    if (m->count == 0) return "names no mutant; write WT for the wild type, or remove the row";
    qsort(m->changes, (size_t)m->count, sizeof(Substitution), compare_positions);
    for (int64_t i = 1; i < m->count; i++) {
        if (m->changes[i].position == m->changes[i - 1].position) return "changes a position twice; correct it";
    }
    return NULL;
}

// Whether it changes to a letter that is none of the 20. Each has a token, but a table may well mean a stop by X.
static inline bool mutant_is_unusual(const Mutant* m) {
    for (const Substitution* s = m->changes; s < m->changes + m->count; s++) {
        if (s->to != s->from && strchr("XBZUO", s->to)) return true;
    }
    return false;
}

// ---------------------------------------------------------------------------------------------------------------------
// Numbering

typedef struct {
    const char* letters;
    int64_t length;
    int64_t first_position;  // the number of letters[0]
} WildType;

// Or 0, outside the sequence.
static inline char letter_at(WildType w, int64_t position) {
    int64_t i = position - w.first_position;
    return (char)(i >= 0 && i < w.length ? w.letters[i] : 0);
}

enum { MAX_CLAIMS = 256 };

// What a table says of the wild type: that it has such a letter at such a position. Each is kept once.
typedef struct {
    Substitution list[MAX_CLAIMS];
    int count;
} Claims;

static inline void claims_add(Claims* claims, const Mutant* m) {
    for (const Substitution* s = m->changes; s < m->changes + m->count && claims->count < MAX_CLAIMS; s++) {
        const Substitution *same = claims->list, *end = claims->list + claims->count;
        while (same < end && (same->position != s->position || same->from != s->from)) same++;
        if (same == end) claims->list[claims->count++] = *s;
    }
}

static inline int claims_met(const Claims* claims, WildType w) {
    int met = 0;
    for (int i = 0; i < claims->count; i++) met += letter_at(w, claims->list[i].position) == claims->list[i].from;
    return met;
}

// Looks for the numbering that meets the most claims, and among equals, the one nearest to that in use. A few wrong
// rows must not hide it, so each of the first few claims may serve as the anchor.
static inline Path numbering_advice(const Claims* claims, WildType given) {
    int at_present = claims_met(claims, given), most = at_present;
    int64_t best = given.first_position;
    bool alone = true;
    for (const Substitution* anchor = claims->list; anchor < claims->list + claims->count; anchor++) {
        for (int64_t i = 0; i < given.length && anchor < claims->list + 8; i++) {
            WildType w = {given.letters, given.length, anchor->position - i};
            int met = given.letters[i] == anchor->from && w.first_position != best ? claims_met(claims, w) : -1;
            bool nearer = llabs(w.first_position - given.first_position) < llabs(best - given.first_position);
            if (met >= most) alone = met > most;
            if (met > most || (met == most && nearer)) most = met, best = w.first_position;
        }
    }
    if (most > at_present && 10 * most >= 9 * claims->count) {
        return path_printf("%s fit --first-position %" PRId64 "%s", most == claims->count ? "the mutants" : "most rows",
                           best, alone ? ", so give that" : ", among others; give the number of the first residue");
    }
    return path_printf("%s", 2 * at_present >= claims->count
                                 ? "other rows fit, so correct this one"
                                 : "no --first-position fits the table; check that --fasta is its wild type");
}

#endif
