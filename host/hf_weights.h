// A model's tensors under their Hugging Face names, and reading them from safetensors files.
#ifndef HOST_HF_WEIGHTS_H
#define HOST_HF_WEIGHTS_H

#include "hf_config.h"

#define HF_FREQUENCIES "rotary_embeddings.inv_freq"

enum { COPY_FLOATS = 1 << 18 };  // tensors pass through a buffer of this size, however large they are

// A tensor as transformers sees it, and where it lies in our flat arrays.
typedef struct {
    char name[96];  // an empty name ends a list
    char nvidia_name[96];
    int rows, columns;
    int first_row;  // their tensor has so many unused rows before ours
    int third;      // 0, 1 or 2 for a query, key or value, and otherwise -1
    int64_t offset, count;
} HfTensor;

static const struct {
    const char *ours, *theirs, *nvidia;  // "weight" or "bias" follows
} HF_NAMES[] = {
    {"embedding", "esm.embeddings.word_embeddings.", "esm.embeddings.word_embeddings."},
    {"positions", "esm.embeddings.position_embeddings.", ""},
    {"ln1", "attention.LayerNorm.", "self_attention.layernorm_qkv.layer_norm_"},
    {"qkv", "attention.self.query.", "self_attention.layernorm_qkv."},  // one tensor of ours, three of theirs
    {"qkv", "attention.self.key.", "self_attention.layernorm_qkv."},
    {"qkv", "attention.self.value.", "self_attention.layernorm_qkv."},
    {"proj", "attention.output.dense.", "self_attention.proj."},
    {"ln2", "LayerNorm.", "layernorm_mlp.layer_norm_"},
    {"up", "intermediate.dense.", "layernorm_mlp.fc1_"},
    {"down", "output.dense.", "layernorm_mlp.fc2_"},
    {"final_ln", "esm.encoder.emb_layer_norm_after.", "esm.encoder.emb_layer_norm_after."},
    {"dense", "lm_head.dense.", "lm_head.dense."},
    {"head_ln", "lm_head.layer_norm.", "lm_head.decoder.layer_norm_"},
    {"decoder", "lm_head.", "lm_head."},
};

// The caller frees the list.
static inline HfTensor* hf_tensors(const Params* params) {
    HfTensor *list = NEW(HfTensor, 3 * params->num_tensors), *next = list;
    for (const Tensor* t = params->tensors; t < params->tensors + params->num_tensors; t++) {
        int pieces = strcmp(t->name, "qkv") == 0 ? 3 : 1, piece = 0;
        Phrase block = phrase("esm.encoder.layer.%d.", t->block), blocks = phrase("esm.encoder.layers.%d.", t->block);
        if (t->block < 0) block.s[0] = blocks.s[0] = '\0';
        for (size_t i = 0; i < sizeof HF_NAMES / sizeof *HF_NAMES; i++) {
            if (strcmp(HF_NAMES[i].ours, t->name) != 0) continue;
            (void)snprintf(next->name, sizeof next->name, "%.24s%.48s%.8s", block.s, HF_NAMES[i].theirs, t->role);
            (void)snprintf(next->nvidia_name, sizeof next->name, "%.24s%.48s%.8s", blocks.s, HF_NAMES[i].nvidia,
                           t->role);
            next->rows = t->rows / pieces;
            next->columns = t->columns;
            next->first_row = strcmp(t->name, "positions") == 0 ? (int)HF_FIRST_POSITION : 0;
            next->third = pieces == 3 ? piece : -1;
            next->count = t->count / pieces;
            next->offset = t->offset + piece++ * next->count;
            next++;
        }
    }
    return list;
}

static inline int64_t hf_unused_count(const HfTensor* t) { return (int64_t)t->first_row * t->columns; }

static inline int64_t copy_count(int64_t done, int64_t count) {
    return count - done < COPY_FLOATS ? count - done : (int64_t)COPY_FLOATS;
}

// What this rank reads or writes of a tensor: its shard, or if all hold everything, what lies in its equal share of
// the flat array.
static inline Span hf_own_share(const Model* m, const HfTensor* t) {
    if (m->params.shards > 1) return esm2_held(m, t->offset, t->count);
    int64_t size = m->params.size / m->plan.team.ranks, first = size * m->plan.team.rank, end = first + size;
    if (first < t->offset) first = t->offset;
    if (end > t->offset + t->count) end = t->offset + t->count;
    Span span = {first, end > first ? end - first : 0, first};
    return span;
}

// When each rank has read its share of a flat array, they give each other what they need of the rest.
static inline void hf_exchange_shares(Model* m, Part part) {
    if (m->params.shards == 1 && m->plan.team.ranks > 1) {
        int64_t halves = BF16 ? 2 : 1;  // gathering only copies, so a float can travel as two bf16
        gather_shards((floatX*)m->parts[part], halves * m->params.size, m->device);
        if (part == PART_WEIGHTS) round_weights(m->values, m->parts[part], m->params.size, m->device);
    }
    if (part == PART_WEIGHTS) esm2_share_weights(m);
}

// ---------------------------------------------------------------------------------------------------------------------
// Finding a tensor

static inline const char* hf_stored_name(const HfTensor* t, const HfModel* model) {
    return model->nvidia ? t->nvidia_name : t->name;
}

// A bare encoder has no root, and NVIDIA has used both of these.
static inline const char* hf_without_root(const char* name) {
    return starts_with(name, "esm.") || starts_with(name, "model.") ? strchr(name, '.') + 1 : name;
}

// Whether a name in a file means ours. Some saves call a LayerNorm's tensors gamma and beta.
static inline bool hf_same_name(const char* stored, const char* ours) {
    stored = hf_without_root(stored), ours = hf_without_root(ours);
    if (strcmp(stored, ours) == 0) return true;
    bool weight = ends_with(ours, ".weight");
    size_t stem = strlen(ours) - strlen(weight ? "weight" : "bias");
    return strncmp(stored, ours, stem) == 0 && strcmp(stored + stem, weight ? "gamma" : "beta") == 0;
}

// Where one of our tensors is stored: element i is at first + i / run * stride + i % run.
typedef struct {
    const Safetensors* file;
    const StoredTensor* tensor;  // NULL if there is none
    int64_t first, run, stride;
} HfSource;

static inline HfSource hf_find(const HfFiles* f, const char* name) {
    HfSource source = {NULL, NULL, 0, INT64_MAX, 0};
    for (int file = 0; file < f->count && !source.tensor; file++) {
        source.file = &f->files[file];
        for (int i = 0; i < source.file->count && !source.tensor; i++) {
            if (hf_same_name(source.file->tensors[i].name, name)) source.tensor = &source.file->tensors[i];
        }
    }
    return source;
}

// A tied tensor has a second name, and a file may hold either or both.
static inline const char* hf_twin_name(const char* name) {
    if (strcmp(name, "esm.embeddings.word_embeddings.weight") == 0) return "lm_head.decoder.weight";
    return strcmp(name, "lm_head.bias") == 0 ? "lm_head.decoder.bias" : NULL;
}

static inline bool hf_check_shape(HfSource s, int64_t rows, int columns, Error* error) {
    const StoredTensor* stored = s.tensor;
    if (stored->rank == (columns ? 2 : 1) && stored->shape[0] == rows && stored->shape[1] == columns) return true;
    return FAIL(error, "%s: %s does not have the shape %s that config.json implies", s.file->file.path.s, stored->name,
                (columns ? phrase("[%" PRId64 ", %d]", rows, columns) : phrase("[%" PRId64 "]", rows)).s);
}

// Checks the shape of a stored tensor, and works out which of its elements are those of `t`.
static inline bool hf_locate(HfSource* s, const HfTensor* t, const HfModel* model, Error* error) {
    int64_t rows = t->rows;
    if (t->first_row > 0) {
        rows = t->first_row + model->config.max_length;
        s->first = hf_unused_count(t);
    } else if (model->nvidia && t->third >= 0) {
        rows *= 3;
        s->run = model->interleaved ? t->count / model->config.heads : t->count;
        s->first = t->third * s->run, s->stride = 3 * s->run;
    } else if (model->nvidia && hf_twin_name(t->name) && s->tensor->shape[0] > rows) {
        rows = s->tensor->shape[0];  // a vocabulary that is padded to a round size
    }
    return hf_check_shape(*s, rows, t->columns, error);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

static inline bool hf_read_finite(float* to, HfSource s, int64_t first, int64_t count, Error* error) {
    for (int64_t done = 0, n; done < count; done += n) {
        int64_t i = first + done, left_in_run = s.run - i % s.run;
        n = count - done < left_in_run ? count - done : left_in_run;
        if (!safetensors_read(to + done, s.file, s.tensor, s.first + i / s.run * s.stride + i % s.run, n, error))
            return false;
    }
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(to[i])) return FAIL(error, "%s: %s holds NaN or infinity", s.file->file.path.s, s.tensor->name);
    }
    return true;
}

// Fills this rank's share of one tensor, in one of the model's flat arrays.
static inline bool hf_read_tensor(Model* m, Part part, const HfTensor* t, const HfFiles* f, const HfModel* model,
                                  const char* prefix, Error* error) {
    Path name = path_printf("%s%s", prefix, hf_stored_name(t, model));
    HfSource source = hf_find(f, name.s), twin = hf_find(f, hf_twin_name(name.s) ? hf_twin_name(name.s) : name.s);
    if (!source.tensor) source = twin;
    if (!source.tensor) return FAIL(error, "%s: %s is missing", f->path.s, name.s);
    bool twice = twin.tensor && twin.tensor != source.tensor;
    if (!hf_locate(&source, t, model, error) || (twice && !hf_locate(&twin, t, model, error))) return false;
    float* buffer = NEW(float, 2 * copy_count(0, t->count));
    Span held = hf_own_share(m, t);
    for (int64_t done = held.offset - t->offset, end = done + held.count; done < end; done += COPY_FLOATS) {
        int64_t count = copy_count(done, end);
        if (!hf_read_finite(buffer, source, done, count, error)) break;
        esm2_write(m, part, t->offset + done, buffer, count);
        if (!twice || !hf_read_finite(buffer + count, twin, done, count, error)) continue;
        if (memcmp(buffer, buffer + count, sizeof(float) * (size_t)count) != 0) {
            error_set(error, "%s: %s differs from %s, but ESM-2 ties them (an untied model runs only in transformers)",
                      twin.file->file.path.s, twin.tensor->name, source.tensor->name);
        }
    }
    free(buffer);
    return !error->set;
}

// The frequencies may be stored in each layer, once for the model, or under a layer named "*". All end alike.
static inline bool hf_read_frequencies(Model* m, const HfFiles* f, double rope_theta, Error* error) {
    int pairs = esm2_head_size(m->config) / 2, copies = 0;
    float* frequencies = NEW(float, 2 * pairs);  // the first copy, then the latest
    esm2_frequencies(frequencies, 2 * pairs, rope_theta);
    for (const Safetensors* file = f->files; file < f->files + f->count; file++) {
        for (int i = 0; i < file->count && !error->set; i++) {
            HfSource s = {file, &file->tensors[i], 0, INT64_MAX, 0};
            if (!ends_with(s.tensor->name, HF_FREQUENCIES)) continue;
            float* copy = copies++ == 0 ? frequencies : frequencies + pairs;
            if (!hf_check_shape(s, pairs, 0, error) || !hf_read_finite(copy, s, 0, pairs, error)) break;
            if (memcmp(copy, frequencies, sizeof(float) * (size_t)pairs) == 0) continue;
            error_set(error, "%s: %s differs from the other layers'", file->file.path.s, s.tensor->name);
        }
    }
    if (!error->set) esm2_set_frequencies(m, frequencies);
    free(frequencies);
    return !error->set;
}

// Other heads can be left behind, but without a tensor of the encoder this would silently be a different model.
// Published rotary models carry a table of positions that they never read.
static inline bool hf_is_used_or_harmless(const char* stored, const HfTensor* list, const HfModel* model) {
    const char* name = hf_without_root(stored);
    if (ends_with(name, HF_FREQUENCIES)) return !model->config.learned_positions;
    if (!starts_with(name, "encoder.") && !starts_with(name, "embeddings.")) return true;
    if (starts_with(name, "embeddings.position_") || ends_with(name, "_extra_state")) return true;
    for (const HfTensor* t = list; t->name[0]; t++) {
        if (hf_same_name(stored, hf_stored_name(t, model))) return true;
    }
    return false;
}

// Checks that nothing of the encoder would be left behind, and returns whether there is a language-model head.
static inline bool hf_survey(const HfFiles* f, const HfTensor* list, const HfModel* model, Error* error) {
    bool has_head = false;
    for (const Safetensors* file = f->files; file < f->files + f->count; file++) {
        for (int i = 0; i < file->count && !error->set; i++) {
            const char* name = file->tensors[i].name;
            has_head |= starts_with(name, "lm_head.");
            if (hf_is_used_or_harmless(name, list, model)) continue;
            error_set(error, "%s: %s has no place in the model that config.json describes", file->file.path.s, name);
        }
    }
    return has_head;
}

// Loads a folder's weights into a model of its shape. If `has_head` is not NULL, a bare encoder is accepted too: the
// head then keeps the values that it has.
static inline bool hf_read_weights(Model* m, bool* has_head, const char* folder, Error* error) {
    HfModel model;
    if (!hf_read_model(&model, folder, error) || !hf_require_safetensors(folder, error)) return false;
    if (model.config.learned_positions && m->config.max_length > model.config.max_length) {
        return FAIL(error, "%s has learned only %d positions; give a length of at most that", folder,
                    model.config.max_length);
    }
    Error cause = NO_ERROR;
    HfFiles files;
    HfTensor* list = hf_tensors(&m->params);
    if (hf_files_open(&files, folder, &cause)) {
        bool head = hf_survey(&files, list, &model, &cause);
        bool skip_head = !head && has_head != NULL;
        if (has_head) *has_head = head;
        if (!model.config.learned_positions) hf_read_frequencies(m, &files, model.rope_theta, &cause);
        for (const HfTensor* t = list; t->name[0] && !cause.set; t++) {
            if (skip_head && starts_with(t->name, "lm_head.")) continue;
            hf_read_tensor(m, PART_WEIGHTS, t, &files, &model, "", &cause);
        }
    }
    hf_files_close(&files);
    free(list);
    return !cause.set || FAIL(error, "%s; fetch or save the model again", cause.message);
}

#endif
