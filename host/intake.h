// Streams files of proteins through two threads. One unpacks and parses a batch, while the other hands the batch before
// to the caller, in the files' order. So nothing depends on which thread is faster.
#ifndef HOST_INTAKE_H
#define HOST_INTAKE_H

#include <pthread.h>

#include "keys.h"
#include "meter.h"
#include "tally.h"

enum { INTAKE_BATCH_BYTES = 1 << 22 };

typedef struct {
    const Token* tokens;
    int64_t length;  // may be 0
    const char* id;
    uint64_t key;  // of the tokens
} Protein;

// Gets up to GROUP at a time.
typedef void TakeProteins(void* context, const Protein* proteins, int count);

typedef struct {
    Meter meter;
    const char* column;  // with the sequences, in tables; NULL for the usual names
    int64_t records;     // so far
    FastaRepairs repairs;
    Error* error;  // which `take` may set too
} Intake;

// Records, one after another: each has a BatchHeader, the residues, the id and a 0.
typedef struct {
    Text bytes;
    bool tokenized;
    int64_t residues, bases;  // of all that this batch has held
} ProteinBatch;

typedef struct {
    uint64_t key;
    uint32_t length, size;  // in residues, and of the whole record
} BatchHeader;

// False if the file has no more.
static inline bool batch_fill(ProteinBatch* b, Fasta* f, Error* error) {
    b->bytes.length = 0;
    b->tokenized = false;
    while (b->bytes.length < INTAKE_BATCH_BYTES) {
        if (!fasta_next(f, error)) return false;
        size_t id_size = strlen(f->id) + 1;
        BatchHeader header = {0, (uint32_t)f->length, (uint32_t)(sizeof header + (size_t)f->length + id_size)};
        text_append(&b->bytes, &header, sizeof header);
        text_append(&b->bytes, f->residues, header.length);
        text_append(&b->bytes, f->id, id_size);
    }
    return true;
}

// Turns up to eight letters into tokens where they lie, and returns those as one word. code_of has each letter's token,
// plus 256 if it also names a base.
static inline uint64_t tokenize_word(Token* letters, uint32_t count, const uint16_t* code_of, int* bases) {
    uint64_t word = 0;
    int sum = 0;  // eight tokens add up to less than 256
#pragma GCC unroll 8
    for (uint32_t i = 0; i < count; i++) {
        sum += code_of[letters[i]];
        word |= (uint64_t)(Token)code_of[letters[i]] << 8 * i;
    }
    memcpy(letters, &word, count);
    *bases += sum >> 8;
    return word;
}

// Also fills in the keys. Each step of a key waits for the one before, and the next letters are looked up in that time.
static inline void batch_tokenize(ProteinBatch* b) {
    uint16_t code_of[256] = {0};
    for (int c = 'A'; c <= 'Z'; c++) code_of[c] = (uint16_t)(esm2_token((char)c) + (strchr(BASES, c) ? 256 : 0));
    BatchHeader header;
    for (size_t at = 0; at < b->bytes.length; at += header.size) {
        memcpy(&header, b->bytes.data + at, sizeof header);
        Token* next = (Token*)b->bytes.data + at + sizeof header;
        uint64_t key = header.length;
        uint32_t left = header.length;
        int bases = 0;
        for (; left >= 8; left -= 8, next += 8) key = key_step(key, tokenize_word(next, 8, code_of, &bases));
        if (left > 0) key = key_step(key, tokenize_word(next, left, code_of, &bases));
        memcpy(b->bytes.data + at, &key, sizeof key);
        b->residues += header.length, b->bases += bases;
    }
    b->tokenized = true;
}

// A batch on its way to `take`.
typedef struct {
    ProteinBatch* batch;
    TakeProteins* take;
    void* context;
    pthread_t thread;
    bool running;
} Handover;

static inline void* handover_run(void* argument) {
    const Handover* h = (const Handover*)argument;
    if (!h->batch->tokenized) batch_tokenize(h->batch);
    const Text bytes = h->batch->bytes;
    BatchHeader header;
    Protein group[GROUP];
    int count = 0;
    for (size_t at = 0; at < bytes.length; at += header.size) {
        memcpy(&header, bytes.data + at, sizeof header);
        const char* tokens = bytes.data + at + sizeof header;
        Protein protein = {(const Token*)tokens, header.length, tokens + header.length, header.key};
        group[count++] = protein;
        if (count == GROUP || at + header.size == bytes.length) h->take(h->context, group, count), count = 0;
    }
    return NULL;
}

static inline void handover_wait(Handover* h) {
    if (h->running && pthread_join(h->thread, NULL) != 0) abort();
    h->running = false;
}

// A file's last batch has nothing to overlap with, so it needs no thread.
static inline void handover_start(Handover* h, ProteinBatch* batch, bool last) {
    h->batch = batch;
    h->running = !last && pthread_create(&h->thread, NULL, handover_run, h) == 0;
    if (!h->running) handover_run(h);
}

// Gives `take` all records of an open file, and closes it.
static inline void intake_records(Intake* in, Fasta* f, TakeProteins* take, void* context) {
    Handover h;
    memset(&h, 0, sizeof h);
    h.take = take, h.context = context;
    ProteinBatch batches[2] = {{{NULL, 0, 0}, false, 0, 0}, {{NULL, 0, 0}, false, 0, 0}};
    Error reading = NO_ERROR;  // in->error is the other thread's while that runs
    for (int turn = 0, more = !in->error->set; more; turn = !turn) {
        more = batch_fill(&batches[turn], f, &reading);
        if (!f->input->gzip) batch_tokenize(&batches[turn]);  // with gzip, this thread has enough to do
        handover_wait(&h);
        if (reading.set) error_set(in->error, "%s", reading.message);
        if (in->error->set) break;
        handover_start(&h, &batches[turn], !more);
        meter_update(&in->meter, "records", in->records + f->records, f->input->bytes_read);
    }
    int64_t residues = batches[0].residues + batches[1].residues, bases = batches[0].bases + batches[1].bases;
    if (!in->error->set && mostly_bases(bases, residues)) meter_clear(&in->meter), warn_of_bases(f, bases, residues);
    if (f->input) in->meter.finished += f->input->bytes_read;
    free(batches[0].bytes.data), free(batches[1].bytes.data);
    fasta_close(f);
}

// FASTA or a table as its content shows, unless `table` says which. End with fasta_close.
static inline void intake_open(Intake* in, Fasta* f, const char* path, bool table) {
    if (table) {
        fasta_open_table(f, path, in->column, in->error);
    } else {
        fasta_start(f, input_open_text(path, "protein FASTA", in->error), in->column, in->error);
    }
}

// Looks at the start of a file whose turn may be an hour away.
static inline void intake_preview(Intake* in, const char* path) {
    if (in->error->set || !can_read_twice(path)) return;
    Fasta f;
    intake_open(in, &f, path, false);
    fasta_close(&f);
}

// Gives `take` all records of a file that counts as input.
static inline void intake_file(Intake* in, const char* path, bool table, TakeProteins* take, void* context) {
    if (in->error->set) return;
    Fasta f;
    intake_open(in, &f, path, table);
    intake_records(in, &f, take, context);
    in->records += f.records;
    in->repairs.gaps += f.repairs.gaps;
    in->repairs.unknown += f.repairs.unknown;
}

#endif
