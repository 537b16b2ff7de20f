// What became of the input, for people and for the manifest. Each record counts once: read = kept + dropped.
#ifndef HOST_TALLY_H
#define HOST_TALLY_H

#include "fasta.h"
#include "shards.h"

typedef enum {
    KEPT,
    DROP_EMPTY,
    DROP_SHORT,
    DROP_LONG,
    DROP_EXCLUDED,
    DROP_DUPLICATE,
    DROP_HELD_OUT,
    DROP_UNMATCHED,
    DROP_SURPLUS,
    DROP_REPLACED,
    FATES
} Fate;

// Each table has the name in the manifest, and the words that follow the count in the summary.
static const char* const FATE_NAMES[FATES][2] = {
    {"kept", ""},
    {"empty", "with no sequence"},
    {"too_short", "below --min-length"},
    {"too_long", "above --max-length"},
    {"excluded", "by --exclude"},
    {"duplicate", "exact duplicates"},
    {"held_out", "whose sequence or cluster is held out"},
    {"unmatched", "members with no cluster"},
    {"over_max_members", "members beyond --max-members"},
    {"replaced_by_members", "representatives whose members train in their place"},
};

// Ids that one file has and another does not.
typedef enum { ODD_MEMBER, ODD_MAP_MEMBER, ODD_MAP_CLUSTER, ODD_TWICE, ODD_SHARED, ODD_BOTH, ODD_EXCLUSION, ODDS } Odd;

static const char* const ODD_NAMES[ODDS][2] = {
    {"members_without_cluster", "of --members have no cluster in the map"},
    {"map_members_not_found", "of the map's members are not in --members"},
    {"map_pairs_without_representative", "of the map's pairs have a cluster with no representative"},
    {"map_pairs_in_conflict", "of the map's pairs put a member in a second cluster"},
    {"map_pairs_with_shared_id", "of the map's pairs have a cluster id that several representatives share"},
    {"map_members_also_representatives", "of the map's members also represent another cluster"},
    {"exclusions_not_found", "of --exclude's entries match nothing"},
};

enum { EXAMPLES = 3 };

typedef struct {
    int64_t count;
    Phrase examples[EXAMPLES];  // different ones
    int shown;
} Unmatched;

typedef struct {
    int64_t read, fates[FATES];
    FastaRepairs repairs;
    Unmatched unmatched[ODDS];
    int64_t incomplete_lines;  // of the map
    int64_t alone;             // training clusters with no member
    bool clustered;

    // Of what was kept.
    int64_t records[SPLITS], clusters[SPLITS], residues;
    uint32_t* of_length;  // (RECORD_MAX_TOKENS + 1) the owner frees it
} Tally;

static inline void unmatched_example(Unmatched* u, const char* id) {
    if (u->shown == EXAMPLES) return;
    Phrase example = phrase("%s", id);
    for (char* c = example.s; *c; c++) {
        if (*c < ' ' || *c > '~') *c = '?';  // an id need not be UTF-8, and the manifest must be
    }
    for (int i = 0; i < u->shown; i++) {
        if (strcmp(u->examples[i].s, example.s) == 0) return;
    }
    u->examples[u->shown++] = example;
}

static inline void unmatched_add(Unmatched* u, const char* id) {
    u->count++;
    unmatched_example(u, id);
}

// The least length that this share of the kept proteins do not exceed.
static inline int64_t tally_length_at(const Tally* t, double share) {
    int64_t length = 0, seen = 0;
    double wanted = share * (double)t->fates[KEPT];
    while (length < RECORD_MAX_TOKENS && (seen == 0 || (double)seen < wanted)) seen += t->of_length[++length];
    return length;
}

static inline void unmatched_json(Text* text, const Tally* t) {
    int listed = 0;
    text_printf(text, ",\n    \"unmatched\": {");
    for (const Unmatched* u = t->unmatched; u < t->unmatched + ODDS; u++) {
        if (u->count == 0) continue;
        text_printf(text, "%s\n      \"%s\": {\"count\": %" PRId64 ", \"examples\": [", listed++ ? "," : "",
                    ODD_NAMES[u - t->unmatched][0], u->count);
        for (int i = 0; i < u->shown; i++) {
            if (i > 0) text_printf(text, ", ");
            json_quote(text, u->examples[i].s);
        }
        text_printf(text, "]}");
    }
    text_printf(text, "%s}", listed ? "\n    " : "");
}

// Appends to a JSON object that already has a key.
static inline void tally_json(Text* text, const Tally* t) {
    text_printf(text, ",\n    \"read\": %" PRId64 ", \"kept\": %" PRId64 ", \"dropped\": {\"empty\": %" PRId64, t->read,
                t->fates[KEPT], t->fates[DROP_EMPTY]);
    for (int fate = DROP_EMPTY + 1; fate < FATES; fate++) {
        if (t->fates[fate]) text_printf(text, ", \"%s\": %" PRId64, FATE_NAMES[fate][0], t->fates[fate]);
    }
    text_printf(text, "},\n    \"residues\": %" PRId64 ", \"shortest\": %" PRId64 ", \"longest\": %" PRId64,
                t->residues, tally_length_at(t, 0), tally_length_at(t, 1));
    text_printf(text,
                ",\n    \"mean_length\": %.1f, \"median_length\": %" PRId64 ", \"length_at_99_percent\": %" PRId64,
                (double)t->residues / (double)t->fates[KEPT], tally_length_at(t, 0.5), tally_length_at(t, 0.99));
    text_printf(text, ",\n    \"gaps_removed\": %" PRId64 ", \"read_as_x\": %" PRId64, t->repairs.gaps,
                t->repairs.unknown);
    if (t->clustered) {
        text_printf(text, ",\n    \"clusters_without_members\": %" PRId64 ", \"incomplete_map_lines\": %" PRId64,
                    t->alone, t->incomplete_lines);
    }
    unmatched_json(text, t);
}

static inline void tally_print(const Tally* t) {
    printf("read     %s records\n", with_commas(t->read).s);
    for (int fate = DROP_EMPTY; fate < FATES; fate++) {
        if (t->fates[fate]) printf("dropped  %s %s\n", with_commas(t->fates[fate]).s, FATE_NAMES[fate][1]);
    }
    printf("kept     %s proteins of %s to %s residues, %s in all\n", with_commas(t->fates[KEPT]).s,
           with_commas(tally_length_at(t, 0)).s, with_commas(tally_length_at(t, 1)).s, with_commas(t->residues).s);
    printf("lengths  mean %.1f, median %s, 99%% up to %s\n", (double)t->residues / (double)t->fates[KEPT],
           with_commas(tally_length_at(t, 0.5)).s, with_commas(tally_length_at(t, 0.99)).s);
    if (t->repairs.gaps) printf("removed  %s alignment gaps ('-' and '.')\n", with_commas(t->repairs.gaps).s);
    if (t->repairs.unknown) printf("changed  %s of 'J' and inner '*' to 'X'\n", with_commas(t->repairs.unknown).s);
    if (t->incomplete_lines) printf("skipped  %s map lines that lack an id\n", with_commas(t->incomplete_lines).s);
    for (const Unmatched* u = t->unmatched; u < t->unmatched + ODDS; u++) {
        if (u->count == 0) continue;
        printf("ids      %s %s", with_commas(u->count).s, ODD_NAMES[u - t->unmatched][1]);
        for (int i = 0; i < u->shown; i++) printf("%s'%s'", i ? ", " : ", such as ", u->examples[i].s);
        printf("\n");
    }
    printf("split    %s train, %s valid, %s test\n", with_commas(t->records[SPLIT_TRAIN]).s,
           with_commas(t->records[SPLIT_VALID]).s, with_commas(t->records[SPLIT_TEST]).s);
    if (!t->clustered) return;
    printf("clusters %s to train on, of which %s have no member and use their representative\n",
           with_commas(t->clusters[SPLIT_TRAIN]).s, with_commas(t->alone).s);
}

#endif
