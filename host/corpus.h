// Decides which proteins are kept, and in which split. Each record here represents a cluster; members.h fills them.
//
// The proteins go to disk as they come, and 24 bytes of each stay in memory. All choices are made from those, by the
// sequences' keys and never by their order.
#ifndef HOST_CORPUS_H
#define HOST_CORPUS_H

#include "exclusions.h"
#include "shard_writer.h"

typedef struct {
    double valid_fraction, test_fraction;
    int64_t seed, min_length, max_length, max_members;
} Rules;

typedef struct {
    Rules rules;
    ShardWriter writer;  // an entry's `dropped` is a Fate, and its `cluster` the number of its representative's entry
    Exclusions exclusions;
    Tally tally;
    int reading;  // SPLIT_VALID or SPLIT_TEST during the user's own files for those, which come first, the test's ahead
    int64_t representatives;
    uint64_t* ids;  // (representatives) their keys, if there will be a map
    int64_t ids_capacity;
} Corpus;

static inline Fate fate_by_length(const Rules* rules, int64_t length) {
    return length == 0                  ? DROP_EMPTY
           : length < rules->min_length ? DROP_SHORT
           : length > rules->max_length ? DROP_LONG
                                        : KEPT;
}

// A protein that is dropped may still decide about others, so it gets an entry, though no room on the disk.
static inline IndexEntry* corpus_enter(Corpus* c, const Protein* p, Fate fate) {
    IndexEntry* e = shard_writer_add(&c->writer, fate == KEPT ? p->tokens : NULL, p->length, p->id, p->key);
    if (e) e->dropped = fate;
    return e;
}

static inline void corpus_add(Corpus* c, const Protein* p) {
    if (p->length == 0) {
        c->tally.fates[DROP_EMPTY]++;
        return;
    }
    bool given = c->reading != SPLIT_TRAIN, excluded = exclusions_match(&c->exclusions, p) && !given;
    IndexEntry* e = corpus_enter(c, p, excluded ? DROP_EXCLUDED : fate_by_length(&c->rules, p->length));
    if (!e) return;
    e->split = (uint32_t)c->reading;
    e->given = given;
    if (c->tally.clustered) {
        RESERVE(uint64_t, c->ids, c->ids_capacity, c->representatives + 1);
        c->ids[c->representatives] = key_of_id(p->id);
    }
    c->representatives++;
}

static inline void corpus_take(void* corpus, const Protein* proteins, int count) {
    for (int i = 0; i < count; i++) corpus_add((Corpus*)corpus, &proteins[i]);
}

static inline Lookup corpus_lookup(const Corpus* c, int64_t room) {
    return lookup_create(room, c->writer.entries ? &c->writer.entries->hash : NULL, sizeof(IndexEntry));
}

// The user's own validation and test sets stay whole: a search against them finds them first of all.
static inline void corpus_exclude(Corpus* c) {
    for (int64_t i = 0; i < c->writer.num_entries && c->exclusions.count > 0; i++) {
        IndexEntry* e = &c->writer.entries[i];
        if (!e->given && exclusions_have(&c->exclusions, e->hash)) e->dropped = DROP_EXCLUDED;
    }
}

// Of equal sequences the first stays, which is a held-out one if there is any. The others' clusters join its own.
static inline void corpus_drop_duplicates(Corpus* c) {
    IndexEntry* entries = c->writer.entries;
    Lookup seen = corpus_lookup(c, c->representatives);
    for (int64_t i = 0; i < c->representatives; i++) {
        lookup_look_ahead(&seen, i, c->representatives);
        IndexEntry* e = &entries[i];
        uint32_t* slot = lookup_slot(&seen, e->hash);
        if (!*slot) *slot = (uint32_t)i + 1;
        e->cluster = *slot - 1;
        if (e->cluster == i || e->dropped) continue;
        e->dropped = entries[e->cluster].split == e->split ? DROP_DUPLICATE : DROP_HELD_OUT;
    }
    free(seen.slots);
}

// A sequence's own number in [0, 1) decides its split. Validation takes from the bottom and test from the top, so
// neither fraction moves the other's set.
static inline double split_draw(const IndexEntry* e, const Rules* rules) {
    return random_uniform(random_bits((uint64_t)rules->seed, 0), e->hash);
}

// Beyond their fractions, validation takes the draw `lowest` and test `highest`. Returns how many are left to train on.
static inline int64_t corpus_deal(Corpus* c, double lowest, double highest) {
    int64_t training = 0;
    const Rules* r = &c->rules;
    for (int64_t i = 0; i < c->representatives; i++) {
        IndexEntry* e = &c->writer.entries[i];
        if (e->given) continue;
        double u = split_draw(e, r);
        bool valid = u < r->valid_fraction || (r->valid_fraction > 0 && u == lowest);
        bool test = u >= 1 - r->test_fraction || (r->test_fraction > 0 && u == highest);
        e->split = valid ? SPLIT_VALID : test ? SPLIT_TEST : SPLIT_TRAIN;
        training += e->split == SPLIT_TRAIN && !e->dropped;
    }
    return training;
}

// A small input may leave a split empty by chance. It then gets the sequence that came closest, unless that is the
// last one left for training.
static inline void corpus_split(Corpus* c) {
    double lowest = 1, highest = 0;
    for (int64_t i = 0; i < c->representatives; i++) {
        const IndexEntry* e = &c->writer.entries[i];
        if (e->given || e->dropped) continue;
        double u = split_draw(e, &c->rules);
        lowest = u < lowest ? u : lowest, highest = u > highest ? u : highest;
    }
    if (corpus_deal(c, lowest, highest) == 0 && corpus_deal(c, lowest, -1) == 0) corpus_deal(c, -1, -1);
}

// Once all representatives have been read.
static inline void corpus_settle(Corpus* c) {
    corpus_exclude(c);
    corpus_drop_duplicates(c);
    corpus_split(c);
    int64_t drawn = 0, excluded = 0;
    for (int64_t i = 0; i < c->representatives && c->exclusions.count > 0; i++) {
        const IndexEntry* e = &c->writer.entries[i];
        if (e->split == SPLIT_VALID) drawn++, excluded += e->dropped == DROP_EXCLUDED;
    }
    if (excluded < 5 || 2 * excluded < drawn) return;
    note("warning: --exclude removes %s of the %s proteins drawn for validation; to keep them, give them as --valid",
         with_commas(excluded).s, with_commas(drawn).s);
}

// Counts every entry's fate, and takes the dropped ones out.
static inline void corpus_sweep(Corpus* c) {
    Tally* t = &c->tally;
    t->of_length = NEW(uint32_t, RECORD_MAX_TOKENS + 1);
    for (int64_t i = 0; i < c->writer.num_entries; i++) {
        const IndexEntry* e = &c->writer.entries[i];
        t->fates[e->dropped]++;
        if (e->dropped) continue;
        t->records[e->split]++;
        t->of_length[e->length]++;
        t->residues += e->length;
    }
    shard_writer_sweep(&c->writer);
}

#endif
