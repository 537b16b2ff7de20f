// The proteins that a model is asked about, one at a time and as tokens, from a file or from a split of shards.
#ifndef HOST_PROTEINS_H
#define HOST_PROTEINS_H

#include "../esm2.cuh"
#include "fasta.h"
#include "shards.h"

typedef struct {
    const char* id;
    int64_t number;  // how many came before it
    int64_t length;  // in residues; may be 0
    Token* tokens;   // (length + 2) with <cls> and <eos>
} Protein;

typedef struct {
    const char* path;    // of the file or the folder
    const char* column;  // of a table, that has the sequences; NULL for the usual names
    int split;           // or -1 for a file
    bool shuffled;       // the shards come in the order of an epoch with this seed
    uint64_t seed;
} Source;

typedef struct {
    int64_t proteins, residues, longest;
} Census;

typedef struct {
    Source source;
    Fasta file;
    Token token_of[26];
    bool is_base[26];
    Shards shards;
    Record record;
    char id[RECORD_MAX_ID + 1];

    Protein protein;  // the one that proteins_next delivered
    int64_t capacity;
    Census seen;
    int64_t bases;  // residues of a file whose letters are also those of DNA or RNA
} Proteins;

static inline bool source_open_file(Fasta* file, Source source, Error* error) {
    return fasta_start(file, input_open_text(source.path, "protein FASTA", error), source.column, error);
}

// End with proteins_close, whatever this returns.
static inline bool proteins_open(Proteins* p, Source source, Error* error) {
    memset(p, 0, sizeof *p);
    p->source = source;
    for (int i = 0; i < 26; i++) p->token_of[i] = esm2_token((char)('A' + i));
    for (const char* base = BASES; *base; base++) p->is_base[*base - 'A'] = true;
    if (source.split < 0) return source_open_file(&p->file, source, error);
    return shards_open(&p->shards, source.path, error) &&
           (p->shards.splits[source.split].records > 0 ||
            FAIL(error, "%s: the %s split is empty; choose another with --split", source.path,
                 split_name(source.split)));
}

static inline void proteins_close(Proteins* p) {
    if (p->source.split < 0) fasta_close(&p->file);
    shards_close(&p->shards);
    free(p->record.buffer);
    free(p->protein.tokens);
}

static inline void census_add(Census* c, int64_t length) {
    c->proteins++;
    c->residues += length;
    if (length > c->longest) c->longest = length;
}

// Returns the place for its residues.
static inline Token* proteins_begin(Proteins* p, const char* id, int64_t length) {
    Protein* protein = &p->protein;
    RESERVE(Token, protein->tokens, p->capacity, length + 2);
    protein->id = id, protein->number = p->seen.proteins, protein->length = length;
    protein->tokens[0] = TOKEN_CLS, protein->tokens[length + 1] = TOKEN_EOS;
    census_add(&p->seen, length);
    return protein->tokens + 1;
}

static inline bool proteins_next_of_file(Proteins* p, Error* error) {
    if (!fasta_next(&p->file, error)) return false;
    Token* residues = proteins_begin(p, p->file.id, p->file.length);
    for (int64_t i = 0; i < p->file.length; i++) {
        int letter = p->file.residues[i] - 'A';
        residues[i] = p->token_of[letter];
        p->bases += p->is_base[letter];
    }
    return true;
}

static inline bool proteins_next_of_shards(Proteins* p, Error* error) {
    int64_t i = p->seen.proteins, records = p->shards.splits[p->source.split].records;
    if (error->set || i == records) return false;
    if (p->source.shuffled) i = esm2_sample_cluster(p->source.seed, i, records);
    if (!shards_read(&p->record, &p->shards, p->source.split, i, VOCAB, error)) return false;
    (void)snprintf(p->id, sizeof p->id, "%.*s", (int)p->record.id_length, p->record.id);
    memcpy(proteins_begin(p, p->id, p->record.length), p->record.tokens, (size_t)p->record.length);
    return true;
}

// NULL at the end, or on an error. The next call writes over it.
static inline const Protein* proteins_next(Proteins* p, Error* error) {
    bool found = p->source.split < 0 ? proteins_next_of_file(p, error) : proteins_next_of_shards(p, error);
    return found ? &p->protein : NULL;
}

// What the reader changed, or doubts.
static inline void proteins_report(const Proteins* p) {
    FastaRepairs repairs = p->file.repairs;
    if (repairs.gaps) {
        note("alignment gaps ('-' and '.') removed: %s; positions count residues, not columns",
             with_commas(repairs.gaps).s);
    }
    if (repairs.unknown) note("'J' and inner '*' read as 'X': %s", with_commas(repairs.unknown).s);
    if (mostly_bases(p->bases, p->seen.residues)) warn_of_bases(&p->file, p->bases, p->seen.residues);
}

// Looks through proteins that have just been opened. That costs little beside the model, finds a bad last line before
// the hours are spent, and tells how many they will be. All zeros for a pipe.
static inline Census proteins_survey(const Proteins* opened, Error* error) {
    Census census = {0, 0, 0};
    if (error->set) return census;
    if (opened->source.split >= 0) {
        const Split* split = &opened->shards.splits[opened->source.split];
        for (int64_t r = 0; r < split->records; r++) census_add(&census, split->lengths[r]);
    } else if (can_read_twice(opened->source.path)) {
        Fasta file;
        source_open_file(&file, opened->source, error);
        while (fasta_next(&file, error)) census_add(&census, file.length);
        fasta_close(&file);
    }
    return census;
}

#endif
