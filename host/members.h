// Fills the training clusters of a corpus with their members, by a cluster map.
//
// The map is read first, so that a wrong one fails early, and so that a member which nobody wants is never written.
#ifndef HOST_MEMBERS_H
#define HOST_MEMBERS_H

#include "cluster_map.h"
#include "corpus.h"

// The map's claim that a cluster has a member which it gave to another before.
typedef struct {
    uint32_t link, cluster;
} Claim;

// A member's number in `ids` is its link to its cluster.
typedef struct {
    Corpus* corpus;
    KeySet ids;            // of the map's members
    uint32_t* cluster_of;  // (ids.count)
    int64_t capacity;
    Claim* claims;
    int64_t num_claims, claims_capacity;
    uint8_t* found;   // a bit for each of `ids`: whether a record has this id
    FILE* names;      // those ids as text, in order: too many for memory, and wanted only as examples
    KeySet held_out;  // the sequences of validation and test
    int64_t given;    // how many of those are from the user's own sets, which come first
} Members;

// What becomes of the members under this representative. Its own length is no reason to drop them.
static inline Fate cluster_fate(const IndexEntry* representative) {
    if (representative->dropped == DROP_EXCLUDED) return DROP_EXCLUDED;
    return representative->split != SPLIT_TRAIN || representative->dropped == DROP_HELD_OUT ? DROP_HELD_OUT : KEPT;
}

// When two clusters claim one id or sequence: the one that keeps it out of training, and otherwise either, but the
// same whichever came first.
static inline bool cluster_wins(const Corpus* c, uint32_t cluster, uint32_t rival) {
    const IndexEntry *a = &c->writer.entries[cluster], *b = &c->writer.entries[rival];
    if (a->given != b->given) return a->given;
    return cluster_fate(a) != cluster_fate(b) ? cluster_fate(a) > cluster_fate(b) : a->hash < b->hash;
}

// Keeps a cluster out of all splits, because it overlaps a held-out one. The user's own sets stay whole.
static inline void cluster_withdraw(IndexEntry* representative) {
    if (!representative->given && representative->dropped != DROP_EXCLUDED) representative->dropped = DROP_HELD_OUT;
}

// ---------------------------------------------------------------------------------------------------------------------
// The map

// Finds representatives by id. `shared` gets the ids that several different ones have.
static inline Lookup members_index_clusters(Corpus* c, KeySet* shared) {
    IndexEntry* entries = c->writer.entries;
    Lookup by_id = lookup_create(c->representatives, c->ids, sizeof *c->ids);
    for (int64_t i = 0; i < c->representatives; i++) {
        lookup_look_ahead(&by_id, i, c->representatives);
        if (!c->ids[i]) continue;
        uint32_t* slot = lookup_slot(&by_id, c->ids[i]);
        if (*slot && entries[*slot - 1].cluster != entries[i].cluster) keys_add(shared, c->ids[i]);
        if (!*slot || cluster_wins(c, entries[i].cluster, entries[*slot - 1].cluster)) *slot = (uint32_t)i + 1;
    }
    for (int64_t i = 0; i < c->representatives && shared->count > 0; i++) {
        if (keys_find(shared, c->ids[i]) < 0) continue;
        IndexEntry* own = &entries[entries[i].cluster];
        const IndexEntry* winner = &entries[entries[lookup_find(&by_id, c->ids[i])].cluster];
        if (cluster_fate(winner) == DROP_HELD_OUT && own->split != winner->split) cluster_withdraw(own);
    }
    return by_id;
}

static inline void members_link(Members* m, const Lookup* by_id, uint32_t cluster, uint64_t id, const char* member) {
    Corpus* c = m->corpus;
    int64_t known = m->ids.count, link = keys_add(&m->ids, id);
    if (link < known && m->cluster_of[link] == cluster) return;
    if (link < known) {
        unmatched_add(&c->tally.unmatched[ODD_TWICE], member);
        Claim claim = {(uint32_t)link, cluster};
        RESERVE(Claim, m->claims, m->claims_capacity, m->num_claims + 1);
        m->claims[m->num_claims++] = claim;
    } else {
        RESERVE(uint32_t, m->cluster_of, m->capacity, link + 1);
        m->cluster_of[link] = cluster;
        (void)fwrite(member, 1, strlen(member) + 1, m->names);  // at worst an example is lost
    }
    int64_t twin = lookup_find(by_id, id);  // a representative with the member's id
    if (twin < 0 || c->writer.entries[twin].cluster == cluster) return;
    if (c->writer.entries[c->writer.entries[twin].cluster].given) {
        cluster_withdraw(&c->writer.entries[cluster]);
    } else {
        unmatched_add(&c->tally.unmatched[ODD_BOTH], member);
    }
}

// A group of the map's pairs, to be looked up together.
typedef struct {
    int count;
    uint64_t clusters[GROUP], members[GROUP];          // keys
    Phrase cluster_names[GROUP], member_names[GROUP];  // enough of each for an example
} Pairs;

static inline bool pairs_read(Pairs* p, ClusterMap* map, Error* error) {
    for (p->count = 0; p->count < GROUP && cluster_map_next(map, error); p->count++) {
        p->clusters[p->count] = key_of_id(map->cluster);
        p->members[p->count] = key_of_id(map->member);
        memcpy(p->cluster_names[p->count].s, map->cluster, sizeof(Phrase) - 1);
        memcpy(p->member_names[p->count].s, map->member, sizeof(Phrase) - 1);
    }
    return p->count > 0;
}

static inline void members_link_pairs(Members* m, const Lookup* by_id, const KeySet* shared, const Pairs* p) {
    Corpus* c = m->corpus;
    lookup_prepare(by_id, p->clusters, p->count);
    lookup_prepare(by_id, p->members, p->count);
    lookup_prepare(&m->ids.lookup, p->members, p->count);
    int64_t named[GROUP] = {0};  // the representatives' entries, or -1
    for (int i = 0; i < p->count; i++) {
        named[i] = lookup_find(by_id, p->clusters[i]);
        if (named[i] >= 0) ask_for(&c->writer.entries[named[i]].cluster);
    }
    for (int i = 0; i < p->count; i++) {
        const char* name = p->cluster_names[i].s;
        if (keys_find(shared, p->clusters[i]) >= 0) unmatched_add(&c->tally.unmatched[ODD_SHARED], name);
        if (named[i] < 0) {
            unmatched_add(&c->tally.unmatched[ODD_MAP_CLUSTER], name);
        } else {
            members_link(m, by_id, c->writer.entries[named[i]].cluster, p->members[i], p->member_names[i].s);
        }
    }
}

static inline void members_read_map(Members* m, ClusterMap* map, Meter* meter, Error* error) {
    Corpus* c = m->corpus;
    KeySet shared;
    Pairs pairs;
    memset(&shared, 0, sizeof shared), memset(&pairs, 0, sizeof pairs);
    Lookup by_id = members_index_clusters(c, &shared);
    while (pairs_read(&pairs, map, error)) {
        members_link_pairs(m, &by_id, &shared, &pairs);
        meter_update(meter, "pairs of the map", map->pairs, map->input->bytes_read);
    }
    // Only now: the map's last line may still have withdrawn a cluster, which then wins.
    for (int64_t i = 0; i < m->num_claims; i++) {
        uint32_t* holder = &m->cluster_of[m->claims[i].link];
        if (cluster_wins(c, m->claims[i].cluster, *holder)) *holder = m->claims[i].cluster;
    }
    if (m->ids.count == 0) {
        error_set(error,
                  "%s: none of its clusters, such as '%s', is a representative's id; put those first in each line",
                  map->input->name, c->tally.unmatched[ODD_MAP_CLUSTER].examples[0].s);
    }
    keys_free(&shared);
    free(by_id.slots), free(m->claims);
}

// After corpus_settle. End with members_close, whatever happens.
static inline void members_open(Members* m, Corpus* c, ClusterMap* map, Meter* meter, Error* error) {
    memset(m, 0, sizeof *m);
    m->corpus = c;
    if (error->set) return;
    Path names = path_in(c->writer.staging.s, "member-ids");
    m->names = fopen(names.s, "w+b");
    if (!m->names || unlink(names.s) != 0) write_failed(error, names.s);
    if (!error->set) members_read_map(m, map, meter, error);
    meter->finished += map->input->bytes_read;
    c->tally.incomplete_lines = map->incomplete;
    free(c->ids);
    c->ids = NULL;
    m->found = NEW(uint8_t, m->ids.count / 8 + 1);
    for (int64_t i = 0; i < c->representatives; i++) {
        const IndexEntry* e = &c->writer.entries[i];
        if (e->split != SPLIT_TRAIN && e->cluster == i) keys_add(&m->held_out, e->hash), m->given += e->given;
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The members

// `link` is its number among the map's members, or -1.
static inline void members_add(Members* m, const Protein* p, int64_t link) {
    Corpus* c = m->corpus;
    if (link >= 0) m->found[link / 8] |= (uint8_t)(1 << link % 8);
    if (link < 0) unmatched_add(&c->tally.unmatched[ODD_MEMBER], p->id);
    bool excluded = p->length > 0 && exclusions_match(&c->exclusions, p);
    Fate fate = link < 0 ? DROP_UNMATCHED : fate_by_length(&c->rules, p->length);
    if (fate != KEPT) {
        c->tally.fates[fate]++;
        return;
    }
    uint32_t cluster = m->cluster_of[link];
    int64_t held_out = keys_find(&m->held_out, p->key);
    if (held_out >= 0 && held_out < m->given) cluster_withdraw(&c->writer.entries[cluster]);
    fate = excluded ? DROP_EXCLUDED : held_out >= 0 ? DROP_HELD_OUT : cluster_fate(&c->writer.entries[cluster]);
    IndexEntry* e = corpus_enter(c, p, fate);
    if (e) e->cluster = cluster;
}

static inline void members_take(void* members, const Protein* proteins, int count) {
    Members* m = (Members*)members;
    uint64_t ids[GROUP] = {0};
    int64_t links[GROUP];
    for (int i = 0; i < count; i++) ids[i] = key_of_id(proteins[i].id);
    lookup_prepare(&m->ids.lookup, ids, count);
    for (int i = 0; i < count; i++) {
        links[i] = keys_find(&m->ids, ids[i]);
        if (links[i] >= 0) ask_for(&m->cluster_of[links[i]]), ask_for(&m->found[links[i] / 8]);
    }
    for (int i = 0; i < count; i++) {
        if (links[i] >= 0) ask_for(&m->corpus->writer.entries[m->cluster_of[links[i]]].cluster);
    }
    for (int i = 0; i < count; i++) members_add(m, &proteins[i], links[i]);
}

static inline bool members_found(const Members* m, int64_t link) { return m->found[link / 8] >> link % 8 & 1; }

// Counts the map's members that never came, and frees the map.
static inline void members_close(Members* m) {
    Unmatched* missing = &m->corpus->tally.unmatched[ODD_MAP_MEMBER];
    char* name = NULL;
    size_t room = 0;
    for (int64_t i = 0; i < m->ids.count; i++) missing->count += !members_found(m, i);
    bool readable = m->names && fseeko(m->names, 0, SEEK_SET) == 0;
    int64_t wanted = missing->count < EXAMPLES ? missing->count : (int64_t)EXAMPLES;
    for (int64_t i = 0; readable && i < m->ids.count && missing->shown < wanted; i++) {
        readable = getdelim(&name, &room, '\0', m->names) > 0;
        if (readable && !members_found(m, i)) unmatched_example(missing, name);
    }
    if (m->names) (void)fclose(m->names);
    keys_free(&m->ids), keys_free(&m->held_out);
    free(name), free(m->cluster_of), free(m->found);
}

// ---------------------------------------------------------------------------------------------------------------------
// The clusters

// A cluster may be withdrawn by its last member, after the others were let in. Only the user's own sets do that, and
// if there are any, the first entry is theirs.
static inline void members_follow_their_clusters(Corpus* c) {
    IndexEntry* entries = c->writer.entries;
    for (int64_t i = c->representatives; i < c->writer.num_entries && entries[0].given; i++) {
        if (!entries[i].dropped) entries[i].dropped = cluster_fate(&entries[entries[i].cluster]);
    }
}

// Leaves one of each sequence among the members, and none if one of them is kept out of training. That also holds
// against a representative, which could otherwise train in its members' place.
static inline void members_drop_duplicates(Corpus* c) {
    IndexEntry* entries = c->writer.entries;
    int64_t end = c->writer.num_entries;
    Lookup seen = corpus_lookup(c, end - c->representatives);
    for (int64_t i = c->representatives; i < end; i++) {
        lookup_look_ahead(&seen, i, end);
        uint32_t* slot = lookup_slot(&seen, entries[i].hash);
        if (!*slot || cluster_wins(c, entries[i].cluster, entries[*slot - 1].cluster)) *slot = (uint32_t)i + 1;
    }
    for (int64_t i = 0; i < end; i++) {
        lookup_look_ahead(&seen, i, end);
        IndexEntry* e = &entries[i];
        int64_t winner = e->dropped || e->split != SPLIT_TRAIN ? -1 : lookup_find(&seen, e->hash);
        if (winner < 0 || winner == i) continue;
        if (entries[winner].dropped) {
            e->dropped = entries[winner].dropped;
        } else if (i >= c->representatives) {
            e->dropped = DROP_DUPLICATE;
        }
    }
    free(seen.slots);
}

static inline uint64_t member_draw(const IndexEntry* e, const Rules* rules) {
    return random_bits(random_bits((uint64_t)rules->seed, 1), e->hash);
}

static inline int compare_draws(const void* left, const void* right) {
    uint64_t a = *(const uint64_t*)left, b = *(const uint64_t*)right;
    return (a > b) - (a < b);
}

// A cluster with too many members keeps those with the lowest draws: a uniform sample, whatever their order.
static inline void members_sample_down(Corpus* c, const uint32_t* sizes) {
    IndexEntry *first = c->writer.entries + c->representatives, *end = c->writer.entries + c->writer.num_entries;
    int64_t most = c->rules.max_members;
    uint32_t total = 0, *starts = NEW(uint32_t, c->representatives);  // of the large clusters' draws, filled backwards
    for (int64_t i = 0; i < c->representatives; i++) starts[i] = total += sizes[i] > most ? sizes[i] : 0;
    uint64_t* draws = NEW(uint64_t, total);
    for (const IndexEntry* e = first; e < end && total > 0; e++) {
        if (!e->dropped && sizes[e->cluster] > most) draws[--starts[e->cluster]] = member_draw(e, &c->rules);
    }
    for (int64_t i = 0; i < c->representatives; i++) {
        if (sizes[i] > most) qsort(draws + starts[i], sizes[i], sizeof *draws, compare_draws);
    }
    for (IndexEntry* e = first; e < end && total > 0; e++) {
        if (e->dropped || sizes[e->cluster] <= most) continue;
        if (member_draw(e, &c->rules) >= draws[starts[e->cluster] + most]) e->dropped = DROP_SURPLUS;
    }
    free(starts), free(draws);
}

// After members_close. Returns how many members there are to train on.
static inline int64_t members_settle(Corpus* c) {
    members_follow_their_clusters(c);
    corpus_exclude(c);
    members_drop_duplicates(c);
    IndexEntry* entries = c->writer.entries;
    uint32_t* sizes = NEW(uint32_t, c->representatives);
    int64_t members = 0;
    for (int64_t i = c->representatives; i < c->writer.num_entries; i++) {
        if (!entries[i].dropped) sizes[entries[i].cluster]++, members++;
    }
    members_sample_down(c, sizes);
    for (int64_t i = 0; i < c->representatives; i++) {
        if (entries[i].dropped || entries[i].split != SPLIT_TRAIN) continue;
        if (sizes[i] > 0) entries[i].dropped = DROP_REPLACED;
        c->tally.alone += sizes[i] == 0;
    }
    free(sizes);
    return members;
}

// After corpus_sweep. Puts each cluster's entries side by side, by a counting sort that needs no second array:
// `cluster` first becomes the entry's place, and then each swap puts one entry there.
static inline void members_gather(Corpus* c) {
    IndexEntry* entries = c->writer.entries;
    int64_t n = c->writer.num_entries;
    uint32_t* next = NEW(uint32_t, c->representatives + 1);
    for (int64_t i = 0; i < n; i++) {
        entries[i].starts_cluster = next[entries[i].cluster + 1]++ == 0;
        c->tally.clusters[entries[i].split] += entries[i].starts_cluster;
    }
    for (int64_t i = 0; i < c->representatives; i++) next[i + 1] += next[i];
    for (int64_t i = 0; i < n; i++) entries[i].cluster = next[entries[i].cluster]++;
    free(next);
    // Sweeps, and not one cycle after another: their swaps do not wait for each other's memory.
    for (int64_t first = 0; first < n;) {
        for (int64_t i = first; i < n; i++) {
            if (i + 16 < n) ask_for(&entries[entries[i + 16].cluster]);
            IndexEntry moving = entries[i];
            entries[i] = entries[moving.cluster];
            entries[moving.cluster] = moving;
        }
        while (first < n && entries[first].cluster == first) first++;
    }
}

#endif
