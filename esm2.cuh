// esm2.cuh: how an ESM-2 protein language model is trained, in one header.
//
// ESM-2 (Lin et al., Science 2023) is a transformer that reads a protein with some residues hidden and learns to
// guess them. This file holds that algorithm and nothing else: it knows no files and no flags.
//
//     Model model;
//     if (!esm2_create(&model, esm2_config("8m"), esm2_plan(/*max_tokens=*/4096))) return 1;
//     esm2_init_weights(&model, seed);
//     for (int64_t step = 0; step < steps; step++) {
//         esm2_clear(&model);
//         ... fill a Batch with esm2_make_sample and esm2_batch_add ...
//         if (!esm2_forward(&model, &batch)) return 1;
//         esm2_backward(&model);  // repeat from the filling to accumulate over micro-batches
//         esm2_update(&model, esm2_summarize(&model), esm2_adamw(), esm2_learning_rate(schedule, step));
//     }
//
// dev/example.c is that program in full. The interface is the esm2_ functions and the structs that they take or return
// by value; such a struct only ever grows at its end, where zero means what it does today. Of a Model, a program may
// read config, plan, params.tensors, params.num_tensors, params.count and memory.size. All the rest may change.
//
// With nvcc the file stands alone: `nvcc -arch=sm_80 example.cu -lcublasLt` trains in bf16, and with -DESM2_FP32 in
// fp32. -DESM2_NCCL lets several GPUs train together. A C compiler takes the operations from cpu/ instead.
//
//    The model, in plain C             The operations, in CUDA
//    1. Numbers and randomness         12. The GPU as a device
//    2. Vocabulary and configuration   13. Tools for kernels
//    3. Samples: draw, crop, mask      14. Sums over tokens
//    4. The packed batch               15. Embeddings, gather, dropout
//    5. The learning rate              16. Rotary embeddings
//    6. Parameters                     17. LayerNorm
//    7. The list of operations         18. Linear layers and GELU
//    8. Activations and the model      19. Attention, plain
//    9. Forward and backward           20. Attention, fused
//   10. Who holds the weights          21. The loss
//   11. The update                     22. Weights and AdamW
//                                      23. Between GPUs
//
// For the idea alone, read 3, 4, 9 and 11, with cpu/plain.h beside them. The other sections of the left column lay out
// memory. docs/tutorial.md follows one protein through it all, with numbers.
//
// Shapes: T tokens in a batch, M of them targets; C the width, H heads of size h = C / H, F the feed-forward width,
// L layers. Matrices are row-major, an output comes first in every signature, and dx is the derivative of the loss
// with respect to x.
#ifndef ESM2_CUH
#define ESM2_CUH

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// ---------------------------------------------------------------------------------------------------------------------
// 1. Numbers and randomness

#ifdef ESM2_FP64
typedef double real;  // for checking gradients by finite differences
#else
typedef float real;  // parameters, their gradients and moments, logits and statistics
#endif

// Activations, their gradients, and the copy of the weights that they meet. bf16 is a float without its last 16 bits:
// the same range, half the bytes to move, and the number that tensor cores multiply fastest.
#if defined(__CUDACC__) && !defined(ESM2_FP32)
#define ESM2_BF16
#include <cuda_bf16.h>
typedef __nv_bfloat16 floatX;
#else
typedef real floatX;
#endif
#define BF16 (sizeof(floatX) < sizeof(float))

#ifdef __CUDACC__
#define ANYWHERE __host__ __device__
enum { ROW_MULTIPLE = 256 };  // a batch's rows are rounded up to this, so that matrix products come in few shapes
#else
#define ANYWHERE
enum { ROW_MULTIPLE = 1 };
#endif

#define ESM2_PI 3.14159265358979323846
#define LAYERNORM_EPS 1e-5

static inline int64_t round_up(int64_t n, int64_t multiple) { return (n + multiple - 1) / multiple * multiple; }

// There is no generator with a state. A random number is a hash of a key and a counter (SplitMix64), and can serve
// as the key of further numbers. So any sample or weight can be made on its own, in any order, on any thread, and
// a checkpoint has no generator to save.
ANYWHERE static inline uint64_t random_bits(uint64_t key, uint64_t counter) {
    uint64_t z = key + (counter + 1) * 0x9e3779b97f4a7c15ULL;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
}

// Each use of the seed has a stream of its own. Saved runs rely on these values: add new ones at the end.
typedef enum {
    STREAM_WEIGHTS,
    STREAM_ORDER,
    STREAM_MEMBER,
    STREAM_CROP,
    STREAM_MASK,
    STREAM_REPLACEMENT,
    STREAM_DROPOUT
} Stream;

static inline uint64_t random_key(uint64_t seed, Stream stream, int64_t index) {
    return random_bits(random_bits(seed, stream), (uint64_t)index);
}

// Uniform in [0, 1).
ANYWHERE static inline double random_uniform(uint64_t key, uint64_t counter) {
    return (double)(random_bits(key, counter) >> 11) / (double)(1ULL << 53);
}

// N(0, 1), by the Box-Muller transform.
ANYWHERE static inline double random_normal(uint64_t key, uint64_t counter) {
    double radius = sqrt(-2 * log(1 - random_uniform(key, 2 * counter)));
    return radius * cos(2 * ESM2_PI * random_uniform(key, 2 * counter + 1));
}

// Element i of a shuffle of 0 .. n-1, without storing the shuffle. A Feistel network is a one-to-one map on numbers
// of two halves, whatever its round function. Applying it until the result is below n keeps it one-to-one.
static inline int64_t random_permutation(uint64_t key, int64_t i, int64_t n) {
    int bits = 3;
    while ((1LL << (2 * bits)) < n) bits++;
    uint64_t low = (1ULL << bits) - 1, x = (uint64_t)i;
    do {
        for (uint64_t round = 0; round < 8; round++) {
            uint64_t left = x >> bits, right = x & low;
            x = (right << bits) | ((left ^ random_bits(key, right * 8 + round)) & low);
        }
    } while (x >= (uint64_t)n);
    return (int64_t)x;
}

// ---------------------------------------------------------------------------------------------------------------------
// 2. Vocabulary and configuration

typedef uint8_t Token;

enum {
    TOKEN_CLS = 0,  // starts a protein
    TOKEN_PAD = 1,  // no protein is padded; on a GPU it fills a batch up to whole rows
    TOKEN_EOS = 2,  // ends a protein
    TOKEN_UNK = 3,
    TOKEN_FIRST_AMINO_ACID = 4,  // the 20 standard ones, commonest first, then X, B, U, Z and O
    TOKEN_MASK = 32,
    AMINO_ACIDS = 20,
    VOCAB = 33,
    VOCAB_PADDED = 64,  // rows of the embedding in memory: matrix products like round sizes
    NO_TARGET = 255
};

static inline const char* esm2_token_name(int token) {
    static const char* const names[VOCAB] = {
        "<cls>", "<pad>", "<eos>", "<unk>", "L", "A", "G", "V", "S", "E", "R", "T", "I", "D", "P",        "K",     "Q",
        "N",     "F",     "Y",     "M",     "H", "W", "C", "X", "B", "U", "Z", "O", ".", "-", "<null_1>", "<mask>"};
    return names[token];
}

// The token of an upper-case letter.
static inline Token esm2_token(char letter) {
    for (int token = TOKEN_FIRST_AMINO_ACID; token < VOCAB; token++) {
        if (esm2_token_name(token)[0] == letter && esm2_token_name(token)[1] == '\0') return (Token)token;
    }
    return TOKEN_UNK;
}

typedef struct {
    int layers;      // L
    int width;       // C
    int heads;       // H
    int ffn;         // F
    int max_length;  // in tokens, <cls> and <eos> included

    // Where ESM-1nv, an older model, differs
    bool learned_positions;  // a table of positions is added to the embedding, and nothing is rotated
    bool no_token_dropout;   // <mask> is a token like any other: section 4
} Config;

static inline int esm2_head_size(Config c) { return c.width / (c.heads > 0 ? c.heads : 1); }

// The six published sizes, a toy, and BioNeMo's ESM-1nv. An unknown name gives all zeros.
static inline Config esm2_config(const char* name) {
    static const struct {
        const char* name;
        Config config;
    } sizes[] = {
        {"tiny", {2, 64, 4, 256, 256, false, false}},
        {"8m", {6, 320, 20, 1280, 1024, false, false}},
        {"35m", {12, 480, 20, 1920, 1024, false, false}},
        {"150m", {30, 640, 20, 2560, 1024, false, false}},
        {"650m", {33, 1280, 20, 5120, 1024, false, false}},
        {"3b", {36, 2560, 40, 10240, 1024, false, false}},
        {"15b", {48, 5120, 40, 20480, 1024, false, false}},
        {"esm1nv", {6, 768, 12, 3072, 512, true, true}},
        {NULL, {0, 0, 0, 0, 0, false, false}},
    };
    int i = 0;
    while (sizes[i].name && strcmp(sizes[i].name, name) != 0) i++;
    return sizes[i].config;
}

static inline const char* device_problem(Config c);  // what this build's device adds to the following

// Why a shape cannot work, or NULL if it can.
static inline const char* esm2_config_problem(Config c) {
    if (c.layers < 1 || c.width < 1 || c.heads < 1 || c.ffn < 1 || c.max_length < 1) return "a size is below 1";
    if (c.width % c.heads != 0) return "the width is not a multiple of the number of heads";
    if (esm2_head_size(c) % 2 != 0) return "the head size is odd, and rotary embeddings turn pairs of channels";
    return device_problem(c);
}

// ---------------------------------------------------------------------------------------------------------------------
// 3. Samples: draw, crop, mask
//
// A run is an endless list of samples, and sample number i is a pure function of (seed, i). The place in that list
// is therefore all that a checkpoint has to record about the data.

// Similar proteins are grouped in clusters, so that large families do not crowd out the rest. An epoch visits every
// cluster once, in an order of its own...
static inline int64_t esm2_sample_cluster(uint64_t seed, int64_t number, int64_t clusters) {
    return random_permutation(random_key(seed, STREAM_ORDER, number / clusters), number % clusters, clusters);
}

// ...and each visit draws one member.
static inline int64_t esm2_sample_member(uint64_t seed, int64_t number, int64_t members) {
    return (int64_t)(random_key(seed, STREAM_MEMBER, number) % (uint64_t)members);
}

typedef struct {
    int64_t number;  // its place in the run
    int length;      // in tokens
    Token* tokens;   // (length) what the model sees
    Token* targets;  // (length) what it should have guessed there, or NO_TARGET
} Sample;

static inline int esm2_sample_length(int64_t residues, int max_length) {
    return residues + 2 < max_length ? (int)residues + 2 : max_length;
}

// Makes sample `number` from a protein, in the caller's s->tokens and s->targets.
//
// <cls> and <eos> are added before the crop, so the model can tell a whole protein from a piece of one. Then 15% of
// the residues become targets. Of those, 80% are hidden behind <mask>. 10% turn into a random amino acid and 10%
// stay as they are, so that the model has to weigh every residue it sees, as it must when nothing is masked.
static inline void esm2_make_sample(Sample* s, const Token* residues, int64_t count, int max_length, uint64_t seed,
                                    int64_t number) {
    s->number = number;
    s->length = esm2_sample_length(count, max_length);
    int64_t start = (int64_t)(random_key(seed, STREAM_CROP, number) % (uint64_t)(count + 2 - s->length + 1));
    uint64_t mask_key = random_key(seed, STREAM_MASK, number);
    uint64_t replacement_key = random_key(seed, STREAM_REPLACEMENT, number);
    for (int i = 0; i < s->length; i++) {
        int64_t at = start + i;
        Token token = at == 0 ? (Token)TOKEN_CLS : at == count + 1 ? (Token)TOKEN_EOS : residues[at - 1];
        double u = token < TOKEN_FIRST_AMINO_ACID ? 1 : random_uniform(mask_key, (uint64_t)at);
        s->targets[i] = u < 0.15 ? token : (Token)NO_TARGET;
        if (u < 0.15 * 0.8) {
            token = TOKEN_MASK;
        } else if (u < 0.15 * 0.9) {
            token = (Token)(TOKEN_FIRST_AMINO_ACID + random_bits(replacement_key, (uint64_t)at) % AMINO_ACIDS);
        }
        s->tokens[i] = token;
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// 4. The packed batch
//
// Proteins average 320 tokens, so a batch padded to 1,024 would be 69% padding. Ours are laid end to end instead.
// Only attention looks from one token to another, and `offsets` tells it where to stop.

// Cuts buffers from one block of memory. Without a block it only measures, so one function can describe a layout,
// find its size and then hand out its pointers.
typedef struct {
    char* base;
    size_t size;
} Arena;

enum { ALIGNMENT = 256 };  // bytes

static inline void* arena_take(Arena* arena, size_t bytes) {
    void* start = arena->base ? arena->base + arena->size : NULL;
    arena->size += (size_t)round_up((int64_t)bytes, ALIGNMENT);
    return start;
}
#define TAKE(arena, type, rows, columns) ((type*)arena_take(arena, sizeof(type) * (size_t)(rows) * (size_t)(columns)))

// The rows that the operations work on. Those past the batch's own stay finite, and have no target and no gradient.
static inline int whole_rows(int rows) { return (int)round_up(rows, ROW_MULTIPLE); }

typedef struct {
    int proteins, T, M;
    int max_tokens;
    int* offsets;      // (proteins + 1) protein p is rows offsets[p] up to offsets[p + 1]
    int* tokens;       // (T)
    int* positions;    // (T) counted from 0 in each protein
    real* scales;      // (T) multiplies the token's embedding
    int* target_rows;  // (M) the rows that have a target, rising
    int* labels;       // (M) and their targets
    int64_t* samples;  // (T) the number of the token's sample
} Batch;

static inline void batch_lay_out(Batch* b, Arena* arena, int max_tokens) {
    b->proteins = b->T = b->M = 0;
    b->max_tokens = max_tokens;
    b->offsets = TAKE(arena, int, max_tokens + 1, 1);
    b->tokens = TAKE(arena, int, max_tokens, 1);
    b->positions = TAKE(arena, int, max_tokens, 1);
    b->scales = TAKE(arena, real, max_tokens, 1);
    b->target_rows = TAKE(arena, int, max_tokens, 1);
    b->labels = TAKE(arena, int, max_tokens, 1);
    b->samples = TAKE(arena, int64_t, max_tokens, 1);
}

// An empty batch in host memory. False if there is no memory for it.
static inline bool esm2_batch_create(Batch* b, int max_tokens) {
    Arena measured = {NULL, 0};
    batch_lay_out(b, &measured, max_tokens);
    Arena arena = {(char*)calloc(measured.size, 1), 0};
    batch_lay_out(b, &arena, max_tokens);
    return arena.base != NULL;
}

static inline void esm2_batch_free(Batch* b) { free(b->offsets); }

static inline void esm2_batch_clear(Batch* b) { b->proteins = b->T = b->M = 0; }

static inline void batch_copy(Batch* to, const Batch* from) {
    to->proteins = from->proteins, to->T = from->T, to->M = from->M;
    memcpy(to->offsets, from->offsets, sizeof(int) * ((size_t)from->proteins + 1));
    memcpy(to->tokens, from->tokens, sizeof(int) * (size_t)from->T);
    memcpy(to->positions, from->positions, sizeof(int) * (size_t)from->T);
    memcpy(to->scales, from->scales, sizeof(real) * (size_t)from->T);
    memcpy(to->target_rows, from->target_rows, sizeof(int) * (size_t)from->M);
    memcpy(to->labels, from->labels, sizeof(int) * (size_t)from->M);
    memcpy(to->samples, from->samples, sizeof(int64_t) * (size_t)from->T);
}

// Appends a sample. False, with the batch unchanged, if the sample is empty or does not fit.
//
// ESM-2 treats <mask> as dropout on whole tokens: its embedding is zero, and the protein's other tokens are scaled
// to make up for the loss. The scale is 1 at the usual 12% of masks, and so 0.88 for a protein with none.
static inline bool esm2_batch_add(Batch* b, const Sample* s) {
    if (s->length < 1 || s->length > b->max_tokens - b->T) return false;
    int visible = 0;
    for (int i = 0; i < s->length; i++) visible += s->tokens[i] != TOKEN_MASK;
    for (int i = 0; i < s->length; i++, b->T++) {
        b->tokens[b->T] = s->tokens[i];
        b->positions[b->T] = i;
        b->samples[b->T] = s->number;
        b->scales[b->T] = s->tokens[i] == TOKEN_MASK ? 0 : (real)((1 - 0.15 * 0.8) * s->length / visible);
        if (s->targets[i] == NO_TARGET) continue;
        b->target_rows[b->M] = b->T;
        b->labels[b->M++] = s->targets[i];
    }
    b->offsets[++b->proteins] = b->T;
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// 5. The learning rate

typedef enum { DECAY_COSINE, DECAY_LINEAR } Decay;

// A schedule has a length of its own, so a short run can be the true beginning of a long one.
typedef struct {
    Decay decay;
    double peak, floor;
    int64_t warmup, steps;
} Schedule;

// The rate of the next update, after `done` steps. It rises from zero while Adam's moments are still poor estimates.
// The cosine then reaches the floor at the schedule's end; the line aims at zero there and stops at the floor.
static inline double esm2_learning_rate(Schedule s, int64_t done) {
    if (done < s.warmup) return s.peak * (double)done / (double)s.warmup;
    if (done >= s.steps) return s.floor;
    double progress = (double)(done - s.warmup) / (double)(s.steps - s.warmup);
    if (s.decay == DECAY_LINEAR) return fmax(s.floor, s.peak * (1 - progress));
    return s.floor + (s.peak - s.floor) * (1 + cos(ESM2_PI * progress)) / 2;
}

// ---------------------------------------------------------------------------------------------------------------------
// 6. Parameters
//
// All parameters lie in one flat array, layer after layer. Their gradients and Adam's two moments are three more
// arrays of the same layout. One table describes that layout; initialisation, the optimizer and checkpoints walk it.
//
// The array falls into L + 2 buckets: the embedding, each block, and the head. Devices exchange a bucket at a time,
// and a bucket can be cut into equal shards, one for each of them.

typedef enum { PART_WEIGHTS, PART_GRADIENTS, PART_MOMENT1, PART_MOMENT2, PARTS } Part;

typedef struct {
    const char* name;   // of the layer that it belongs to: "qkv"
    const char* role;   // "weight" or "bias"
    int block;          // 0 .. L-1, or -1 outside the blocks
    int rows, columns;  // a vector has 0 columns; a linear layer's weight is (outputs, inputs)
    double mean, std;   // of its initial values
    bool decays;        // weight decay is for matrices only
    int64_t offset, count;
    const floatX* value;  // on the device
    real* grad;
} Tensor;

// A layer with a weight and a bias: a linear layer, or a LayerNorm with its gain.
typedef struct {
    const Tensor* weight;
    const Tensor* bias;
} Layer;

typedef struct {
    Layer ln1, qkv, proj;  // attention; qkv is the query, key and value layers stacked into one
    Layer ln2, up, down;   // feed-forward
} BlockParams;

typedef struct {
    Tensor* tensors;
    int num_tensors;
    int64_t count;  // parameters
    int64_t size;   // length of the flat array, with the zeros that align each tensor
    int buckets, shards;
    int64_t* bucket_starts;  // (buckets + 1)

    const Tensor* embedding;
    const Tensor* positions;  // NULL unless they are learned
    BlockParams* blocks;
    Layer final_ln, dense, head_ln, decoder;
} Params;

static inline const Tensor* add_tensor(Params* p, const char* name, const char* role, int block, int rows, int columns,
                                       double mean, double std) {
    int64_t row_size = columns ? columns : 1;
    Tensor t = {name, role, block, rows, columns, mean, std, columns > 0, p->size, rows * row_size, NULL, NULL};
    p->count += t.count;
    p->size += round_up(t.count, ALIGNMENT);
    p->tensors[p->num_tensors] = t;
    return &p->tensors[p->num_tensors++];
}

// The decoder reads VOCAB_PADDED rows of this, the last tensor added. Those past VOCAB are zero, and stay so.
static inline void pad_vocabulary(Params* p, const Tensor* t) {
    p->size = t->offset + round_up(t->count / VOCAB * VOCAB_PADDED, ALIGNMENT);
}

static inline void end_bucket(Params* p) {
    int64_t start = p->bucket_starts[p->buckets++];
    p->bucket_starts[p->buckets] = p->size = start + round_up(p->size - start, (int64_t)p->shards * ALIGNMENT);
}

static inline Layer add_linear(Params* p, const char* name, int block, int outputs, int inputs, double std) {
    Layer layer;
    layer.weight = add_tensor(p, name, "weight", block, outputs, inputs, 0, std);
    layer.bias = add_tensor(p, name, "bias", block, outputs, 0, 0, 0);
    return layer;
}

static inline Layer add_layernorm(Params* p, const char* name, int block, int width) {
    Layer layer;
    layer.weight = add_tensor(p, name, "weight", block, width, 0, 1, 0);
    layer.bias = add_tensor(p, name, "bias", block, width, 0, 0, 0);
    return layer;
}

// The table. The 2L layers that add to the residual stream start smaller, so that their sum does not grow with depth.
static inline bool params_describe(Params* p, Config c, int ranks, bool sharded) {
    memset(p, 0, sizeof *p);
    p->shards = sharded ? ranks : 1;
    p->bucket_starts = (int64_t*)calloc((size_t)c.layers + 3, sizeof(int64_t));
    p->tensors = (Tensor*)calloc(12 * (size_t)c.layers + 9, sizeof(Tensor));
    p->blocks = (BlockParams*)calloc((size_t)c.layers, sizeof(BlockParams));
    if (!p->bucket_starts || !p->tensors || !p->blocks) return false;

    int C = c.width, F = c.ffn;
    double std = 0.02, residual_std = std / sqrt(2.0 * c.layers);
    p->embedding = add_tensor(p, "embedding", "weight", -1, VOCAB, C, 0, std);
    pad_vocabulary(p, p->embedding);
    if (c.learned_positions) p->positions = add_tensor(p, "positions", "weight", -1, c.max_length, C, 0, std);
    end_bucket(p);
    for (int l = 0; l < c.layers; l++) {
        BlockParams* b = &p->blocks[l];
        b->ln1 = add_layernorm(p, "ln1", l, C);
        b->qkv = add_linear(p, "qkv", l, 3 * C, C, std);
        b->proj = add_linear(p, "proj", l, C, C, residual_std);
        b->ln2 = add_layernorm(p, "ln2", l, C);
        b->up = add_linear(p, "up", l, F, C, std);
        b->down = add_linear(p, "down", l, C, F, residual_std);
        end_bucket(p);
    }
    p->final_ln = add_layernorm(p, "final_ln", -1, C);
    p->dense = add_linear(p, "dense", -1, C, C, std);
    p->head_ln = add_layernorm(p, "head_ln", -1, C);
    p->decoder.weight = p->embedding;  // tied: one matrix turns tokens into vectors and vectors into logits
    p->decoder.bias = add_tensor(p, "decoder", "bias", -1, VOCAB, 0, 0, 0);
    pad_vocabulary(p, p->decoder.bias);
    p->size = round_up(p->size, (int64_t)ranks * ALIGNMENT);  // so that the whole array can be dealt out, too
    end_bucket(p);
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// 7. The list of operations
//
// Everything that a device has to provide. cpu/plain.h defines each one in a few textbook loops, with its derivative.
// A backward operation overwrites the gradient of its input and adds to the gradients of its parameters.

// The backward pass needs what the forward pass computed. There is one forward pass; these differ only in whether
// a layer has buffers of its own or writes over those of the layer before.
typedef enum {
    KEEP_ALL,     // fastest
    KEEP_INPUTS,  // only each block's input: the backward pass runs the block again, for a third more work
    KEEP_NOTHING  // forward only, with neither gradients nor moments
} Keep;

// Attention comes twice: a fast one, and one so short that it can be checked by eye. A GPU in fp32 has only the second.
typedef enum { ATTENTION_FUSED, ATTENTION_PLAIN } Attention;

// Devices that train one model together, each with a process of its own: a rank. All zeros means one, alone.
typedef struct {
    int rank, ranks;
    void* link;  // an ncclComm_t between GPUs, and a pointer to an MPI_Comm between CPUs
} Team;

// How to run a model. It decides memory and speed, and changes nothing else but rounding.
typedef struct {
    int max_tokens;  // in one batch
    Keep keep;
    Attention attention;
    Team team;
    bool sharded;       // each rank keeps only its shard of the fp32 weights and the moments: section 10
    bool rounded_only;  // with KEEP_NOTHING in bf16: a third of the memory, but esm2_read cannot give the weights back
} Plan;

// The fastest, for a device that is alone.
static inline Plan esm2_plan(int max_tokens) {
    Plan plan = {max_tokens, KEEP_ALL, ATTENTION_FUSED, {0, 0, NULL}, false, false};
    return plan;
}

// Dropout of the usual kind, which ESM-1nv has and ESM-2 does not: a share of the numbers become zero, and the others
// grow to make up for them. No mask is stored. The backward pass works it out again, and since it follows from the
// sample and not from the row, it does not matter how a step was cut into batches.
typedef struct {
    float rate;
    uint64_t key;
} Dropout;

// What channel c of row t is multiplied by. One random number serves four channels, with 16 bits for each.
ANYWHERE static inline float dropout_factor(Dropout r, const Batch* b, int64_t t, unsigned c) {
    uint64_t key = random_bits(random_bits(r.key, (uint64_t)b->samples[t]), (uint64_t)b->positions[t]);
    unsigned draw = (unsigned)(random_bits(key, c / 4) >> (c % 4 * 16)) % 65536;
    return (float)draw < r.rate * 65536 ? 0 : 1 / (1 - r.rate);
}

typedef struct Device Device;  // whatever the operations keep between calls

// What every operation may need to know besides its tensors.
typedef struct {
    Device* device;
    const Batch* batch;  // its arrays are on the device
    int T, C, H;         // T is the number of rows to work on: a multiple of ROW_MULTIPLE
    Dropout dropout;
} Pass;

typedef struct {
    real lr, beta1, beta2, eps, weight_decay;
    real grad_scale;                // turns the summed gradient into the clipped mean
    real correction1, correction2;  // 1 / (1 - beta^updates)
} AdamStep;

// The device, and its memory
static inline size_t device_scratch_bytes(Config c, Plan plan);
static inline Device* device_open(Config c, Plan plan, char* scratch);
static inline void device_close(Device* device);
static inline const char* device_name(Device* device);
static inline void* device_alloc(size_t bytes);  // aligned; NULL if there is not enough
static inline void device_free(void* memory);
static inline void device_wait(Device* device);  // until all operations so far are done
static inline void device_zero(void* memory, size_t bytes, Device* device);
static inline void copy_to_device(void* to, const void* from, size_t bytes, Device* device);
static inline void copy_to_host(void* to, const void* from, size_t bytes, Device* device);
static inline void read_activations(real* to, const floatX* from, int64_t n, Device* device);
static inline void batch_upload(Batch* to, const Batch* from, Device* device);  // `to` points into the device's copy

// The layers. Without `scales`, every token's is 1.
static inline void embedding_forward(floatX* x, const Tensor* embedding, const real* scales, Pass d);
static inline void embedding_backward(const floatX* dx, const Tensor* embedding, const real* scales, Pass d);
static inline void positions_forward(floatX* x, const Tensor* table, Pass d);  // in place
static inline void positions_backward(const floatX* dx, const Tensor* table, Pass d);
// `stats` is each row's mean and 1 / standard deviation. `residual`, unless NULL, is added to the output.
static inline void layernorm_forward(floatX* y, real* stats, const floatX* x, Layer p, Pass d);
static inline void layernorm_backward(floatX* dx, const floatX* dy, const floatX* x, const real* stats, Layer p,
                                      const floatX* residual, Pass d);
static inline void linear_forward(floatX* y, const floatX* x, Layer p, const floatX* residual, Pass d);
static inline void linear_backward(floatX* dx, const floatX* dy, const floatX* x, Layer p, Pass d);
// y = gelu(z), where z = linear(x). The backward operation turns dy into dz on its way.
static inline void linear_gelu_forward(floatX* y, floatX* z, const floatX* x, Layer p, Pass d);
static inline void linear_gelu_backward(floatX* dx, floatX* dy, const floatX* z, const floatX* x, Layer p, Pass d);
static inline void dropout(floatX* y, const floatX* x, const floatX* residual, Dropout r, Pass d);  // its own backward
static inline void rotary_forward(floatX* qkv, const real* rotations, Pass d);                      // in place
static inline void rotary_backward(floatX* dqkv, const real* rotations, Pass d);
static inline void attention_forward(floatX* y, real* logsumexp, const floatX* qkv, Pass d);
static inline void attention_backward(floatX* dqkv, const floatX* dy, const floatX* y, const real* logsumexp,
                                      const floatX* qkv, Pass d);
static inline void gather_forward(floatX* picked, const floatX* x, Pass d);  // the M target rows out of T
static inline void gather_backward(floatX* dx, const floatX* dpicked, Pass d);
static inline void decoder_forward(real* logits, const floatX* x, Layer p, Pass d);  // linear, VOCAB_PADDED wide
static inline void decoder_backward(floatX* dx, const floatX* dlogits, const floatX* x, Layer p, Pass d);
static inline void loss_forward(double* sum, const real* logits, Pass d);  // adds to *sum
static inline void loss_backward(floatX* dlogits, const real* logits, Pass d);

// Between ranks, which all have to call these in the same order. reduce_start sums x over the ranks, and may go on
// beside later operations until reduce_finish. Of the n numbers, only those of the caller's shard are then defined.
static inline void reduce_start(real* x, int64_t n, int shards, Device* device);
static inline void reduce_finish(Device* device);
static inline void gather_shards(floatX* x, int64_t n, Device* device);  // each rank's shard goes to all the others
static inline void sum_over_ranks(double* total, const double* own, int n, Device* device);

// The weights. fill_normal gives numbers first .. first + n - 1 of the key's endless list.
static inline void fill_normal(real* x, int64_t first, int64_t n, double mean, double std, uint64_t key,
                               Device* device);
static inline void sum_of_squares(double* sum, const real* x, int64_t n, Device* device);
static inline void round_weights(floatX* values, const real* w, int64_t n, Device* device);
static inline void adamw_step(floatX* values, real* w, real* m, real* v, const real* g, int64_t n, AdamStep s,
                              Device* device);

// ---------------------------------------------------------------------------------------------------------------------
// 8. Activations and the model

typedef struct {
    floatX* x;        // (T, C) the residual stream entering the block
    floatX* ln1;      // (T, C)
    real* ln1_stats;  // (T, 2)
    floatX* qkv;      // (T, 3, H, h) queries, keys and values
    floatX* heads;    // (T, H, h)
    real* logsumexp;  // (H, T) the log of each softmax's denominator
    floatX* mid;      // (T, C) the residual stream after attention
    floatX* ln2;      // (T, C)
    real* ln2_stats;  // (T, 2)
    floatX* up;       // (T, F)
    floatX* gelu;     // (T, F)
    floatX* out;      // (T, C) the next block's x
} BlockActs;

typedef struct {
    BlockActs* blocks;
    floatX* hidden;      // (T, C) after the final LayerNorm: what people call the protein's embeddings
    real* hidden_stats;  // (T, 2)
    floatX* picked;      // (M, C)
    floatX* dense;       // (M, C)
    floatX* gelu;        // (M, C)
    floatX* head_ln;     // (M, C)
    real* head_stats;    // (M, 2)
    real* logits;        // (M, VOCAB_PADDED)
} Acts;

// An activation's gradient is dead as soon as the operation before it has used it, so four buffers serve them all.
typedef struct {
    floatX* stream;  // (T, C) of the residual stream
    floatX* narrow;  // (T, C)
    floatX* wide;    // (T, 3C) or (T, F)
    floatX* logits;  // (M, VOCAB_PADDED)
} ActGrads;

enum { SUM_LOSS, SUM_TARGETS, SUM_SQUARES };  // the last is of the gradient, and there is one for each bucket

typedef struct {
    Config config;
    Plan plan;
    Params params;
    float* frequencies;  // (h / 2) of the rotary embedding, on the host
    int64_t targets;     // seen here since esm2_clear
    int unreduced;       // the buckets below this one still hold the gradient of this rank alone
    double* totals;      // `sums` over all ranks, on the host, as of esm2_summarize
    int64_t updates;     // applied so far
    Dropout dropout;

    Device* device;
    Arena memory;        // one block on the device, which holds all of the following
    real* parts[PARTS];  // (params.size) of gradients, and this rank's shards of the others
    floatX* values;      // (params.size) the weights as the operations read them
    real* rotations;     // (max_length, 2, h / 2) cosines and sines; NULL with learned positions
    double* sums;        // (2, num_sums) this rank's, then all ranks'
    Acts acts;
    ActGrads grads;
    char* scratch;          // the operations' own
    Batch batch;            // the device's copy of the last one given to esm2_forward
    const floatX* encoded;  // (T, C) the activation at which that pass stopped
} Model;

static inline int num_sums(const Model* m) { return SUM_SQUARES + m->params.buckets; }

// `a` carries over from layer to layer, so a buffer that is not taken anew is shared with the layer before.
static inline void acts_lay_out(Acts* acts, Arena* arena, Config c, Plan plan) {
    int T = whole_rows(plan.max_tokens), C = c.width;
    BlockActs a;
    memset(&a, 0, sizeof a);
    a.out = TAKE(arena, floatX, T, C);
    for (int l = 0; l < c.layers; l++) {
        a.x = a.out;
        if (plan.keep != KEEP_NOTHING) a.out = TAKE(arena, floatX, T, C);
        if (plan.keep == KEEP_ALL || l == 0) {
            a.ln1 = TAKE(arena, floatX, T, C);
            a.ln1_stats = TAKE(arena, real, T, 2);
            a.qkv = TAKE(arena, floatX, T, 3 * C);
            a.heads = TAKE(arena, floatX, T, C);
            a.logsumexp = TAKE(arena, real, c.heads, T);
            a.mid = TAKE(arena, floatX, T, C);
            a.ln2 = TAKE(arena, floatX, T, C);
            a.ln2_stats = TAKE(arena, real, T, 2);
            a.up = TAKE(arena, floatX, T, c.ffn);
            a.gelu = TAKE(arena, floatX, T, c.ffn);
        }
        acts->blocks[l] = a;
    }
    acts->hidden = TAKE(arena, floatX, T, C);
    acts->hidden_stats = TAKE(arena, real, T, 2);
    acts->picked = TAKE(arena, floatX, T, C);  // room for M = T: every token may be a target
    acts->dense = TAKE(arena, floatX, T, C);
    acts->gelu = TAKE(arena, floatX, T, C);
    acts->head_ln = TAKE(arena, floatX, T, C);
    acts->head_stats = TAKE(arena, real, T, 2);
    acts->logits = TAKE(arena, real, T, VOCAB_PADDED);
}

// With plan.rounded_only, fp32 weights only pass through on their way to being rounded, a bucket at a time.
static inline int64_t numbers_held(const Model* m, int part) {
    const Params* p = &m->params;
    if (part == PART_GRADIENTS) return p->size;
    int64_t largest = 0;
    for (const int64_t* start = p->bucket_starts; start < p->bucket_starts + p->buckets; start++) {
        if (start[1] - start[0] > largest) largest = start[1] - start[0];
    }
    return (m->plan.rounded_only ? largest : p->size) / p->shards;
}

static inline void model_lay_out(Model* m) {
    Arena* arena = &m->memory;
    Config c = m->config;
    int T = whole_rows(m->plan.max_tokens);
    bool training = m->plan.keep != KEEP_NOTHING;
    arena->size = 0;
    for (int part = 0; part < (training ? (int)PARTS : 1); part++) {
        m->parts[part] = TAKE(arena, real, numbers_held(m, part), 1);
    }
    // An update is often too small to move a bf16 number. So it goes to the fp32 weights, and they are rounded anew.
    bool apart = BF16 || m->params.shards > 1;
    m->values = apart ? TAKE(arena, floatX, m->params.size, 1) : (floatX*)m->parts[PART_WEIGHTS];
    if (!c.learned_positions) m->rotations = TAKE(arena, real, c.max_length, esm2_head_size(c));
    m->sums = TAKE(arena, double, 2, num_sums(m));
    acts_lay_out(&m->acts, arena, c, m->plan);
    m->scratch = TAKE(arena, char, device_scratch_bytes(c, m->plan), 1);
    if (!training) return;
    m->grads.stream = TAKE(arena, floatX, T, c.width);
    m->grads.narrow = TAKE(arena, floatX, T, c.width);
    m->grads.wide = TAKE(arena, floatX, T, c.ffn > 3 * c.width ? c.ffn : 3 * c.width);
    m->grads.logits = TAKE(arena, floatX, T, VOCAB_PADDED);
}

// Rotary embeddings tell attention where a token is. Channel pair i of a query or key is turned by the angle
// position * frequencies[i], so that their dot product depends only on the distance between the two tokens.
static inline void esm2_frequencies(float* frequencies, int h, double base) {
    for (int i = 0; i < h / 2; i++) frequencies[i] = 1 / (float)pow(base, (float)(2 * i) / (float)h);
}

// Published checkpoints hold frequencies rounded to fp16, and were trained with those. A thousand tokens in, that
// rounding is a tenth of a radian: so the frequencies are data, and the angle is their product in fp32, as it was then.
static inline void esm2_set_frequencies(Model* m, const float* frequencies) {
    int pairs = esm2_head_size(m->config) / 2;
    memmove(m->frequencies, frequencies, sizeof(float) * (size_t)pairs);
    if (!m->rotations) return;
    size_t bytes = sizeof(real) * (size_t)m->config.max_length * 2 * (size_t)pairs;
    real* table = (real*)malloc(bytes);
    if (!table) abort();
    for (int64_t position = 0; position < m->config.max_length; position++) {
        for (int i = 0; i < pairs; i++) {
            double angle = (float)position * m->frequencies[i];
            table[(2 * position) * pairs + i] = (real)cos(angle);
            table[(2 * position + 1) * pairs + i] = (real)sin(angle);
        }
    }
    copy_to_device(m->rotations, table, bytes, m->device);
    free(table);
}

static inline void esm2_free(Model* m) {
    if (m->device) device_close(m->device);
    if (m->memory.base) device_free(m->memory.base);
    free(m->params.tensors);
    free(m->params.blocks);
    free(m->params.bucket_starts);
    free(m->totals);
    free(m->acts.blocks);
    free(m->frequencies);
    memset(m, 0, sizeof *m);
}

// Describes a model without touching the device: params.count and memory.size then tell what it would take.
// False if the shape cannot work. Either way, end with esm2_free.
static inline bool esm2_describe(Model* m, Config config, Plan plan) {
    memset(m, 0, sizeof *m);
    m->config = config;
    if (plan.team.ranks < 1) plan.team.ranks = 1;
    if (!BF16 || plan.keep != KEEP_NOTHING) plan.rounded_only = false;
    m->plan = plan;
    if (esm2_config_problem(config) || plan.max_tokens < 1) return false;
    if (!params_describe(&m->params, config, plan.team.ranks, plan.sharded)) return false;
    m->unreduced = m->params.buckets;
    m->totals = (double*)calloc((size_t)num_sums(m), sizeof(double));
    m->acts.blocks = (BlockActs*)calloc((size_t)config.layers, sizeof(BlockActs));
    m->frequencies = (float*)calloc((size_t)(esm2_head_size(config) / 2), sizeof(float));
    if (!m->totals || !m->acts.blocks || !m->frequencies) return false;
    model_lay_out(m);
    return true;
}

// A model whose weights, gradients and moments are all zero. False if the shape cannot work, or if the device is
// missing or short of memory.
static inline bool esm2_create(Model* m, Config config, Plan plan) {
    if (esm2_describe(m, config, plan)) m->memory.base = (char*)device_alloc(m->memory.size);
    if (m->memory.base) {
        model_lay_out(m);
        m->device = device_open(config, m->plan, m->scratch);
    }
    if (!m->memory.base || !m->device) {
        esm2_free(m);
        return false;
    }
    char* activations = (char*)m->acts.blocks[0].x;  // they come last, and are always written before they are read
    device_zero(m->memory.base, (size_t)(activations - m->memory.base), m->device);
    for (Tensor* t = m->params.tensors; t < m->params.tensors + m->params.num_tensors; t++) {
        t->value = m->values + t->offset;
        if (m->parts[PART_GRADIENTS]) t->grad = m->parts[PART_GRADIENTS] + t->offset;
    }
    esm2_frequencies(m->frequencies, esm2_head_size(config), 10000);
    esm2_set_frequencies(m, m->frequencies);
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// 9. Forward and backward
//
// Each backward function is its forward function read from the bottom up.

// Holds for the passes that follow. A model starts with a rate of 0, which is also the one for validation.
static inline void esm2_set_dropout(Model* m, double rate, uint64_t seed) {
    m->dropout.rate = (float)rate;
    m->dropout.key = random_key(seed, STREAM_DROPOUT, 0);
}

// A block has two branches, each with a mask of its own.
typedef enum { BRANCH_ATTENTION, BRANCH_FEED_FORWARD } Branch;

static inline Dropout dropout_of(Branch branch, Layer p, Dropout r) {
    r.key = random_bits(r.key, 2 * (uint64_t)p.weight->block + branch);
    return r;
}

// Where a branch rejoins the residual stream: y = residual + dropout(linear(x)).
static inline void join_forward(floatX* y, const floatX* x, Layer p, const floatX* residual, Branch branch, Pass d) {
    linear_forward(y, x, p, d.dropout.rate > 0 ? NULL : residual, d);
    if (d.dropout.rate > 0) dropout(y, y, residual, dropout_of(branch, p, d.dropout), d);
}

// dy is still needed by the stream, so what dropout leaves of it goes to `spare`.
static inline void join_backward(floatX* dx, floatX* spare, const floatX* dy, const floatX* x, Layer p, Branch branch,
                                 Pass d) {
    if (d.dropout.rate > 0) dropout(spare, dy, NULL, dropout_of(branch, p, d.dropout), d);
    linear_backward(dx, d.dropout.rate > 0 ? spare : dy, x, p, d);
}

// One transformer block. Attention moves information between the tokens of a protein, and the feed-forward layers
// work on each token alone. Both read a normalised copy of the residual stream and add their result to it.
static inline void block_forward(const BlockActs* a, const BlockParams* p, const real* rotations, Pass d) {
    layernorm_forward(a->ln1, a->ln1_stats, a->x, p->ln1, d);
    linear_forward(a->qkv, a->ln1, p->qkv, NULL, d);
    if (rotations) rotary_forward(a->qkv, rotations, d);
    attention_forward(a->heads, a->logsumexp, a->qkv, d);
    join_forward(a->mid, a->heads, p->proj, /*residual=*/a->x, BRANCH_ATTENTION, d);

    layernorm_forward(a->ln2, a->ln2_stats, a->mid, p->ln2, d);
    linear_gelu_forward(a->gelu, a->up, a->ln2, p->up, d);
    join_forward(a->out, a->gelu, p->down, /*residual=*/a->mid, BRANCH_FEED_FORWARD, d);
}

// Turns g->stream from the gradient of a->out into that of a->x. An addition hands its gradient to both of its
// inputs, so the stream's gradient passes straight through, and each branch adds to it where the branch began.
static inline void block_backward(const ActGrads* g, const BlockActs* a, const BlockParams* p, const real* rotations,
                                  Pass d) {
    join_backward(g->wide, /*spare=*/g->narrow, g->stream, a->gelu, p->down, BRANCH_FEED_FORWARD, d);
    linear_gelu_backward(g->narrow, g->wide, a->up, a->ln2, p->up, d);
    layernorm_backward(g->stream, g->narrow, a->mid, a->ln2_stats, p->ln2, /*residual=*/g->stream, d);

    join_backward(g->narrow, /*spare=*/g->wide, g->stream, a->heads, p->proj, BRANCH_ATTENTION, d);
    attention_backward(g->wide, g->narrow, a->heads, a->logsumexp, a->qkv, d);
    if (rotations) rotary_backward(g->wide, rotations, d);
    linear_backward(g->narrow, g->wide, a->ln1, p->qkv, d);
    layernorm_backward(g->stream, g->narrow, a->x, a->ln1_stats, p->ln1, /*residual=*/g->stream, d);
}

// The language-model head. The loss looks only at targets, so the head runs only on their rows: here d.T is M.
static inline void head_forward(double* loss, const Acts* a, const Params* p, Pass d) {
    linear_gelu_forward(a->gelu, a->dense, a->picked, p->dense, d);
    layernorm_forward(a->head_ln, a->head_stats, a->gelu, p->head_ln, d);
    decoder_forward(a->logits, a->head_ln, p->decoder, d);
    loss_forward(loss, a->logits, d);
}

// Leaves the gradient of a->picked in g->wide.
static inline void head_backward(const ActGrads* g, const Acts* a, const Params* p, Pass d) {
    loss_backward(g->logits, a->logits, d);
    decoder_backward(g->wide, g->logits, a->head_ln, p->decoder, d);
    layernorm_backward(g->narrow, g->wide, a->gelu, a->head_stats, p->head_ln, NULL, d);
    linear_gelu_backward(g->wide, g->narrow, a->dense, a->picked, p->dense, d);
}

static inline Pass pass_over(const Model* m, int rows) {
    Pass d = {m->device, &m->batch, whole_rows(rows), m->config.width, m->config.heads, m->dropout};
    return d;
}

static inline const real* token_scales(const Model* m) { return m->config.no_token_dropout ? NULL : m->batch.scales; }

// Runs the model up to a layer: 0 is the embedding, l the output of block l, and L that after the final LayerNorm.
// False, with nothing done, if there is no such layer, or if the batch has more than plan.max_tokens tokens or a
// protein of more than config.max_length.
static inline bool esm2_encode(Model* m, const Batch* batch, int layer) {
    int L = m->config.layers;
    esm2_batch_clear(&m->batch);  // or a backward pass after a refusal would count the batch before twice
    if (layer < 0 || layer > L || batch->T > m->plan.max_tokens) return false;
    for (int i = 0; i < batch->proteins; i++) {
        if (batch->offsets[i + 1] - batch->offsets[i] > m->config.max_length) return false;
    }
    if (batch->T == 0) return true;
    batch_upload(&m->batch, batch, m->device);
    m->batch.M = 0;  // the head has seen no target yet

    const Params* p = &m->params;
    const Acts* a = &m->acts;
    Pass d = pass_over(m, batch->T);
    embedding_forward(a->blocks[0].x, p->embedding, token_scales(m), d);
    if (p->positions) positions_forward(a->blocks[0].x, p->positions, d);
    for (int l = 0; l < layer; l++) block_forward(&a->blocks[l], &p->blocks[l], m->rotations, d);
    if (layer == L) layernorm_forward(a->hidden, a->hidden_stats, a->blocks[L - 1].out, p->final_ln, d);
    m->encoded = layer == L ? a->hidden : a->blocks[layer].x;
    return true;
}

// Runs the whole model, and adds the batch's loss and targets to the running totals. False as above.
static inline bool esm2_forward(Model* m, const Batch* batch) {
    if (!esm2_encode(m, batch, m->config.layers)) return false;
    m->batch.M = batch->M;
    m->targets += batch->M;
    if (batch->M == 0) return true;
    gather_forward(m->acts.picked, m->acts.hidden, pass_over(m, batch->T));
    head_forward(&m->sums[SUM_LOSS], &m->acts, &m->params, pass_over(m, batch->M));
    return true;
}

// (T, C): a vector for each token of the last pass, from the layer at which it stopped. A GPU runs behind the host,
// which waits only here, and so can prepare the next batch first.
static inline void esm2_read_hidden(real* to, const Model* m) {
    if (m->batch.T > 0) read_activations(to, m->encoded, (int64_t)m->batch.T * m->config.width, m->device);
}

// (M, VOCAB): a row for each target of the last esm2_forward.
static inline void esm2_read_logits(real* to, const Model* m) {
    if (m->batch.M == 0) return;
    size_t rows = (size_t)m->batch.M;
    real* padded = (real*)malloc(sizeof(real) * rows * VOCAB_PADDED);
    if (!padded) abort();
    copy_to_host(padded, m->acts.logits, sizeof(real) * rows * VOCAB_PADDED, m->device);
    for (size_t i = 0; i < rows; i++) memcpy(to + i * VOCAB, padded + i * VOCAB_PADDED, sizeof(real) * VOCAB);
    free(padded);
}

// Starts to sum over the ranks the gradients of `bucket` and of all above it, unless that has begun already.
static inline void reduce_down_to(Model* m, int bucket) {
    while (m->plan.team.ranks > 1 && m->unreduced > bucket) {
        const int64_t* starts = &m->params.bucket_starts[--m->unreduced];
        reduce_start(m->parts[PART_GRADIENTS] + starts[0], starts[1] - starts[0], m->params.shards, m->device);
    }
}

// From the loss down to the embedding. With KEEP_INPUTS, a block's activations have to be made again first.
static inline void model_backward(Model* m, bool last) {
    if (m->batch.M == 0 || m->plan.keep == KEEP_NOTHING) return;  // no loss, or nowhere to put its gradient
    const Params* p = &m->params;
    const Acts* a = &m->acts;
    const ActGrads* g = &m->grads;
    int L = m->config.layers;
    Pass d = pass_over(m, m->batch.T);
    head_backward(g, a, p, pass_over(m, m->batch.M));
    gather_backward(g->narrow, g->wide, d);
    layernorm_backward(g->stream, g->narrow, a->blocks[L - 1].out, a->hidden_stats, p->final_ln, NULL, d);
    for (int l = L - 1; l >= 0; l--) {
        bool overwritten = m->plan.keep == KEEP_INPUTS && l < L - 1;
        if (overwritten) block_forward(&a->blocks[l], &p->blocks[l], m->rotations, d);
        block_backward(g, &a->blocks[l], &p->blocks[l], m->rotations, d);
        if (last) reduce_down_to(m, 1 + l);
    }
    if (p->positions) positions_backward(g->stream, p->positions, d);
    embedding_backward(g->stream, p->embedding, token_scales(m), d);
}

// Adds to every parameter's gradient that of the last batch's summed loss. The sum, not the mean: sums of
// micro-batches add up to the sum of the whole step, however it was cut, and so do sums of ranks.
static inline void esm2_backward(Model* m) { model_backward(m, false); }

// The same for a step's last batch. A block's gradient is then complete as soon as the pass has left the block, and
// can travel between the ranks while the blocks below are still at work. This only saves time.
static inline void esm2_backward_last(Model* m) { model_backward(m, true); }

// ---------------------------------------------------------------------------------------------------------------------
// 10. Who holds the weights
//
// Every rank has the whole model and its own proteins. Summing their gradients gives that of the whole step, each makes
// the same update, and they stay alike: data parallelism.
//
// But then each holds the same 12 bytes a parameter of fp32 weights and moments, and does the same work on them. With
// shards (ZeRO stage 1: Rajbhandari et al., 2020), a rank receives only its shard of the sum, updates that, and hands
// out the new weights. No more bytes travel, since a sum that all receive is made in those two moves anyway.

// A stretch of the flat array, and where it begins in a rank's own arrays, which hold its shards one after another.
typedef struct {
    int64_t offset, count, local;
} Span;

// What this rank holds of a stretch, within one bucket. With a single shard, that is all of it.
static inline Span held_in_bucket(const Model* m, int bucket, int64_t offset, int64_t count) {
    const int64_t* starts = &m->params.bucket_starts[bucket];
    int64_t shards = m->params.shards, size = (starts[1] - starts[0]) / shards;
    int64_t shard = starts[0] + m->plan.team.rank % shards * size;
    int64_t first = offset > shard ? offset : shard,
            end = offset + count < shard + size ? offset + count : shard + size;
    int64_t before = m->plan.rounded_only ? 0 : starts[0] / shards;
    Span span = {first, end > first ? end - first : 0, before + first - shard};
    return span;
}

// The same for a tensor, or a part of one.
static inline Span esm2_held(const Model* m, int64_t offset, int64_t count) {
    int bucket = 0;
    while (bucket + 1 < m->params.buckets && m->params.bucket_starts[bucket + 1] <= offset) bucket++;
    return held_in_bucket(m, bucket, offset, count);
}

// Every rank needs all the weights, and when they are sharded can have changed only its own. All ranks call this
// after esm2_write.
static inline void esm2_share_weights(Model* m) {
    const int64_t* starts = m->params.bucket_starts;
    for (int b = 0; b < m->params.buckets && m->params.shards > 1; b++) {
        gather_shards(m->values + starts[b], starts[b + 1] - starts[b], m->device);
    }
}

static inline void esm2_init_weights(Model* m, uint64_t seed) {
    for (int i = 0; i < m->params.num_tensors; i++) {
        const Tensor* t = &m->params.tensors[i];
        Span s = esm2_held(m, t->offset, t->count);
        if (s.count == 0) continue;
        real* w = m->parts[PART_WEIGHTS] + s.local;
        fill_normal(w, s.offset - t->offset, s.count, t->mean, t->std, random_key(seed, STREAM_WEIGHTS, i), m->device);
        round_weights(m->values + s.offset, w, s.count, m->device);
    }
    esm2_share_weights(m);
}

// Copy `count` numbers between the host and one of the flat arrays, where a tensor begins at its `offset`. Those that
// this rank does not hold are passed over.
static inline void esm2_read(real* to, const Model* m, Part part, int64_t offset, int64_t count) {
    for (int b = 0; b < m->params.buckets; b++) {
        Span s = held_in_bucket(m, b, offset, count);
        if (s.count == 0) continue;
        const real* from = m->parts[part] + (part == PART_GRADIENTS ? s.offset : s.local);
        copy_to_host(to + (s.offset - offset), from, sizeof(real) * (size_t)s.count, m->device);
    }
}

static inline void esm2_write(Model* m, Part part, int64_t offset, const real* from, int64_t count) {
    for (int b = 0; b < m->params.buckets; b++) {
        Span s = held_in_bucket(m, b, offset, count);
        if (s.count == 0) continue;
        real* to = m->parts[part] + (part == PART_GRADIENTS ? s.offset : s.local);
        copy_to_device(to, from + (s.offset - offset), sizeof(real) * (size_t)s.count, m->device);
        if (part == PART_WEIGHTS) round_weights(m->values + s.offset, to, s.count, m->device);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// 11. The update
//
// All ranks call esm2_clear, esm2_summarize and esm2_update together, whether or not they had any proteins.

// Forgets the loss, the targets and the gradients. A training step or a validation starts here.
static inline void esm2_clear(Model* m) {
    m->targets = 0;
    m->unreduced = m->params.buckets;
    device_zero(m->sums, sizeof(double) * (size_t)num_sums(m), m->device);
    real* gradients = m->parts[PART_GRADIENTS];
    if (gradients) device_zero(gradients, sizeof(real) * (size_t)m->params.size, m->device);
}

typedef struct {
    int64_t targets;
    double loss;       // mean cross-entropy of a target, in nats; 0 if there was none
    double grad_norm;  // of that mean, before clipping
} Summary;

// Each number of the summed gradient is counted by one rank: the owner of its shard, or else each rank in its turn.
static inline void sum_gradients(Model* m) {
    Team team = m->plan.team;
    reduce_down_to(m, 0);
    if (team.ranks > 1) reduce_finish(m->device);
    for (int b = 0; b < m->params.buckets; b++) {
        if (m->params.shards == 1 && b % team.ranks != team.rank) continue;
        Span s = held_in_bucket(m, b, 0, m->params.size);
        sum_of_squares(&m->sums[SUM_SQUARES + b], m->parts[PART_GRADIENTS] + s.offset, s.count, m->device);
    }
}

static inline double per_target(const Model* m, double sum) { return sum / fmax(m->totals[SUM_TARGETS], 1); }

// Sums up everything since esm2_clear, on all ranks. Each gets the same result, and may decide against the update.
static inline Summary esm2_summarize(Model* m) {
    if (m->parts[PART_GRADIENTS]) sum_gradients(m);
    int n = num_sums(m);
    double targets = (double)m->targets, squares = 0;
    double* totals = m->plan.team.ranks > 1 ? m->sums + n : m->sums;
    copy_to_device(&m->sums[SUM_TARGETS], &targets, sizeof targets, m->device);
    if (totals != m->sums) sum_over_ranks(totals, m->sums, n, m->device);
    copy_to_host(m->totals, totals, sizeof(double) * (size_t)n, m->device);
    for (int i = SUM_SQUARES; i < n; i++) squares += m->totals[i];
    Summary s = {(int64_t)m->totals[SUM_TARGETS], per_target(m, m->totals[SUM_LOSS]), per_target(m, sqrt(squares))};
    return s;
}

// Of the last summary: 0 is the embedding, 1 to L are the blocks, and L + 1 is the head.
static inline double esm2_layer_grad_norm(const Model* m, int layer) {
    return per_target(m, sqrt(m->totals[SUM_SQUARES + layer]));
}

typedef struct {
    double beta1, beta2, eps, weight_decay;
    double clip;  // a longer gradient is shortened to this norm; 0 for never
} AdamW;

static inline AdamW esm2_adamw(void) {
    AdamW recipe = {0.9, 0.98, 1e-8, 0.01, 1.0};
    return recipe;
}

// One step of AdamW along the clipped gradient of the mean loss. Without a target there is nothing to learn.
static inline void esm2_update(Model* m, Summary summary, AdamW o, double lr) {
    if (summary.targets == 0 || m->plan.keep == KEEP_NOTHING) return;
    m->updates++;
    double clipping = o.clip > 0 && summary.grad_norm > o.clip ? o.clip / summary.grad_norm : 1;
    AdamStep s;
    s.lr = (real)lr;
    s.beta1 = (real)o.beta1;
    s.beta2 = (real)o.beta2;
    s.eps = (real)o.eps;
    s.grad_scale = (real)(clipping / (double)summary.targets);
    s.correction1 = (real)(1 / (1 - pow(o.beta1, (double)m->updates)));
    s.correction2 = (real)(1 / (1 - pow(o.beta2, (double)m->updates)));
    for (const Tensor* t = m->params.tensors; t < m->params.tensors + m->params.num_tensors; t++) {
        Span own = esm2_held(m, t->offset, t->count);
        if (own.count == 0) continue;
        s.weight_decay = t->decays ? (real)o.weight_decay : 0;
        adamw_step(m->values + own.offset, m->parts[PART_WEIGHTS] + own.local, m->parts[PART_MOMENT1] + own.local,
                   m->parts[PART_MOMENT2] + own.local, m->parts[PART_GRADIENTS] + own.offset, own.count, s, m->device);
    }
    esm2_share_weights(m);
}

// ---------------------------------------------------------------------------------------------------------------------
// That is the whole model. The rest of this file is the list of section 7, for a GPU.

#ifndef __CUDACC__
#include "cpu/ops.h"
#else

#include <cublasLt.h>
#include <cuda_runtime.h>
#include <stdio.h>
#include <unistd.h>

#include <algorithm>

// ---------------------------------------------------------------------------------------------------------------------
// 12. The GPU as a device
//
// The host never computes, and seldom waits. It puts work on a stream, a queue that the GPU runs in order, and is
// soon many kernels ahead. A training step allocates nothing and waits once, to read the loss.

static inline void gpu_check(const char* failure, const char* call, const char* file, int line) {
    if (!failure) return;
    char host[256] = "";  // among many, the machine to take out of service
    (void)gethostname(host, sizeof host - 1);
    (void)fprintf(stderr, "%s: %s:%d: %s: %s\n", host, file, line, call, failure);
    exit(1);
}
static inline const char* failure_of(cudaError_t e) { return e == cudaSuccess ? NULL : cudaGetErrorString(e); }
static inline const char* failure_of(cublasStatus_t e) { return e ? cublasLtGetStatusString(e) : NULL; }
#define GPU(call) gpu_check(failure_of(call), #call, __FILE__, __LINE__)
#define LAUNCHED() gpu_check(failure_of(cudaGetLastError()), __func__, __FILE__, __LINE__)

// Queues a kernel: a function that a grid of blocks runs, once in every thread of every block. A block's threads can
// share memory and wait for each other, and each 32 of them, a warp, take their steps together.
#define LAUNCH(kernel, grid, block, device, ...)                   \
    do {                                                           \
        kernel<<<grid, block, 0, (device)->stream>>>(__VA_ARGS__); \
        LAUNCHED();                                                \
    } while (0)

enum {
    WARP = 32,
    TILE = 64,               // tokens in a piece of attention's work
    MAX_CHANNELS = 640 * 8,  // LayerNorm gives a row to one block, and 8 channels to a thread
    WORKSPACE_BYTES = 32 << 20,
    STAGING_BYTES = 64 << 20  // holds a step of 2.7 million tokens; a larger one waits once more
};

// Up to TILE tokens of one protein.
struct Work {
    int first, length;  // the protein's rows
    int start;          // the tile's place in the protein
};

// A matrix product's shape, and the kernel that cuBLASLt picked for it.
struct Product {
    int shape[8];  // rows and columns of each factor, whether each is transposed, the epilogue, the output's type
    cublasLtMatmulAlgo_t algorithm;
};

struct Device {
    char name[320];
    Attention attention;
    cudaStream_t stream;

    cublasLtHandle_t cublas;
    Product* products;
    int num_products;

    Arena staging;  // pinned host memory, the only kind that the GPU can copy from while the host goes on
    size_t staging_capacity;
    cudaStream_t uploads;
    cudaEvent_t released, arrived;

    Team team;
    cudaStream_t reductions;
    cudaEvent_t produced, reduced;

    // In the model's scratch space
    char* batches[2];  // the one in use, and the one before or after it
    Work* work;        // (num_work) inside batches[0]
    int num_work;
    void* workspace;  // cuBLASLt's
    float* partials;  // the first stage of a sum: section 14
    float* dots;      // (H, T) for attention's backward pass
};

static inline const char* device_problem(Config c) {
    int h = esm2_head_size(c);
    if (h % 8 != 0 || h > 128) return "on a GPU the head size must be a multiple of 8, up to 128";
    return c.width > MAX_CHANNELS ? "on a GPU the width can be at most 5120" : NULL;
}

// A batch of T rows and its work list, as one block that one copy can move. The list is never longer than T.
static inline Work* upload_lay_out(Batch* b, Arena* arena, int T, int num_work) {
    batch_lay_out(b, arena, T);
    return TAKE(arena, Work, num_work, 1);
}

static inline size_t upload_bytes(int T, int num_work) {
    Batch b;
    Arena measured = {NULL, 0};
    upload_lay_out(&b, &measured, T, num_work);
    return measured.size;
}

static inline size_t most_partials(Config c, int T);

static inline size_t device_lay_out(Device* device, char* scratch, Config c, Plan plan) {
    int T = whole_rows(plan.max_tokens);
    Arena arena = {scratch, 0};
    for (char*& batch : device->batches) batch = TAKE(&arena, char, upload_bytes(T, T), 1);
    device->workspace = TAKE(&arena, char, WORKSPACE_BYTES, 1);
    device->partials = TAKE(&arena, float, most_partials(c, T), 1);
    device->dots = TAKE(&arena, float, c.heads, T);
    device->staging_capacity = std::max<size_t>(STAGING_BYTES, upload_bytes(T, T));
    return arena.size;
}

static inline size_t device_scratch_bytes(Config c, Plan plan) {
    Device measured;
    return device_lay_out(&measured, NULL, c, plan);
}

// Opens the current GPU, the one of cudaSetDevice.
static inline Device* device_open(Config c, Plan plan, char* scratch) {
    Device* device = (Device*)calloc(1, sizeof(Device));
    if (!device) return NULL;
    device_lay_out(device, scratch, c, plan);
    device->attention = BF16 ? plan.attention : ATTENTION_PLAIN;
    GPU(cudaMallocHost(&device->staging.base, device->staging_capacity));
    device->team = plan.team;
    int least, most;  // a reduction's few blocks go first, or the other ranks would wait for ours
    GPU(cudaDeviceGetStreamPriorityRange(&least, &most));
    GPU(cudaStreamCreateWithPriority(&device->reductions, cudaStreamNonBlocking, most));
    GPU(cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking));
    GPU(cudaStreamCreateWithFlags(&device->uploads, cudaStreamNonBlocking));
    for (cudaEvent_t* event : {&device->released, &device->arrived, &device->produced, &device->reduced}) {
        GPU(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
    }
    GPU(cublasLtCreate(&device->cublas));
    return device;
}

// Every upload is awaited by the main stream, so once that is idle the staging memory is free again.
static inline void device_wait(Device* device) {
    GPU(cudaStreamSynchronize(device->stream));
    device->staging.size = 0;
}

static inline void device_close(Device* device) {
    device_wait(device);
    GPU(cublasLtDestroy(device->cublas));
    for (cudaEvent_t event : {device->released, device->arrived, device->produced, device->reduced}) {
        GPU(cudaEventDestroy(event));
    }
    for (cudaStream_t stream : {device->reductions, device->uploads, device->stream}) GPU(cudaStreamDestroy(stream));
    GPU(cudaFreeHost(device->staging.base));
    free(device->products);
    free(device);
}

static inline cudaDeviceProp current_card(void) {
    int index;
    cudaDeviceProp card;
    GPU(cudaGetDevice(&index));
    GPU(cudaGetDeviceProperties(&card, index));
    return card;
}

static inline const char* device_name(Device* device) {
    cudaDeviceProp card = current_card();
    (void)snprintf(device->name, sizeof device->name, "%s, %s, %s attention", card.name, BF16 ? "bf16" : "fp32",
                   device->attention == ATTENTION_FUSED ? "fused" : "plain");
    return device->name;
}

static inline void* device_alloc(size_t bytes) {
    void* memory;
    if (cudaMalloc(&memory, bytes) == cudaSuccess) return memory;
    (void)cudaGetLastError();  // or the next launch would be blamed for it
    return NULL;
}

static inline void device_free(void* memory) { GPU(cudaFree(memory)); }

static inline void device_zero(void* memory, size_t bytes, Device* device) {
    GPU(cudaMemsetAsync(memory, 0, bytes, device->stream));
}

// Staging memory that no copy in flight is using.
static inline char* stage(size_t bytes, Device* device) {
    if (device->staging.size + bytes > device->staging_capacity) device_wait(device);
    return TAKE(&device->staging, char, bytes, 1);
}

static inline void copy_to_device(void* to, const void* from, size_t bytes, Device* device) {
    for (size_t done = 0, n; done < bytes; done += n) {
        n = std::min<size_t>(bytes - done, device->staging_capacity);
        void* staged = memcpy(stage(n, device), (const char*)from + done, n);
        GPU(cudaMemcpyAsync((char*)to + done, staged, n, cudaMemcpyHostToDevice, device->stream));
    }
}

template <typename To, typename From>
static inline void download(To* to, const From* from, size_t count, Device* device) {
    for (size_t done = 0, n; done < count; done += n) {
        n = std::min<size_t>(count - done, device->staging_capacity / sizeof(From));
        From* staged = (From*)stage(sizeof(From) * n, device);
        GPU(cudaMemcpyAsync(staged, from + done, sizeof(From) * n, cudaMemcpyDeviceToHost, device->stream));
        device_wait(device);
        std::copy(staged, staged + n, to + done);
    }
}

static inline void copy_to_host(void* to, const void* from, size_t bytes, Device* device) {
    download((char*)to, (const char*)from, bytes, device);
}

static inline void read_activations(real* to, const floatX* from, int64_t n, Device* device) {
    download(to, from, (size_t)n, device);
}

// Fills the batch up to whole rows with one more protein, of <pad> tokens at scale 0. It has no target and no other
// protein can see it, so its gradients are zero all the way down, and no kernel needs to know about it.
static inline void batch_fill_up(Batch* b) {
    int T = whole_rows(b->T);
    for (int t = b->T; t < T; t++) b->tokens[t] = TOKEN_PAD, b->positions[t] = 0, b->scales[t] = 0, b->samples[t] = 0;
    if (T > b->T) b->offsets[++b->proteins] = b->T = T;
}

static inline int longest_first(const void* left, const void* right) {
    const Work *a = (const Work*)left, *b = (const Work*)right;
    return a->length != b->length ? b->length - a->length : a->first + a->start - b->first - b->start;
}

// A tile takes time in proportion to its protein's length. Blocks start roughly in order, so with the longest first
// the short ones fill the gaps at the end.
static inline int list_work(Work* work, const Batch* b) {
    int count = 0;
    for (int p = 0; p < b->proteins; p++) {
        int first = b->offsets[p], length = b->offsets[p + 1] - first;
        for (int start = 0; start < length; start += TILE) work[count++] = {first, length, start};
    }
    qsort(work, (size_t)count, sizeof(Work), longest_first);
    return count;
}

// The batch travels on a stream of its own, into the buffer that the batch now computing does not use.
static inline void batch_upload(Batch* to, const Batch* from, Device* device) {
    int T = whole_rows(from->T), most_work = std::min<int>(T, T / TILE + from->proteins + 1);
    Batch staged;
    Arena host = {stage(upload_bytes(T, most_work), device), 0}, gpu = {device->batches[1], 0};
    Work* work = upload_lay_out(&staged, &host, T, most_work);
    batch_copy(&staged, from);
    batch_fill_up(&staged);
    device->num_work = list_work(work, &staged);

    device->work = upload_lay_out(to, &gpu, T, most_work);
    to->proteins = from->proteins, to->T = from->T, to->M = from->M;
    device->batches[1] = device->batches[0], device->batches[0] = gpu.base;

    GPU(cudaStreamWaitEvent(device->uploads, device->released));  // the batch before last is done with this buffer
    GPU(cudaEventRecord(device->released, device->stream));       // and from here on, the last with the other
    GPU(cudaMemcpyAsync(gpu.base, host.base, host.size, cudaMemcpyHostToDevice, device->uploads));
    GPU(cudaEventRecord(device->arrived, device->uploads));
    GPU(cudaStreamWaitEvent(device->stream, device->arrived));
}

// ---------------------------------------------------------------------------------------------------------------------
// 13. Tools for kernels
//
// Outside matrix products and attention, a kernel's time is the bytes that it moves. So a thread takes 8 neighbouring
// numbers, in bf16 a single 128-bit access, and its neighbour the next 8. All arithmetic is in fp32.

template <int N>
struct Pack {
    float x[N];
    __device__ float& operator[](int i) { return x[i]; }
    __device__ float operator[](int i) const { return x[i]; }
};

// Registers cannot be indexed, so a loop over an array in registers has to be unrolled.
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
#define EACH_2D(j, m, i, n) \
    EACH(j, m)              \
        EACH(i, n)

template <int N>
__device__ inline Pack<N> load(const float* from) {
    Pack<N> p;
    if constexpr (N == 1) p[0] = *from;
    EACH(i, N / 4) {
        float4 four = ((const float4*)from)[i];
        p[4 * i] = four.x, p[4 * i + 1] = four.y, p[4 * i + 2] = four.z, p[4 * i + 3] = four.w;
    }
    return p;
}

template <int N>
__device__ inline void store(float* to, Pack<N> p) {
    if constexpr (N == 1) *to = p[0];
    EACH(i, N / 4) ((float4*)to)[i] = {p[4 * i], p[4 * i + 1], p[4 * i + 2], p[4 * i + 3]};
}

#ifdef ESM2_BF16
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "bf16 needs -arch=sm_80 or later; for an older GPU, add -DESM2_FP32 (make PRECISION=FP32)"
#endif

// A register holds two bf16, the first in its low half.
__device__ inline float first_of(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float second_of(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
__device__ inline uint32_t pair_of(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

template <int N>
__device__ inline Pack<N> load(const floatX* from) {
    if constexpr (N == 8) {
        uint4 r = *(const uint4*)from;
        return {first_of(r.x), second_of(r.x), first_of(r.y), second_of(r.y),
                first_of(r.z), second_of(r.z), first_of(r.w), second_of(r.w)};
    } else if constexpr (N == 4) {
        uint2 r = *(const uint2*)from;
        return {first_of(r.x), second_of(r.x), first_of(r.y), second_of(r.y)};
    } else {
        return {(float)*from};
    }
}

template <int N>
__device__ inline void store(floatX* to, Pack<N> p) {
    if constexpr (N == 1) *to = (floatX)p[0];
    if constexpr (N == 4) *(uint2*)to = {pair_of(p[0], p[1]), pair_of(p[2], p[3])};
    if constexpr (N == 8)
        *(uint4*)to = {pair_of(p[0], p[1]), pair_of(p[2], p[3]), pair_of(p[4], p[5]), pair_of(p[6], p[7])};
}
#endif

// Two functions that the hardware has as single instructions, good to about the last two bits.
#define LOG2_E 1.44269504f
__device__ inline float two_to_the(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// A thread past the edge reads zeros, and so can take part in its warp's sums.
__device__ inline Pack<8> load_if(bool inside, const floatX* from) { return inside ? load<8>(from) : Pack<8>{}; }

// The sum over each group of `lanes` neighbouring lanes, a power of two, given to all of them. At each step a lane
// adds the value of the lane whose number differs in one bit.
template <typename Number>
__device__ inline Number group_sum(Number x, int lanes) {
    for (int bit = 1; bit < lanes; bit *= 2) x += __shfl_xor_sync(~0u, x, bit);
    return x;
}

__device__ inline float group_max(float x, int lanes) {
    for (int bit = 1; bit < lanes; bit *= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, bit));
    return x;
}

// N sums over the block, given to all of its threads. The warps meet in shared memory.
template <int N>
__device__ inline Pack<N> block_sum(Pack<N> p) {
    alignas(16) __shared__ float of_warp[32][N];
    EACH(i, N) p[i] = group_sum(p[i], WARP);
    if (threadIdx.x % WARP == 0) store(of_warp[threadIdx.x / WARP], p);
    __syncthreads();
    Pack<N> sum = {};
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
        Pack<N> part = load<N>(of_warp[warp]);
        EACH(i, N) sum[i] += part[i];
    }
    __syncthreads();  // before the next call writes
    return sum;
}

__device__ inline int64_t thread_index() { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }

static inline int blocks_for(int64_t n, int per_block) { return (int)((n + per_block - 1) / per_block); }

// ---------------------------------------------------------------------------------------------------------------------
// 14. Sums over tokens
//
// A parameter's gradient is a sum over all tokens. Atomic additions would land in a different order each time, and
// round differently, and no run could be repeated. So each block sums some of the rows into a row of `partials`, and
// a second kernel adds those up in a fixed order. How the rows are dealt depends on the shape alone, not on the card.

enum {
    ROW_WARPS = 4,                  // a block that sums columns is (WARP, ROW_WARPS): lanes across, and warps down
    COLUMN_PARTS = 256,             // at most so many of those blocks down,
    EMBEDDING_PARTS = 64,           // or so many for each token of the vocabulary
    LAYERNORM_THREADS = 108 * 640,  // in all: what an A100 holds at once, and enough for an H100
    SQUARES_PARTS = 4096
};

static inline size_t most_partials(Config c, int T) {
    size_t widest = std::max({c.ffn, 3 * c.width, (int)VOCAB_PADDED}), embedding = (size_t)VOCAB * c.width;
    size_t layernorm = (size_t)LAYERNORM_THREADS * 2 * 8;  // which is more than SQUARES_PARTS too
    return std::max({widest * COLUMN_PARTS, embedding * EMBEDDING_PARTS, layernorm, (size_t)T});
}

// The end of a first stage. Each thread has summed N columns; the block adds its warps and writes one row.
template <int N>
__device__ inline void write_partials(float* row, Pack<N> sum, int width) {
    alignas(16) __shared__ float of_warp[ROW_WARPS][WARP * N];
    store(&of_warp[threadIdx.y][threadIdx.x * N], sum);
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.y * WARP + threadIdx.x; i < WARP * N; i += ROW_WARPS * WARP) {
        float total = 0;
        EACH(warp, ROW_WARPS) total += of_warp[warp][i];
        int column = blockIdx.x * WARP * N + i;
        if (column < width) row[column] = total;
    }
}

// The second stage: grad += the sum of the rows of partials, (parts, width). A block is 8 columns by 32 rows, narrow
// so that there are enough blocks, but as wide as the 32-byte sector in which memory is read.
__global__ static void add_partials_kernel(float* grad, const float* partials, int parts, int width) {
    __shared__ float of_row[32][8];
    int column = blockIdx.x * 8 + threadIdx.x;
    float sum = 0;
#pragma unroll 8
    for (int part = threadIdx.y; part < parts; part += 32)
        sum += column < width ? partials[(int64_t)part * width + column] : 0;
    of_row[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0 || column >= width) return;
    for (int row = 1; row < 32; row++) sum += of_row[row][threadIdx.x];
    grad[column] += sum;
}

static inline void add_partials(float* grad, const float* partials, int parts, int width, Device* device) {
    LAUNCH(add_partials_kernel, blocks_for(width, 8), dim3(8, 32), device, grad, partials, parts, width);
}

// The second stage of a sum that is a single number, by one warp.
__global__ static void total_kernel(double* total, const float* partials, int parts, bool add) {
    double sum = 0;
#pragma unroll 8
    for (int part = threadIdx.x; part < parts; part += WARP) sum += partials[part];
    sum = group_sum(sum, WARP);
    if (threadIdx.x == 0) *total = add ? *total + sum : sum;
}

// ---------------------------------------------------------------------------------------------------------------------
// 15. Embeddings, gather, dropout

// Unless it says otherwise, a kernel here gives a row to each warp.
#define ROW_BLOCK dim3(WARP, ROW_WARPS)
__device__ inline int64_t row_of_warp() { return (int64_t)blockIdx.x * ROW_WARPS + threadIdx.y; }

// to = scale * from, or zeros if there is no `from`
__device__ inline void copy_row(floatX* to, const floatX* from, float scale, int C) {
    for (int c = threadIdx.x * 8; c < C; c += WARP * 8) {
        Pack<8> p = load_if(from != NULL, from + c);
        EACH(i, 8) p[i] *= scale;
        store(to + c, p);
    }
}

// x[t] = scale[t] * E[token[t]]
__global__ static void embedding_forward_kernel(floatX* x, const floatX* E, const float* scales, Batch b, int C) {
    int64_t t = row_of_warp();
    copy_row(x + t * C, E + (int64_t)b.tokens[t] * C, scales ? scales[t] : 1, C);
}

static inline void embedding_forward(floatX* x, const Tensor* embedding, const real* scales, Pass d) {
    LAUNCH(embedding_forward_kernel, d.T / ROW_WARPS, ROW_BLOCK, d.device, x, embedding->value, scales, *d.batch, d.C);
}

// dE[v] += the sum of scale[t] * dx[t] over the rows t that hold token v. A block works for one v, blockIdx.z. A warp
// looks at 32 tokens at once, votes on which are its own, and reads only those rows: each row is read once in all.
__global__ static void embedding_backward_kernel(float* partials, const floatX* dx, const float* scales, Batch b, int T,
                                                 int C) {
    int v = blockIdx.z, c = (blockIdx.x * WARP + threadIdx.x) * 8;
    Pack<8> sum = {};
    for (int first = (blockIdx.y * ROW_WARPS + threadIdx.y) * WARP; first < T; first += gridDim.y * ROW_WARPS * WARP) {
        float scale_of_lane = scales ? scales[first + threadIdx.x] : 1;
        unsigned mine = __ballot_sync(~0u, b.tokens[first + threadIdx.x] == v && v != TOKEN_PAD);
        for (; mine != 0; mine &= mine - 1) {
            int lane = __ffs((int)mine) - 1;
            float scale = __shfl_sync(~0u, scale_of_lane, lane);
            Pack<8> row = load_if(c < C, dx + (int64_t)(first + lane) * C + c);
            EACH(i, 8) sum[i] += scale * row[i];
        }
    }
    write_partials(partials + ((int64_t)blockIdx.y * VOCAB + v) * C, sum, C);
}

static inline void embedding_backward(const floatX* dx, const Tensor* embedding, const real* scales, Pass d) {
    dim3 grid(blocks_for(d.C, WARP * 8), std::min<int>(d.T / (ROW_WARPS * WARP), EMBEDDING_PARTS), VOCAB);
    LAUNCH(embedding_backward_kernel, grid, ROW_BLOCK, d.device, d.device->partials, dx, scales, *d.batch, d.T, d.C);
    add_partials(embedding->grad, d.device->partials, (int)grid.y, VOCAB * d.C, d.device);
}

// x[t] += P[position[t]]
__global__ static void positions_forward_kernel(floatX* x, const floatX* P, Batch b, int C) {
    int64_t t = row_of_warp();
    for (int c = threadIdx.x * 8; c < C; c += WARP * 8) {
        Pack<8> row = load<8>(x + t * C + c), place = load<8>(P + (int64_t)b.positions[t] * C + c);
        EACH(i, 8) row[i] += place[i];
        store(x + t * C + c, row);
    }
}

static inline void positions_forward(floatX* x, const Tensor* table, Pass d) {
    LAUNCH(positions_forward_kernel, d.T / ROW_WARPS, ROW_BLOCK, d.device, x, table->value, *d.batch, d.C);
}

// dP[i] += the sum of dx over each protein's token i. A warp owns 256 channels of one position, and so needs no second
// stage: there are many positions, and few proteins to add up.
__global__ static void positions_backward_kernel(float* dP, const floatX* dx, Batch b, int positions, int C) {
    int64_t i = row_of_warp();
    int c = (blockIdx.y * WARP + threadIdx.x) * 8;
    if (i >= positions || c >= C) return;
    Pack<8> sum = load<8>(dP + i * C + c);
#pragma unroll 4
    for (int protein = 0; protein < b.proteins; protein++) {
        int64_t t = b.offsets[protein] + i;
        Pack<8> row = load_if(t < b.offsets[protein + 1], dx + t * C + c);
        EACH(k, 8) sum[k] += row[k];
    }
    store(dP + i * C + c, sum);
}

static inline void positions_backward(const floatX* dx, const Tensor* table, Pass d) {
    dim3 grid(blocks_for(table->rows, ROW_WARPS), blocks_for(d.C, WARP * 8));
    LAUNCH(positions_backward_kernel, grid, ROW_BLOCK, d.device, table->grad, dx, *d.batch, table->rows, d.C);
}

// picked[m] = x[rows[m]], and zero in the rows that fill M up
__global__ static void gather_forward_kernel(floatX* picked, const floatX* x, Batch b, int C) {
    int64_t m = row_of_warp();
    copy_row(picked + m * C, m < b.M ? x + (int64_t)b.target_rows[m] * C : NULL, 1, C);
}

static inline void gather_forward(floatX* picked, const floatX* x, Pass d) {
    int blocks = whole_rows(d.batch->M) / ROW_WARPS;
    LAUNCH(gather_forward_kernel, blocks, ROW_BLOCK, d.device, picked, x, *d.batch, d.C);
}

// dx[rows[m]] = dpicked[m], and zero in the rows that were not picked
__global__ static void gather_backward_kernel(floatX* dx, const floatX* dpicked, Batch b, int C) {
    int64_t m = row_of_warp();
    if (m < b.M) copy_row(dx + (int64_t)b.target_rows[m] * C, dpicked + m * C, 1, C);
}

static inline void gather_backward(floatX* dx, const floatX* dpicked, Pass d) {
    device_zero(dx, sizeof(floatX) * d.T * d.C, d.device);
    int blocks = blocks_for(d.batch->M, ROW_WARPS);
    LAUNCH(gather_backward_kernel, blocks, ROW_BLOCK, d.device, dx, dpicked, *d.batch, d.C);
}

// y = factor * x + residual, and so dx = factor * dy
__global__ static void dropout_kernel(floatX* y, const floatX* x, const floatX* residual, Dropout r, Batch b, int C) {
    int64_t t = row_of_warp();
    for (int c = threadIdx.x * 8; c < C; c += WARP * 8) {
        Pack<8> row = load<8>(x + t * C + c), out = load_if(residual != NULL, residual + t * C + c);
        EACH(i, 8) out[i] += dropout_factor(r, &b, t, c + i) * row[i];
        store(y + t * C + c, out);
    }
}

static inline void dropout(floatX* y, const floatX* x, const floatX* residual, Dropout r, Pass d) {
    LAUNCH(dropout_kernel, d.T / ROW_WARPS, ROW_BLOCK, d.device, y, x, residual, r, *d.batch, d.C);
}

// ---------------------------------------------------------------------------------------------------------------------
// 16. Rotary embeddings
//
// In each head of q and k, channel i of the first half and channel i of the second are a point (a, b), which turns to
//   (a cos - b sin, b cos + a sin)
// The derivative of a rotation is the rotation back: `direction` is 1 forward and -1 backward.

// A thread owns N of a token's angles (threadIdx.x), and keeps them while it turns every eighth head (threadIdx.y).
// A block has 4 tokens (threadIdx.z).
template <int N>
__global__ void rotary_kernel(floatX* qkv, const float* rotations, const int* positions, float direction, int C,
                              int H) {
    int h = C / H, pairs = h / 2;
    int64_t t = (int64_t)blockIdx.x * blockDim.z + threadIdx.z;
    const float* angles = rotations + (int64_t)positions[t] * h + threadIdx.x * N;
    Pack<N> cosine = load<N>(angles), sine = load<N>(angles + pairs);
    EACH(i, N) sine[i] *= direction;
#pragma unroll 1
    for (int head = threadIdx.y; head < 2 * H; head += blockDim.y) {  // H heads of q, then H of k
        floatX* u = qkv + t * 3 * C + head * h + threadIdx.x * N;
        Pack<N> a = load<N>(u), b = load<N>(u + pairs), turned_a, turned_b;
        EACH(i, N) turned_a[i] = a[i] * cosine[i] - b[i] * sine[i];
        EACH(i, N) turned_b[i] = b[i] * cosine[i] + a[i] * sine[i];
        store(u, turned_a);
        store(u + pairs, turned_b);
    }
}

static inline void rotary(floatX* qkv, const real* rotations, float direction, Pass d) {
    int pairs = d.C / d.H / 2, N = pairs % 8 == 0 ? 8 : 4;
    auto kernel = N == 8 ? rotary_kernel<8> : rotary_kernel<4>;
    LAUNCH(kernel, d.T / 4, dim3(pairs / N, 8, 4), d.device, qkv, rotations, d.batch->positions, direction, d.C, d.H);
}

static inline void rotary_forward(floatX* qkv, const real* rotations, Pass d) { rotary(qkv, rotations, 1, d); }
static inline void rotary_backward(floatX* dqkv, const real* rotations, Pass d) { rotary(dqkv, rotations, -1, d); }

// ---------------------------------------------------------------------------------------------------------------------
// 17. LayerNorm
//
// A block is as wide as a row, and a thread owns 8 channels for good: their gains, and the sums for their gradients,
// stay in its registers while the block walks down the rows. It takes a few rows at a time, to keep enough loads in
// flight and to share the barriers of block_sum.

// y = g * n + b, with n = (x - mean) * rstd
__global__ static void __launch_bounds__(MAX_CHANNELS / 8)
    layernorm_forward_kernel(floatX* y, float* stats, const floatX* x, const floatX* gain, const floatX* bias, int T,
                             int C) {
    constexpr int R = 4;
    int c = threadIdx.x * 8;
    bool inside = c < C;
    float per_channel = 1.0f / (float)C;
    Pack<8> g = load_if(inside, gain + c), b = load_if(inside, bias + c);
    for (int64_t t = blockIdx.x * R; t < T; t += gridDim.x * R) {
        Pack<8> row[R];
        Pack<R> sum = {}, squares = {};
        EACH(r, R) row[r] = load_if(inside, x + (t + r) * C + c);
        EACH_2D(r, R, i, 8) sum[r] += row[r][i];
        sum = block_sum(sum);
        EACH_2D(r, R, i, 8) row[r][i] -= inside ? sum[r] * per_channel : 0;
        EACH_2D(r, R, i, 8) squares[r] += row[r][i] * row[r][i];
        squares = block_sum(squares);

        Pack<2 * R> mean_and_rstd;
        EACH(r, R) {
            float rstd = rsqrtf(squares[r] * per_channel + (float)LAYERNORM_EPS);
            mean_and_rstd[2 * r] = sum[r] * per_channel, mean_and_rstd[2 * r + 1] = rstd;
            EACH(i, 8) row[r][i] = g[i] * (row[r][i] * rstd) + b[i];
            if (inside) store(y + (t + r) * C + c, row[r]);
        }
        if (c == 0) store(stats + 2 * t, mean_and_rstd);
    }
}

// dg += dy * n and db += dy. With dn = dy * g:
//   dx = rstd * (dn - mean(dn) - n * mean(dn * n)) + residual
__global__ static void __launch_bounds__(MAX_CHANNELS / 8)
    layernorm_backward_kernel(floatX* dx, float* dg_partials, float* db_partials, const floatX* dy, const floatX* x,
                              const float* stats, const floatX* gain, const floatX* residual, int T, int C) {
    constexpr int R = 2;
    int c = threadIdx.x * 8;
    bool inside = c < C;
    float per_channel = 1.0f / (float)C;
    Pack<8> g = load_if(inside, gain + c), dg = {}, db = {};
    for (int64_t t = blockIdx.x * R; t < T; t += gridDim.x * R) {
        Pack<8> n[R], dn[R], out[R];
        Pack<2 * R> mean_and_rstd = load<2 * R>(stats + 2 * t);
        Pack<2 * R> sums = {};
        EACH(r, R) {
            n[r] = load_if(inside, x + (t + r) * C + c);
            dn[r] = load_if(inside, dy + (t + r) * C + c);
        }
        EACH_2D(r, R, i, 8) {
            n[r][i] = (n[r][i] - mean_and_rstd[2 * r]) * mean_and_rstd[2 * r + 1];
            dg[i] += dn[r][i] * n[r][i];
            db[i] += dn[r][i];
            dn[r][i] *= g[i];
            sums[2 * r] += dn[r][i];
            sums[2 * r + 1] += dn[r][i] * n[r][i];
        }
        EACH(r, R) out[r] = load_if(inside && residual, residual + (t + r) * C + c);
        sums = block_sum(sums);
        EACH(r, R) {
            float shift = sums[2 * r] * per_channel, stretch = sums[2 * r + 1] * per_channel;
            EACH(i, 8) out[r][i] += mean_and_rstd[2 * r + 1] * (dn[r][i] - shift - n[r][i] * stretch);
            if (inside) store(dx + (t + r) * C + c, out[r]);
        }
    }
    if (inside) store(dg_partials + (int64_t)blockIdx.x * C + c, dg);
    if (inside) store(db_partials + (int64_t)blockIdx.x * C + c, db);
}

static inline int layernorm_threads(Pass d) { return (int)round_up(d.C / 8, WARP); }

static inline void layernorm_forward(floatX* y, real* stats, const floatX* x, Layer p, Pass d) {
    LAUNCH(layernorm_forward_kernel, d.T / 16, layernorm_threads(d), d.device, y, stats, x, p.weight->value,
           p.bias->value, d.T, d.C);
}

static inline void layernorm_backward(floatX* dx, const floatX* dy, const floatX* x, const real* stats, Layer p,
                                      const floatX* residual, Pass d) {
    int threads = layernorm_threads(d), parts = std::min<int>(d.T / 16, LAYERNORM_THREADS / threads);
    float *dg = d.device->partials, *db = dg + (int64_t)parts * d.C;
    LAUNCH(layernorm_backward_kernel, parts, threads, d.device, dx, dg, db, dy, x, stats, p.weight->value, residual,
           d.T, d.C);
    add_partials(p.weight->grad, dg, parts, d.C, d.device);
    add_partials(p.bias->grad, db, parts, d.C, d.device);
}

// ---------------------------------------------------------------------------------------------------------------------
// 18. Linear layers and GELU
//
// Matrix products are nine tenths of the arithmetic, and NVIDIA's cuBLASLt has a tuned kernel for each card and shape.

// Row-major, as stored.
struct Matrix {
    const floatX* data;
    int rows, columns;
    bool transposed;
};

static inline Matrix matrix(const floatX* data, int rows, int columns) { return {data, rows, columns, false}; }
static inline Matrix transposed(Matrix a) { return {a.data, a.rows, a.columns, true}; }
static inline cudaDataType_t type_of_size(size_t bytes) { return bytes == sizeof(float) ? CUDA_R_32F : CUDA_R_16BF; }

// One call of cuBLASLt, in its own terms.
struct Descriptors {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, out;
};

// Asking for a kernel takes longer than a small product does, so answers are kept. They hold for the exact shape only.
// We take cuBLASLt's first guess: timing its candidates would let the noise choose how a run is rounded.
static inline const cublasLtMatmulAlgo_t* algorithm_for(Product wanted, bool fp32, Descriptors* d, Device* device) {
    for (const Product* p = device->products; p < device->products + device->num_products; p++) {
        if (memcmp(p->shape, wanted.shape, sizeof wanted.shape) == 0) return &p->algorithm;
    }
    cublasLtMatmulPreferenceOpaque_t preference;
    uint64_t workspace = WORKSPACE_BYTES;
    // It may split a long sum in pieces. They must meet in fp32: in the workspace, or in an output of that type.
    uint32_t partial_sums = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE | (fp32 ? CUBLASLT_REDUCTION_SCHEME_INPLACE : 0);
    GPU(cublasLtMatmulPreferenceInit(&preference));
    GPU(cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, 8));
    GPU(cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &partial_sums,
                                             4));
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(device->cublas, &d->operation, &d->a, &d->b, &d->out,
                                                           &d->out, &preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0 || best.state != CUBLAS_STATUS_SUCCESS) {
        const int* s = wanted.shape;
        (void)fprintf(stderr,
                      "esm2: cuBLASLt %zu has no kernel for (%d, %d) and (%d, %d), kind %d %d %d %d: status %d; try "
                      "another version\n",
                      cublasLtGetVersion(), s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], (int)status);
        exit(1);
    }

    wanted.algorithm = best.algo;
    Product* grown = (Product*)realloc(device->products, sizeof(Product) * (device->num_products + 1));
    if (!grown) abort();
    device->products = grown;
    device->products[device->num_products] = wanted;
    return &device->products[device->num_products++].algorithm;
}

// out = a b + addend + bias, summed in fp32. The last two may be NULL, and `addend` may be `out`.
//
// cuBLASLt is column-major, so it sees each of our matrices as its transpose. Since (a b)^T = b^T a^T, handing it
// b and then a is all the translation that is needed.
template <typename Out>
static inline void matmul(Out* out, Matrix a, Matrix b, const Out* addend, const floatX* bias, Device* device) {
    int rows = a.transposed ? a.columns : a.rows, columns = b.transposed ? b.rows : b.columns;
    int32_t first = b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, second = a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    uint32_t epilogue = bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    Descriptors d;
    GPU(cublasLtMatmulDescInit(&d.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));  // in fp32 too: not the coarser TF32
    GPU(cublasLtMatmulDescSetAttribute(&d.operation, CUBLASLT_MATMUL_DESC_TRANSA, &first, sizeof first));
    GPU(cublasLtMatmulDescSetAttribute(&d.operation, CUBLASLT_MATMUL_DESC_TRANSB, &second, sizeof second));
    GPU(cublasLtMatmulDescSetAttribute(&d.operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue));
    if (bias) {
        GPU(cublasLtMatmulDescSetAttribute(&d.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof(void*)));
    }
    GPU(cublasLtMatrixLayoutInit(&d.a, type_of_size(sizeof(floatX)), b.columns, b.rows, b.columns));
    GPU(cublasLtMatrixLayoutInit(&d.b, type_of_size(sizeof(floatX)), a.columns, a.rows, a.columns));
    GPU(cublasLtMatrixLayoutInit(&d.out, type_of_size(sizeof(Out)), columns, rows, columns));

    Product product = {{a.rows, a.columns, b.rows, b.columns, first, second, (int)epilogue, (int)sizeof(Out)}, {}};
    float alpha = 1, beta = addend ? 1 : 0;
    GPU(cublasLtMatmul(device->cublas, &d.operation, &alpha, b.data, &d.a, a.data, &d.b, &beta, addend ? addend : out,
                       &d.out, out, &d.out, algorithm_for(product, sizeof(Out) == sizeof(float), &d, device),
                       device->workspace, WORKSPACE_BYTES, device->stream));
}

static inline Matrix weights_of(Layer p) { return matrix(p.weight->value, p.weight->rows, p.weight->columns); }

// y = x W^T + b + residual
static inline void linear_forward(floatX* y, const floatX* x, Layer p, const floatX* residual, Pass d) {
    Matrix W = weights_of(p);
    matmul(y, matrix(x, d.T, W.columns), transposed(W), residual, p.bias->value, d.device);
}

// dx = dy W,  dW += dy^T x
static inline void products_backward(floatX* dx, float* dW, const floatX* dy, const floatX* x, Matrix W, Pass d) {
    matmul<floatX>(dx, matrix(dy, d.T, W.rows), W, NULL, NULL, d.device);
    matmul<float>(dW, transposed(matrix(dy, d.T, W.rows)), matrix(x, d.T, W.columns), dW, NULL, d.device);
}

// db += the sum of dy over tokens. A lane owns N columns, and a warp walks down its share of the rows.
template <int N>
__global__ void __launch_bounds__(WARP* ROW_WARPS, 8)
    bias_backward_kernel(float* partials, const floatX* dy, int T, int width) {
    int column = (blockIdx.x * WARP + threadIdx.x) * N;
    Pack<N> sum = {};
    for (int64_t t = (blockIdx.y * ROW_WARPS + threadIdx.y) * 4; t < T && column < width;
         t += gridDim.y * ROW_WARPS * 4) {
        Pack<N> row[4];
        EACH(r, 4) row[r] = load<N>(dy + (t + r) * width + column);
        EACH_2D(r, 4, i, N) sum[i] += row[r][i];
    }
    write_partials(partials + (int64_t)blockIdx.y * width, sum, width);
}

// Rows of any other width than a multiple of 8 do not start on 16 bytes, and go a number at a time.
static inline dim3 column_grid(int width, Pass d) {
    return dim3(blocks_for(width, width % 8 == 0 ? WARP * 8 : WARP), std::min<int>(d.T / 16, COLUMN_PARTS));
}

static inline void bias_backward(float* db, const floatX* dy, int width, Pass d) {
    auto kernel = width % 8 == 0 ? bias_backward_kernel<8> : bias_backward_kernel<1>;
    dim3 grid = column_grid(width, d);
    LAUNCH(kernel, grid, ROW_BLOCK, d.device, d.device->partials, dy, d.T, width);
    add_partials(db, d.device->partials, (int)grid.y, width, d.device);
}

static inline void linear_backward(floatX* dx, const floatX* dy, const floatX* x, Layer p, Pass d) {
    bias_backward(p.bias->grad, dy, p.weight->rows, d);
    products_backward(dx, p.weight->grad, dy, x, weights_of(p), d);
}

// gelu(z) = z * cdf(z), with the standard normal's cdf. cuBLASLt can apply a GELU on its way out, but only the tanh
// approximation, which is off by up to 5e-4. This formula (Abramowitz and Stegun, 26.2.17) is as exact as a float,
// gives the pdf on the way, and has half the instructions of erff, so that arithmetic keeps up with memory.
struct Gaussian {
    float pdf, cdf;
};

__device__ inline Gaussian gaussian(float z) {
    float pdf = 0.39894228f * two_to_the(z * z * (-LOG2_E / 2)), t = reciprocal(1 + 0.2316419f * fabsf(z));
    float tail = pdf * t * (0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.8212560f + t * 1.3302744f))));
    return {pdf, z < 0 ? tail : 1 - tail};
}

__global__ static void gelu_forward_kernel(floatX* y, const floatX* z) {
    Pack<8> p = load<8>(z + thread_index() * 8);
    EACH(i, 8) p[i] *= gaussian(p[i]).cdf;
    store(y + thread_index() * 8, p);
}

static inline void linear_gelu_forward(floatX* y, floatX* z, const floatX* x, Layer p, Pass d) {
    linear_forward(z, x, p, NULL, d);
    int64_t packs = (int64_t)d.T * p.weight->rows / 8;
    int threads = packs % 256 == 0 ? 256 : WARP;  // T / 8 is a multiple of WARP
    LAUNCH(gelu_forward_kernel, blocks_for(packs, threads), threads, d.device, y, z);
}

// dz = dy * (cdf(z) + z * pdf(z)), in place. This is the widest tensor of all, so rather than read it again for the
// bias's gradient, we sum it here as bias_backward_kernel would.
template <int N>
__global__ void __launch_bounds__(WARP* ROW_WARPS, 8)
    gelu_backward_kernel(floatX* dy, float* partials, const floatX* z, int T, int width) {
    int column = (blockIdx.x * WARP + threadIdx.x) * N;
    Pack<N> sum = {};
    for (int64_t t = (blockIdx.y * ROW_WARPS + threadIdx.y) * 2; t < T && column < width;
         t += gridDim.y * ROW_WARPS * 2) {
        Pack<N> row[2], at[2];
        EACH(r, 2) row[r] = load<N>(dy + (t + r) * width + column), at[r] = load<N>(z + (t + r) * width + column);
        EACH(r, 2) {
            EACH(i, N) row[r][i] *= gaussian(at[r][i]).cdf + at[r][i] * gaussian(at[r][i]).pdf;
            EACH(i, N) sum[i] += row[r][i];
            store(dy + (t + r) * width + column, row[r]);
        }
    }
    write_partials(partials + (int64_t)blockIdx.y * width, sum, width);
}

static inline void linear_gelu_backward(floatX* dx, floatX* dy, const floatX* z, const floatX* x, Layer p, Pass d) {
    int width = p.weight->rows;
    auto kernel = width % 8 == 0 ? gelu_backward_kernel<8> : gelu_backward_kernel<1>;
    dim3 grid = column_grid(width, d);
    LAUNCH(kernel, grid, ROW_BLOCK, d.device, dy, d.device->partials, z, d.T, width);
    add_partials(p.bias->grad, d.device->partials, (int)grid.y, width, d.device);
    products_backward(dx, p.weight->grad, dy, x, weights_of(p), d);
}

// ---------------------------------------------------------------------------------------------------------------------
// 19. Attention, plain
//
// In each head, token i looks at every token j of its protein:
//   s[i][j] = q[i] . k[j] / sqrt(h)     p[i] = softmax(s[i])     y[i] = sum over j of p[i][j] * v[j]
// and backward, with D[i] = dy[i] . y[i]:
//   ds[i][j] = p[i][j] * (dy[i] . v[j] - D[i])
//   dq[i] = sum over j of ds[i][j] * k[j] / sqrt(h)
//   dk[j] = sum over i of ds[i][j] * q[i] / sqrt(h)     dv[j] = sum over i of p[i][j] * dy[i]
//
// p has n x n entries and is never stored. The forward pass keeps each row's logsumexp, from which any entry is
// exp(s[i][j] - logsumexp[i]) again. The backward pass is two kernels, one that owns queries and one that owns keys.
// Both compute p, which costs time, but then every sum has a single owner and a fixed order.

// What the kernels are given: all heads of all proteins.
struct Heads {
    const Work* work;
    int T, C, H, h;
    float scale;  // 1 / sqrt(h)
    floatX *qkv, *y;
    float *logsumexp, *dots;  // the second is D
    floatX *dqkv, *dy;        // in the backward pass
};

static inline Heads heads_of(const floatX* qkv, const floatX* y, const float* logsumexp, Pass d) {
    int h = d.C / d.H;
    return {d.device->work, d.T,  d.C, d.H, h, 1 / sqrtf((float)h), (floatX*)qkv, (floatX*)y, (float*)logsumexp,
            d.device->dots, NULL, NULL};
}

// A block's view of that: one head of one protein, whose first token is row 0, and a tile to own.
struct Head {
    floatX *q, *k, *v, *dq, *dk, *dv;  // rows are 3C apart
    floatX *y, *dy;                    // rows are C apart
    float *logsumexp, *dots;
    int start, length, h, C;
    float scale;
};

__device__ inline Head head_of_block(const Heads& all) {
    Work work = all.work[blockIdx.x / all.H];
    int head = blockIdx.x % all.H, C = all.C, h = all.h;
    int64_t narrow = (int64_t)work.first * C + head * h, wide = (int64_t)work.first * 3 * C + head * h;
    int64_t row = (int64_t)head * all.T + work.first;
    Head a;
    a.q = all.qkv + wide, a.k = a.q + C, a.v = a.k + C;
    a.dq = all.dqkv + wide, a.dk = a.dq + C, a.dv = a.dk + C;
    a.y = all.y + narrow, a.dy = all.dy + narrow;
    a.logsumexp = all.logsumexp + row, a.dots = all.dots + row;
    a.start = work.start, a.length = work.length, a.h = h, a.C = C, a.scale = all.scale;
    return a;
}

// In the plain kernels a token belongs to a group of lanes, each with 8 of its channels. A block has TILE threads, so
// a tile takes as many blocks (gridDim.y) as a group has lanes.
struct Owner {
    int64_t token;  // past the protein's end, its last token again: the whole warp has to join in the sums
    int c;          // the first of this lane's channels
    bool reads, writes;
    __device__ explicit Owner(const Head& a) {
        int thread = blockIdx.y * TILE + threadIdx.x, wanted = a.start + thread / gridDim.y;
        token = min(wanted, a.length - 1), c = thread % gridDim.y * 8;
        reads = c < a.h, writes = reads && wanted < a.length;
    }
    __device__ Pack<8> read(const floatX* rows, int64_t row, int stride) const {
        return load_if(reads, rows + row * stride + c);
    }
    __device__ void write(floatX* rows, int stride, Pack<8> p, float scale) const {
        EACH(i, 8) p[i] *= scale;
        if (writes) store(rows + token * stride + c, p);
    }
};

__device__ inline float dot(Pack<8> a, Pack<8> b) {
    float sum = 0;
    EACH(i, 8) sum += a[i] * b[i];
    return group_sum(sum, gridDim.y);
}

// The softmax subtracts a row's largest score, which is not known until the row's end. So we subtract the largest so
// far, and when a larger one turns up, shrink what has been summed to match.
__global__ static void plain_attention_forward_kernel(Heads all) {
    Head a = head_of_block(all);
    Owner me(a);
    Pack<8> q = me.read(a.q, me.token, 3 * a.C), y = {};
    float largest = -INFINITY, sum = 0, lost = 0;
    for (int j = 0; j < a.length; j++) {
        float s = a.scale * dot(q, me.read(a.k, j, 3 * a.C));
        float shrink = __expf(fminf(largest - s, 0));
        largest = fmaxf(largest, s);
        float p = __expf(s - largest), before = sum * shrink;
        sum = before + p;
        lost = lost * shrink + (p - (sum - before));  // beside one large weight, a thousand small ones round away
        Pack<8> v = me.read(a.v, j, 3 * a.C);
        EACH(i, 8) y[i] = y[i] * shrink + p * v[i];
    }
    me.write(a.y, a.C, y, 1 / (sum + lost));
    if (me.writes && me.c == 0) a.logsumexp[me.token] = largest + logf(sum + lost);
}

// dq, and D for the next kernel
__global__ static void plain_attention_queries_kernel(Heads all) {
    Head a = head_of_block(all);
    Owner me(a);
    Pack<8> q = me.read(a.q, me.token, 3 * a.C), dy = me.read(a.dy, me.token, a.C), dq = {};
    float D = dot(dy, me.read(a.y, me.token, a.C)), logsumexp = a.logsumexp[me.token];
    for (int j = 0; j < a.length; j++) {
        Pack<8> k = me.read(a.k, j, 3 * a.C);
        float p = __expf(a.scale * dot(q, k) - logsumexp), ds = p * (dot(dy, me.read(a.v, j, 3 * a.C)) - D);
        EACH(c, 8) dq[c] += ds * k[c];
    }
    me.write(a.dq, 3 * a.C, dq, a.scale);
    if (me.writes && me.c == 0) a.dots[me.token] = D;
}

// dk and dv
__global__ static void plain_attention_keys_kernel(Heads all) {
    Head a = head_of_block(all);
    Owner me(a);
    Pack<8> k = me.read(a.k, me.token, 3 * a.C), v = me.read(a.v, me.token, 3 * a.C), dk = {}, dv = {};
    for (int i = 0; i < a.length; i++) {
        Pack<8> q = me.read(a.q, i, 3 * a.C), dy = me.read(a.dy, i, a.C);
        float p = __expf(a.scale * dot(q, k) - a.logsumexp[i]), ds = p * (dot(dy, v) - a.dots[i]);
        EACH(c, 8) dk[c] += ds * q[c], dv[c] += p * dy[c];
    }
    me.write(a.dk, 3 * a.C, dk, a.scale);
    me.write(a.dv, 3 * a.C, dv, 1);
}

// ---------------------------------------------------------------------------------------------------------------------
// 20. Attention, fused
//
// The same three kernels on tensor cores, after FlashAttention-2 (Dao, 2023). Where those above walk over the other
// tokens one at a time, these walk over tiles of 64, and every dot product becomes a small matrix product.
//
// A block owns a tile, and each of its 4 warps owns 16 of the tile's tokens, so warps never exchange results. The
// tiles that they walk over pass through shared memory, one being fetched while the other is used. Scores and
// probabilities never leave the registers. HS is the head size rounded up to 16, 32, 64 or 128, with zeros.

#ifdef ESM2_BF16
enum { FUSED_THREADS = TILE / 16 * WARP };

__device__ inline unsigned lane_id() { return threadIdx.x % WARP; }
__device__ inline unsigned first_row_of_warp() { return threadIdx.x / WARP * 16; }
__device__ inline uint32_t shared_address(const void* p) { return (uint32_t)__cvta_generic_to_shared(p); }

// 64 rows of HS numbers in shared memory, in chunks of 8.
//
// Shared memory serves 8 chunks at once if they lie in different banks, that is, differ in their number modulo 8.
// Tensor cores want the same chunk of 8 rows, which laid out plainly would share a bank. So each row keeps its chunks
// in another order: a swizzle.
template <int HS>
struct Tile {
    static constexpr unsigned CHUNKS = HS / 8, ORDERS = CHUNKS < 8 ? CHUNKS : 8;
    uint4 chunks[TILE * CHUNKS];
    __device__ uint4* at(unsigned row, unsigned chunk) {
        return &chunks[row * CHUNKS + (chunk ^ (row * ORDERS / 8 % ORDERS))];
    }
};

// Starts a copy from global to shared memory that passes through no register. Unless `inside`, it reads nothing
// and writes zeros.
template <int BYTES>
__device__ inline void copy_async(void* to, const void* from, bool inside) {
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                     "r"(inside ? 16 : 0)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
                     "r"(inside ? 4 : 0)
                     : "memory");
    }
}

// Waits for this thread's copies, and then for the other threads. It also tells us that all of them have finished
// with the tiles of the round before, so those can be fetched into again.
__device__ inline void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// The block starts to fetch the head's rows from `first` on. Those past the protein's end become zeros.
template <int HS>
__device__ inline void fetch(Tile<HS>& tile, const floatX* rows, int stride, int first, const Head& a) {
    constexpr int CHUNKS = HS / 8, ROWS_AT_ONCE = FUSED_THREADS / CHUNKS;
    int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
    int available = chunk * 8 < a.h ? a.length - first - row : 0;
    const floatX* from = rows + (int64_t)(first + row) * stride + chunk * 8;
    EACH(i, TILE / ROWS_AT_ONCE) {
        copy_async<16>(tile.at(row + i * ROWS_AT_ONCE, chunk), from, i * ROWS_AT_ONCE < available);
        from += ROWS_AT_ONCE * stride;
    }
}

template <int HS>
__device__ inline void fetch_keys(Tile<HS>& k, Tile<HS>& v, int first, const Head& a) {
    fetch(k, a.k, 3 * a.C, first, a);
    fetch(v, a.v, 3 * a.C, first, a);
}

// A tensor core multiplies a 16 x 16 matrix by a 16 x 8 one, all spread over the registers of a warp. Every matrix is
// made of 8 x 8 squares, and of each square lane l holds two neighbours: row l / 4, columns 2 * (l % 4) and the next.

// 16 rows of HS bf16: for each 16 columns, the squares top left, bottom left, top right and bottom right.
template <int HS>
struct Rows {
    uint32_t at[HS / 16][4];
};

// 16 rows of N floats. at[j][r][i] is row l / 4 + 8 * r, column 8 * j + 2 * (l % 4) + i. So a lane sees two rows,
// and a row is spread over a group of 4 lanes.
template <int N>
struct Sums {
    float at[N / 8][2][2];
};
#define EACH_ENTRY(j, r, i, N) \
    EACH_2D(j, (N) / 8, r, 2)  \
        EACH(i, 2)

// c += a b
__device__ inline void mma(float (&c)[2][2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, "
        "%2, %3};"
        : "+f"(c[0][0]), "+f"(c[0][1]), "+f"(c[1][0]), "+f"(c[1][1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four squares, as they are or transposed. Lanes 8i to 8i + 7 point at the rows of square i.
template <bool TRANSPOSE>
__device__ inline void load_squares(uint32_t (&r)[4], const uint4* row) {
    if constexpr (TRANSPOSE) {  // NOLINT(bugprone-branch-clone)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(row))
                     : "memory");
    }
}

template <int HS>
__device__ inline Rows<HS> rows_of_warp(Tile<HS>& tile) {
    Rows<HS> rows;
    EACH(k, HS / 16)
        load_squares<false>(rows.at[k], tile.at(first_row_of_warp() + lane_id() % 16, 2 * k + lane_id() / 16));
    return rows;
}

// The dot products of our 16 rows with N rows of the tile, from `first` on: rows tile^T.
template <int N, int HS>
__device__ inline Sums<N> dots_with(const Rows<HS>& rows, Tile<HS>& tile, unsigned first) {
    Sums<N> s = {};
    EACH_2D(k, HS / 16, j, N / 16) {
        uint32_t b[4];
        load_squares<false>(b, tile.at(first + 16 * j + lane_id() / 16 * 8 + lane_id() % 8, 2 * k + lane_id() / 8 % 2));
        mma(s.at[2 * j], rows.at[k], b[0], b[1]);
        mma(s.at[2 * j + 1], rows.at[k], b[2], b[3]);
    }
    return s;
}

// out += weights tile, over N rows of the tile from `first` on. The result of one product already lies in the lanes
// where the next wants its input, so it only has to be rounded. That is what makes the fusion cheap.
template <int N, int HS>
__device__ inline void add_weighted(Sums<HS>& out, const Sums<N>& weights, Tile<HS>& tile, unsigned first) {
    EACH(k, N / 16) {
        uint32_t a[4], b[4];
        EACH(square, 4) {
            const float* two = weights.at[2 * k + square / 2][square % 2];
            a[square] = pair_of(two[0], two[1]);
        }
        EACH(j, HS / 16) {
            load_squares<true>(b, tile.at(first + 16 * k + lane_id() % 16, 2 * j + lane_id() / 16));
            mma(out.at[2 * j], a, b[0], b[1]);
            mma(out.at[2 * j + 1], a, b[2], b[3]);
        }
    }
}

// Writes the warp's 16 rows, times `scale`. They go by way of its rows of a tile that it no longer needs, from where
// whole rows can be written instead of 4-byte scraps.
template <int HS>
__device__ inline void write_rows(floatX* rows, int stride, const Sums<HS>& s, float scale, Tile<HS>& tile,
                                  const Head& a) {
    constexpr int CHUNKS = HS / 8;
    __syncwarp();
    EACH_2D(j, CHUNKS, r, 2) {
        uint32_t* chunk = (uint32_t*)tile.at(first_row_of_warp() + lane_id() / 4 + 8 * r, j);
        chunk[lane_id() % 4] = pair_of(s.at[j][r][0] * scale, s.at[j][r][1] * scale);
    }
    __syncwarp();
    EACH(i, 16 * CHUNKS / WARP) {
        int row = first_row_of_warp() + (i * WARP + lane_id()) / CHUNKS, chunk = lane_id() % CHUNKS;
        uint4* to = (uint4*)(rows + (int64_t)(a.start + row) * stride) + chunk;
        if (a.start + row < a.length && chunk * 8 < a.h) *to = *tile.at(row, chunk);
    }
}

// p again, from a dot product and its row's logsumexp. The limit of 1 is for the zero rows past a protein's end. They
// score 0, and if the real scores are all near -120 that would make p infinite, and its product with those zeros NaN.
__device__ inline float probability(float dot_product, float logsumexp, const Head& a) {
    return two_to_the(fminf(dot_product * (a.scale * LOG2_E) - logsumexp * LOG2_E, 0));
}

// The token in this lane's upper or lower row.
__device__ inline int token_of_lane(int r, const Head& a) {
    return a.start + first_row_of_warp() + lane_id() / 4 + 8 * r;
}
__device__ inline bool warp_has_tokens(const Head& a) { return a.start + (int)first_row_of_warp() < a.length; }

// The blocks that a multiprocessor should hold at once, so that one computes while another waits. It caps the
// registers.
template <int HS>
constexpr int RESIDENT = HS < 64 ? 4 : (HS == 64 ? 3 : 2);

template <typename Layout>
__device__ inline Layout& shared_memory() {
    extern __shared__ uint4 dynamic_shared[];
    return *(Layout*)dynamic_shared;
}

template <int HS>
struct ForwardTiles {
    Tile<HS> q, k[2], v[2];
};

// For each tile of keys: s = q k^T, the running softmax of plain_attention_forward_kernel, and y += p v. The tiles in
// use are those of buffer b.
template <int HS>
__global__ void __launch_bounds__(FUSED_THREADS, RESIDENT<HS>) fused_attention_forward_kernel(Heads all) {
    auto& tiles = shared_memory<ForwardTiles<HS>>();
    Head a = head_of_block(all);
    fetch(tiles.q, a.q, 3 * a.C, a.start, a);
    fetch_keys(tiles.k[0], tiles.v[0], 0, a);
    await_copies();
    Rows<HS> q = rows_of_warp(tiles.q);

    Sums<HS> y = {};
    float largest[2] = {-INFINITY, -INFINITY}, sum[2] = {0, 0}, scale = a.scale * LOG2_E;
    for (int first = 0, b = 0; first < a.length; first += TILE, b ^= 1) {
        await_copies();
        if (first + TILE < a.length) fetch_keys(tiles.k[b ^ 1], tiles.v[b ^ 1], first + TILE, a);
        if (!warp_has_tokens(a)) continue;

        Sums<TILE> s = dots_with<TILE>(q, tiles.k[b], 0);
        if (first + TILE > a.length) {
            int keys = a.length - first - 2 * (int)(lane_id() % 4);
            EACH_ENTRY(j, r, i, TILE) s.at[j][r][i] = 8 * j + i < keys ? s.at[j][r][i] : -INFINITY;
        }
        EACH(r, 2) {
            float before = largest[r];
            EACH_2D(j, TILE / 8, i, 2) largest[r] = fmaxf(largest[r], s.at[j][r][i]);
            largest[r] = group_max(largest[r], 4);
            float shrink = two_to_the((before - largest[r]) * scale);
            sum[r] *= shrink;
            EACH_2D(j, HS / 8, i, 2) y.at[j][r][i] *= shrink;
        }
        EACH_ENTRY(j, r, i, TILE) {
            s.at[j][r][i] = two_to_the((s.at[j][r][i] - largest[r]) * scale);
            sum[r] += s.at[j][r][i];
        }
        add_weighted(y, s, tiles.v[b], 0);
    }

    if (!warp_has_tokens(a)) return;
    EACH(r, 2) {
        float denominator = group_sum(sum[r], 4), share = reciprocal(denominator);
        EACH_2D(j, HS / 8, i, 2) y.at[j][r][i] *= share;
        int token = token_of_lane(r, a);
        if (lane_id() % 4 == 0 && token < a.length) a.logsumexp[token] = largest[r] * a.scale + __logf(denominator);
    }
    write_rows(a.y, a.C, y, 1, tiles.q, a);
}

// The backward kernels hold more in registers, so they take a tile in slices.
enum { SLICE = 32 };

template <int HS>
struct QueryTiles {
    Tile<HS> q, dy, k[2], v[2];
};

// D = dy . y, and then for each slice of keys: ds = p * (dy v^T - D), dq += ds k
template <int HS>
__global__ void __launch_bounds__(FUSED_THREADS, RESIDENT<HS>) fused_attention_queries_kernel(Heads all) {
    auto& tiles = shared_memory<QueryTiles<HS>>();
    Head a = head_of_block(all);
    fetch(tiles.q, a.q, 3 * a.C, a.start, a);
    fetch(tiles.dy, a.dy, a.C, a.start, a);
    fetch(tiles.v[1], a.y, a.C, a.start, a);  // borrowed until the loop begins
    fetch_keys(tiles.k[0], tiles.v[0], 0, a);
    await_copies();
    Rows<HS> q = rows_of_warp(tiles.q), dy = rows_of_warp(tiles.dy), y = rows_of_warp(tiles.v[1]);

    float dots[2] = {0, 0}, logsumexp[2];
    EACH_2D(k, HS / 16, square, 4) {
        uint32_t left = dy.at[k][square], right = y.at[k][square];
        dots[square % 2] += first_of(left) * first_of(right) + second_of(left) * second_of(right);
    }
    EACH(r, 2) {
        int token = token_of_lane(r, a);
        dots[r] = group_sum(dots[r], 4);
        logsumexp[r] = token < a.length ? a.logsumexp[token] : 0;
        if (lane_id() % 4 == 0 && token < a.length) a.dots[token] = dots[r];
    }

    Sums<HS> dq = {};
    for (int first = 0, b = 0; first < a.length; first += TILE, b ^= 1) {
        await_copies();
        if (first + TILE < a.length) fetch_keys(tiles.k[b ^ 1], tiles.v[b ^ 1], first + TILE, a);
        EACH(slice, TILE / SLICE) {
            int row = slice * SLICE;
            if (first + row >= a.length || !warp_has_tokens(a)) break;
            auto s = dots_with<SLICE>(q, tiles.k[b], row), ds = dots_with<SLICE>(dy, tiles.v[b], row);
            EACH_ENTRY(j, r, i, SLICE) {
                ds.at[j][r][i] = probability(s.at[j][r][i], logsumexp[r], a) * (ds.at[j][r][i] - dots[r]);
            }
            add_weighted(dq, ds, tiles.k[b], row);
        }
    }
    write_rows(a.dq, 3 * a.C, dq, a.scale, tiles.q, a);
}

template <int HS>
struct KeyTiles {
    Tile<HS> k, v, q[2], dy[2];
    float logsumexp[2][TILE], dots[2][TILE];
};

// For each slice of queries: dv += p^T dy, dk += ds^T q. Here our rows are keys, so the scores come out transposed
// already, with a column to each query.
template <int HS>
__global__ void __launch_bounds__(FUSED_THREADS, RESIDENT<HS>) fused_attention_keys_kernel(Heads all) {
    auto& tiles = shared_memory<KeyTiles<HS>>();
    Head a = head_of_block(all);
    auto fetch_queries = [&](int first, int b) {
        fetch(tiles.q[b], a.q, 3 * a.C, first, a), fetch(tiles.dy[b], a.dy, a.C, first, a);
        int i = threadIdx.x % TILE, token = first + i;
        bool upper = threadIdx.x < TILE;  // half of the threads fetch each
        copy_async<4>(upper ? &tiles.logsumexp[b][i] : &tiles.dots[b][i], (upper ? a.logsumexp : a.dots) + token,
                      token < a.length);
    };
    fetch(tiles.k, a.k, 3 * a.C, a.start, a);
    fetch(tiles.v, a.v, 3 * a.C, a.start, a);
    fetch_queries(0, 0);
    await_copies();
    Rows<HS> k = rows_of_warp(tiles.k), v = rows_of_warp(tiles.v);

    Sums<HS> dk = {}, dv = {};
    for (int first = 0, b = 0; first < a.length; first += TILE, b ^= 1) {
        await_copies();
        if (first + TILE < a.length) fetch_queries(first + TILE, b ^ 1);
        EACH(slice, TILE / SLICE) {
            int row = slice * SLICE, column = row + 2 * (int)(lane_id() % 4);
            if (first + row >= a.length || !warp_has_tokens(a)) break;
            bool kept = HS <= 64;  // or the registers do not reach, and our own rows are read again each time
            auto p = dots_with<SLICE>(kept ? k : rows_of_warp(tiles.k), tiles.q[b], row);
            auto ds = dots_with<SLICE>(kept ? v : rows_of_warp(tiles.v), tiles.dy[b], row);
            EACH_ENTRY(j, r, i, SLICE) {
                p.at[j][r][i] = probability(p.at[j][r][i], tiles.logsumexp[b][column + 8 * j + i], a);
                ds.at[j][r][i] = p.at[j][r][i] * (ds.at[j][r][i] - tiles.dots[b][column + 8 * j + i]);
            }
            add_weighted(dv, p, tiles.dy[b], row);
            add_weighted(dk, ds, tiles.q[b], row);
        }
    }
    write_rows(a.dk, 3 * a.C, dk, a.scale, tiles.k, a);
    write_rows(a.dv, 3 * a.C, dv, 1, tiles.v, a);
}
#endif

// Either kind is launched with a block, or a column of blocks, for each head of each entry of the work list.
struct AttentionKernel {
    void (*function)(Heads);
    int threads, blocks;
    size_t shared_bytes;
};
struct AttentionKernels {
    AttentionKernel forward, queries, keys;
};

#ifdef ESM2_BF16
template <int HS>
static inline AttentionKernels fused_kernels() {
    static_assert(sizeof(KeyTiles<HS>) <= 99 << 10, "the most that a block can have on a consumer card");
    return {{fused_attention_forward_kernel<HS>, FUSED_THREADS, 1, sizeof(ForwardTiles<HS>)},
            {fused_attention_queries_kernel<HS>, FUSED_THREADS, 1, sizeof(QueryTiles<HS>)},
            {fused_attention_keys_kernel<HS>, FUSED_THREADS, 1, sizeof(KeyTiles<HS>)}};
}
#endif

static inline AttentionKernels attention_kernels(Pass d) {
    int h = d.C / d.H, lanes = 1;
#ifdef ESM2_BF16
    if (d.device->attention == ATTENTION_FUSED) {
        return h <= 16   ? fused_kernels<16>()
               : h <= 32 ? fused_kernels<32>()
               : h <= 64 ? fused_kernels<64>()
                         : fused_kernels<128>();
    }
#endif
    while (lanes * 8 < h) lanes *= 2;
    return {{plain_attention_forward_kernel, TILE, lanes, 0},
            {plain_attention_queries_kernel, TILE, lanes, 0},
            {plain_attention_keys_kernel, TILE, lanes, 0}};
}

static inline void launch_attention(AttentionKernel kernel, Heads all, Device* device) {
    // More than 48 KiB of shared memory has to be asked for.
    GPU(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)kernel.shared_bytes));
    dim3 grid(device->num_work * all.H, kernel.blocks);
    kernel.function<<<grid, kernel.threads, kernel.shared_bytes, device->stream>>>(all);
    LAUNCHED();
}

static inline void attention_forward(floatX* y, real* logsumexp, const floatX* qkv, Pass d) {
    launch_attention(attention_kernels(d).forward, heads_of(qkv, y, logsumexp, d), d.device);
}

static inline void attention_backward(floatX* dqkv, const floatX* dy, const floatX* y, const real* logsumexp,
                                      const floatX* qkv, Pass d) {
    Heads all = heads_of(qkv, y, logsumexp, d);
    all.dqkv = dqkv, all.dy = (floatX*)dy;
    launch_attention(attention_kernels(d).queries, all, d.device);  // also leaves D for the next
    launch_attention(attention_kernels(d).keys, all, d.device);
}

// ---------------------------------------------------------------------------------------------------------------------
// 21. The loss
//
// Logits are fp32: bf16 would round a logit near 10 by up to 0.03, and a probability by 3%.

static inline Matrix padded_weights_of(Layer p) { return matrix(p.weight->value, VOCAB_PADDED, p.weight->columns); }

__global__ static void decoder_bias_kernel(float* logits, const floatX* bias) {
    store(logits + thread_index() * 4, load<4>(bias + threadIdx.x * 4 % VOCAB_PADDED));
}

// cuBLASLt wants a bias of its output's type, and ours is floatX. So the logits start as the bias.
static inline void decoder_forward(real* logits, const floatX* x, Layer p, Pass d) {
    int packs = d.T * VOCAB_PADDED / 4;
    LAUNCH(decoder_bias_kernel, packs / 256, 256, d.device, logits, p.bias->value);
    matmul<float>(logits, matrix(x, d.T, d.C), transposed(padded_weights_of(p)), logits, NULL, d.device);
}

// As for any linear layer. dW is the embedding's gradient, to which embedding_backward will add its own.
static inline void decoder_backward(floatX* dx, const floatX* dlogits, const floatX* x, Layer p, Pass d) {
    bias_backward(p.bias->grad, dlogits, VOCAB_PADDED, d);
    products_backward(dx, p.weight->grad, dlogits, x, padded_weights_of(p), d);
}

// A row of logits belongs to 16 lanes, with 4 each. Only the first VOCAB exist, and only the first M rows have a label.
enum { LOSS_LANES = VOCAB_PADDED / 4, LOSS_ROWS = 16, LOSS_THREADS = LOSS_ROWS * LOSS_LANES };

// This lane's share of
//   loss = -log(softmax(logits)[label])     dlogits = softmax(logits), less 1 at the label
struct CrossEntropy {
    Pack<1> loss;
    Pack<4> dlogits;
};

__device__ inline CrossEntropy cross_entropy(const float* logits, const Batch& b) {
    int64_t row = thread_index() / LOSS_LANES;
    int first = threadIdx.x % LOSS_LANES * 4, label = row < b.M ? b.labels[row] : (int)NO_TARGET;
    Pack<4> x = load<4>(logits + thread_index() * 4), e;
    float largest = -INFINITY;
    EACH(i, 4) largest = first + i < VOCAB ? fmaxf(largest, x[i]) : largest;
    largest = group_max(largest, LOSS_LANES);
    EACH(i, 4) e[i] = first + i < VOCAB ? expf(x[i] - largest) : 0;
    float sum = group_sum((e[0] + e[1]) + (e[2] + e[3]), LOSS_LANES);
    CrossEntropy out = {};
    EACH(i, 4) {
        float truth = first + i == label;
        out.loss[0] += truth * (logf(sum) - (x[i] - largest));
        out.dlogits[i] = row < b.M ? e[i] / sum - truth : 0;
    }
    return out;
}

__global__ static void loss_forward_kernel(float* partials, const float* logits, Batch b) {
    Pack<1> loss = block_sum(cross_entropy(logits, b).loss);
    if (threadIdx.x == 0) partials[blockIdx.x] = loss[0];
}

__global__ static void loss_backward_kernel(floatX* dlogits, const float* logits, Batch b) {
    store(dlogits + thread_index() * 4, cross_entropy(logits, b).dlogits);
}

static inline void loss_forward(double* sum, const real* logits, Pass d) {
    LAUNCH(loss_forward_kernel, d.T / LOSS_ROWS, LOSS_THREADS, d.device, d.device->partials, logits, *d.batch);
    LAUNCH(total_kernel, 1, WARP, d.device, sum, d.device->partials, d.T / LOSS_ROWS, /*add=*/true);
}

static inline void loss_backward(floatX* dlogits, const real* logits, Pass d) {
    LAUNCH(loss_backward_kernel, d.T / LOSS_ROWS, LOSS_THREADS, d.device, dlogits, logits, *d.batch);
}

// ---------------------------------------------------------------------------------------------------------------------
// 22. Weights and AdamW

__global__ static void fill_normal_kernel(float* x, int64_t first, int64_t n, double mean, double std, uint64_t key) {
    if (thread_index() < n) x[thread_index()] = (float)(mean + std * random_normal(key, first + thread_index()));
}

static inline void fill_normal(real* x, int64_t first, int64_t n, double mean, double std, uint64_t key,
                               Device* device) {
    LAUNCH(fill_normal_kernel, blocks_for(n, 256), 256, device, x, first, n, mean, std, key);
}

__global__ static void round_weights_kernel(floatX* values, const float* w, int64_t n) {
    if (thread_index() < n) values[thread_index()] = (floatX)w[thread_index()];
}

static inline void round_weights(floatX* values, const real* w, int64_t n, Device* device) {
    if (n == 0 || (const void*)values == w) return;
    LAUNCH(round_weights_kernel, blocks_for(n, 256), 256, device, values, w, n);
}

// The next two take 4 numbers at a time. Every tensor is followed by zeros up to a multiple of that, which stay zero.
__global__ static void sum_of_squares_kernel(float* partials, const float* x, int64_t n) {
    Pack<1> sum = {};
#pragma unroll 4
    for (int64_t at = thread_index() * 4; at < n; at += (int64_t)gridDim.x * blockDim.x * 4) {
        Pack<4> p = load<4>(x + at);
        sum[0] += (p[0] * p[0] + p[1] * p[1]) + (p[2] * p[2] + p[3] * p[3]);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum[0];
}

static inline void sum_of_squares(double* sum, const real* x, int64_t n, Device* device) {
    int parts = std::min<int>(blocks_for(n, 256 * 4 * 4), SQUARES_PARTS);
    LAUNCH(sum_of_squares_kernel, parts, 256, device, device->partials, x, n);
    LAUNCH(total_kernel, 1, WARP, device, sum, device->partials, parts, /*add=*/false);
}

// m and v are running means of the gradient and of its square, and the step is m / sqrt(v). Scaling the gradient,
// the update and rounding the new weight are one pass over memory.
__global__ static void adamw_kernel(floatX* values, float* weights, float* moment1, float* moment2, const float* grad,
                                    int64_t n, AdamStep s) {
    int64_t at = thread_index() * 4;
    if (at >= n) return;
    Pack<4> w = load<4>(weights + at), m = load<4>(moment1 + at), v = load<4>(moment2 + at), g = load<4>(grad + at);
    EACH(i, 4) {
        g[i] *= s.grad_scale;
        m[i] = s.beta1 * m[i] + (1 - s.beta1) * g[i];
        v[i] = s.beta2 * v[i] + (1 - s.beta2) * g[i] * g[i];
        float step = m[i] * s.correction1 / (sqrtf(v[i] * s.correction2) + s.eps);
        w[i] -= s.lr * (step + s.weight_decay * w[i]);
    }
    store(moment1 + at, m);
    store(moment2 + at, v);
    store(weights + at, w);
    if ((void*)values != weights) store(values + at, w);
}

static inline void adamw_step(floatX* values, real* w, real* m, real* v, const real* g, int64_t n, AdamStep s,
                              Device* device) {
    LAUNCH(adamw_kernel, blocks_for(n, 256 * 4), 256, device, values, w, m, v, g, n, s);
}

// ---------------------------------------------------------------------------------------------------------------------
// 23. Between GPUs
//
// NCCL's collectives are kernels on a stream like any other, which talk to their twins on the other GPUs.

#ifdef ESM2_NCCL
#include <nccl.h>
static inline const char* failure_of(ncclResult_t e) { return e == ncclSuccess ? NULL : ncclGetErrorString(e); }

// Streams are not ordered with each other, so it takes an event each way: the sum must wait for the gradient, and
// later the update for the sum. It is made in fp32, since bf16 would be rounded anew at every GPU on the way.
static inline void reduce_start(real* x, int64_t n, int shards, Device* device) {
    GPU(cudaEventRecord(device->produced, device->stream));
    GPU(cudaStreamWaitEvent(device->reductions, device->produced));
    if (shards == 1) {
        GPU(ncclAllReduce(x, x, n, ncclFloat, ncclSum, (ncclComm_t)device->team.link, device->reductions));
    } else {
        GPU(ncclReduceScatter(x, x + n / shards * device->team.rank, n / shards, ncclFloat, ncclSum,
                              (ncclComm_t)device->team.link, device->reductions));
    }
}

static inline void reduce_finish(Device* device) {
    GPU(cudaEventRecord(device->reduced, device->reductions));
    GPU(cudaStreamWaitEvent(device->stream, device->reduced));
}

static inline void gather_shards(floatX* x, int64_t n, Device* device) {
    Team team = device->team;
    GPU(ncclAllGather(x + n / team.ranks * team.rank, x, n / team.ranks, BF16 ? ncclBfloat16 : ncclFloat,
                      (ncclComm_t)team.link, device->stream));
}

static inline void sum_over_ranks(double* total, const double* own, int n, Device* device) {
    GPU(ncclAllReduce(own, total, n, ncclDouble, ncclSum, (ncclComm_t)device->team.link, device->stream));
}

#else
static inline void no_nccl(void) { gpu_check("build with -DESM2_NCCL", "a team of several GPUs", __FILE__, __LINE__); }
static inline void reduce_start(real*, int64_t, int, Device*) { no_nccl(); }
static inline void reduce_finish(Device*) { no_nccl(); }
static inline void gather_shards(floatX*, int64_t, Device*) { no_nccl(); }
static inline void sum_over_ranks(double*, const double*, int, Device*) { no_nccl(); }
#endif  // ESM2_NCCL

#endif  // __CUDACC__
#endif
