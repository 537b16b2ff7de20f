// Finds sequences and ids again among hundreds of millions, by 64-bit keys that stand in for them.
#ifndef HOST_KEYS_H
#define HOST_KEYS_H

#include <sys/mman.h>

#include "../esm2.cuh"
#include "text.h"

// A key starts as the length, and takes in eight bytes a step. A sequence's key decides its split, so shards that are
// made again rely on this staying as it is.
static inline uint64_t key_step(uint64_t key, uint64_t word) { return random_bits(random_bits(key, 0), word); }

static inline uint64_t key_of(const char* text, size_t length) {
    uint64_t key = length;
    for (size_t first = 0; first < length; first += 8) {
        uint64_t word = 0;
        for (size_t i = 0; i < 8 && first + i < length; i++) word |= (uint64_t)(uint8_t)text[first + i] << 8 * i;
        key = key_step(key, word);
    }
    return key;
}

// MMseqs2's maps and hits have "P12345" for "sp|P12345|NAME", so the two count as one id. These are its rules: after
// a prefix and so many bars, the id goes up to the next bar. The key of no id is 0.
static inline uint64_t key_of_id(const char* id) {
    static const struct {
        const char* prefix;
        int bars;
    } rules[] = {{"sp|", 0},   {"tr|", 0},   {"gb|", 0}, {"ref|", 0}, {"pdb|", 0}, {"lcl|", 0}, {"cl|", 0},
                 {"pir||", 0}, {"prf||", 0}, {"uc", 0},  {"bbs|", 0}, {"gnl|", 1}, {"pat|", 1}, {"gi|", 2}};
    if (*id == 'c' && starts_with(id, "consensus_")) id += strlen("consensus_");
    for (size_t i = 0; *id >= 'a' && i < sizeof rules / sizeof *rules; i++) {
        if (*id != *rules[i].prefix || !starts_with(id, rules[i].prefix)) continue;
        const char* part = id + strlen(rules[i].prefix);
        for (int bar = 0; bar < rules[i].bars; bar++) part = strchr(part, '|') ? strchr(part, '|') + 1 : "";
        if (*part && *part != '|') return key_of(part, strcspn(part, "|"));
    }
    return key_of(id, strlen(id));
}

// ---------------------------------------------------------------------------------------------------------------------
// A hash table over items that lie in somebody else's array. It holds only their numbers, which is what keeps it small.

typedef struct {
    uint32_t* slots;  // an item's number + 1, or 0. The owner frees them.
    int64_t size, room;
    const char* keys;  // item i has its key at keys + i * stride
    size_t stride;
} Lookup;

// With room for this many items, at 6.2 bytes each.
static inline Lookup lookup_create(int64_t room, const uint64_t* first_key, size_t stride) {
    int64_t size = room * 31 / 20 + 1;
    Lookup table = {NEW(uint32_t, size), size, room, (const char*)first_key, stride};
#ifdef MADV_HUGEPAGE  // with small pages, finding the page takes as long as reading the slot
    enum { HUGE_PAGE = 1 << 21 };
    size_t skip = -(uintptr_t)table.slots % HUGE_PAGE, bytes = sizeof *table.slots * (size_t)size;
    if (bytes > skip + HUGE_PAGE) (void)madvise((char*)table.slots + skip, bytes - skip, MADV_HUGEPAGE);
#endif
    return table;
}

static inline uint64_t lookup_key(const Lookup* table, int64_t item) {
    return *(const uint64_t*)(table->keys + (size_t)item * table->stride);
}

// Where the search for a key starts: its place between 0 and 2^64, scaled to the table.
static inline uint32_t* lookup_home(const Lookup* table, uint64_t key) {
    return table->slots + (int64_t)((double)(int64_t)(key >> 24) * 0x1p-40 * (double)table->size);
}

// The slot of the item with this key, or else the free one where it belongs.
static inline uint32_t* lookup_slot(const Lookup* table, uint64_t key) {
    uint32_t* slot = lookup_home(table, key);
    while (*slot && lookup_key(table, *slot - 1) != key) {
        if (++slot == table->slots + table->size) slot = table->slots;
    }
    return slot;
}

// The item's number, or -1.
static inline int64_t lookup_find(const Lookup* table, uint64_t key) {
    return table->slots ? (int64_t)*lookup_slot(table, key) - 1 : -1;
}

// Starts to load it into the cache. Without the asm, gcc takes a function that only does this for one that does
// nothing.
static inline void ask_for(const void* memory) {
    __builtin_prefetch(memory);
    __asm__ volatile("");
}

// A large table's time is all waiting for memory, and many waits at once take no longer than one. So keys are
// looked up in groups, and this first asks for all of a group's slots, and then for the keys in them.
enum { GROUP = 32 };

static inline void lookup_prepare(const Lookup* table, const uint64_t* keys, int count) {
    if (!table->slots) return;
    for (int i = 0; i < count; i++) ask_for(lookup_home(table, keys[i]));
    for (int i = 0; i < count; i++) {
        for (const uint32_t* slot = lookup_home(table, keys[i]); slot < table->slots + table->size && *slot; slot++) {
            ask_for(table->keys + (*slot - 1) * table->stride);
        }
    }
}

// The same for a loop over the table's own items up to `end`, which calls this at each item i.
static inline void lookup_look_ahead(const Lookup* table, int64_t i, int64_t end) {
    if (i % GROUP != 0 || i + GROUP > end) return;
    uint64_t keys[GROUP];
    for (int j = 0; j < GROUP; j++) keys[j] = lookup_key(table, i + j);
    lookup_prepare(table, keys, GROUP);
}

// ---------------------------------------------------------------------------------------------------------------------
// A set that grows, and numbers its keys in the order they came. It starts as all zeros.

typedef struct {
    uint64_t* keys;
    int64_t count;
    Lookup lookup;
} KeySet;

static inline int64_t keys_find(const KeySet* set, uint64_t key) { return lookup_find(&set->lookup, key); }

// The old table goes before the new one comes, so that there is no peak in memory.
static inline void keys_grow(KeySet* set) {
    int64_t room = set->count + set->count / 2 + 16;
    if (set->count >= UINT32_MAX - 1) DIE("over 2^32 - 2 different ids; give fewer");
    if (room >= UINT32_MAX) room = UINT32_MAX - 1;
    free(set->lookup.slots);
    set->keys = (uint64_t*)checked(realloc(set->keys, sizeof *set->keys * (size_t)room));
    set->lookup = lookup_create(room, set->keys, sizeof *set->keys);
    for (int64_t i = 0; i < set->count; i++) {
        lookup_look_ahead(&set->lookup, i, set->count);
        *lookup_slot(&set->lookup, set->keys[i]) = (uint32_t)i + 1;
    }
}

// Returns the key's number, whether it is new or not.
static inline int64_t keys_add(KeySet* set, uint64_t key) {
    if (set->count == set->lookup.room) keys_grow(set);
    uint32_t* slot = lookup_slot(&set->lookup, key);
    if (!*slot) {
        set->keys[set->count++] = key;
        *slot = (uint32_t)set->count;
    }
    return (int64_t)*slot - 1;
}

static inline void keys_free(KeySet* set) {
    free(set->keys);
    free(set->lookup.slots);
    memset(set, 0, sizeof *set);
}

#endif
