// One checkpoint: a Hugging Face folder, with the optimizer and the trainer's state beside the model.
//
// Its files are the same for any number of ranks. All ranks call these functions together, and each does its share.
#ifndef HOST_CHECKPOINT_H
#define HOST_CHECKPOINT_H

#include "guard.h"
#include "hf_weights.h"
#include "settings.h"
#include "shared_file.h"

#define CHECKPOINT_FORMAT "esm2.c checkpoint"
#define CHECKPOINT_STATE "trainer.json"
#define CHECKPOINT_OPTIMIZER "optimizer.safetensors"
#define CHECKPOINT_CHECKSUMS "checksums.json"
enum { CHECKPOINT_VERSION = 1 };

// All that a resumed run depends on, and so all that has a checksum.
static const char* const CHECKPOINT_FILES[] = {"config.json", HF_WEIGHTS, CHECKPOINT_OPTIMIZER, CHECKPOINT_STATE};
enum { FILE_CONFIG, FILE_WEIGHTS, FILE_OPTIMIZER, FILE_STATE, CHECKPOINT_FILE_COUNT };

static inline const char* moment_prefix(int part) { return part == PART_MOMENT1 ? "exp_avg." : "exp_avg_sq."; }

// Where a run stands. Its place in the data is step * batch size: the loader has no other state.
typedef struct {
    int64_t step;       // batches consumed
    int64_t updates;    // applied, which is what Adam counts
    int64_t best_step;  // 0 before the first validation
    double best_loss;
    double start_loss;     // on validation, of the weights that the run started from; 0 if unknown
    uint64_t fingerprint;  // of the shards
    int64_t resumed_from;  // the last --resume-from that was carried out, or 0
    Guard guard;
} RunState;

// ---------------------------------------------------------------------------------------------------------------------
// Writing

static inline Text checkpoint_state_json(const RunState* state, const Settings* settings) {
    Text text = {NULL, 0, 0}, run = settings_json(settings);
    text_printf(&text,
                "{\n\"format\": \"" CHECKPOINT_FORMAT "\",\n\"version\": %d,\n\"step\": %" PRId64
                ",\n\"updates\": %" PRId64 ",\n\"best_step\": %" PRId64 ",\n\"best_val_loss\": %s"
                ",\n\"data_fingerprint\": \"%016" PRIx64 "\",\n\"resumed_from\": %" PRId64 ",\n\"guard\": ",
                CHECKPOINT_VERSION, state->step, state->updates, state->best_step, exactly(state->best_loss).s,
                state->fingerprint, state->resumed_from);
    guard_to_json(&text, &state->guard);
    if (state->start_loss > 0) text_printf(&text, ",\n\"start_val_loss\": %s", exactly(state->start_loss).s);
    text_printf(&text, ",\n\"settings\": %s}\n", run.data);
    free(run.data);
    return text;
}

// Writes one flat array, from byte `at` on, and returns where it ends.
static inline int64_t checkpoint_write_part(SharedFile* file, int64_t at, const Model* m, Part part,
                                            const HfTensor* list) {
    const int64_t size = sizeof(float);
    float* buffer = NEW(float, COPY_FLOATS);
    for (const HfTensor* t = list; t->name[0]; at += size * t->count, t++) {
        int64_t unused = hf_unused_count(t);
        if (unused > 0 && world.rank == 0) {  // the checksum has to see these zeros
            memset(buffer, 0, (size_t)(size * unused));
            shared_write(file, at, buffer, size * unused);
        }
        at += size * unused;
        Span own = hf_own_share(m, t);
        for (int64_t done = 0; done < own.count; done += COPY_FLOATS) {
            int64_t count = copy_count(done, own.count);
            esm2_read(buffer, m, part, own.offset + done, count);
            shared_write(file, at + size * (own.offset - t->offset + done), buffer, size * count);
        }
    }
    free(buffer);
    return at;
}

static inline void checkpoint_declare_part(SafetensorsHeader* header, const HfTensor* list, const char* prefix) {
    for (const HfTensor* t = list; t->name[0]; t++) {
        safetensors_declare(header, path_printf("%s%s", prefix, t->name).s, t->first_row + t->rows, t->columns);
    }
}

// Opens a file of `text` and `more` bytes after it. Frees the text, and returns its length.
static inline int64_t checkpoint_open_file(SharedFile* file, Path path, Text text, int64_t more, Error* error) {
    shared_open(file, path, (int64_t)text.length + more, error);
    if (world.rank == 0) shared_write(file, 0, text.data, (int64_t)text.length);
    free(text.data);
    return (int64_t)text.length;
}

// With the names of the published checkpoints, and their copy of the frequencies in every layer: all versions of
// transformers read those.
static inline void checkpoint_write_weights(SharedFile* file, Path path, const Model* m, const HfTensor* list,
                                            Error* error) {
    int64_t pairs = esm2_head_size(m->config) / 2, bytes = pairs * (int64_t)sizeof(float);
    int copies = m->config.learned_positions ? 0 : m->config.layers;
    SafetensorsHeader header = {{NULL, 0, 0}, 0};
    checkpoint_declare_part(&header, list, "");
    for (int l = 0; l < copies; l++) {
        safetensors_declare(&header, path_printf("esm.encoder.layer.%d.attention.self." HF_FREQUENCIES, l).s, pairs, 0);
    }
    Text text = safetensors_finish_header(&header);
    int64_t at = checkpoint_open_file(file, path, text, header.bytes, error);
    at = checkpoint_write_part(file, at, m, PART_WEIGHTS, list);
    for (int l = 0; l < copies && world.rank == 0; l++) shared_write(file, at + l * bytes, m->frequencies, bytes);
}

static inline void checkpoint_write_moments(SharedFile* file, Path path, const Model* m, const HfTensor* list,
                                            Error* error) {
    SafetensorsHeader header = {{NULL, 0, 0}, 0};
    for (int part = PART_MOMENT1; part <= PART_MOMENT2; part++)
        checkpoint_declare_part(&header, list, moment_prefix(part));
    Text text = safetensors_finish_header(&header);
    int64_t at = checkpoint_open_file(file, path, text, header.bytes, error);
    for (int part = PART_MOMENT1; part <= PART_MOMENT2; part++)
        at = checkpoint_write_part(file, at, m, (Part)part, list);
}

// Fills an empty folder, and returns when all of it is on the disk, or all ranks know of the error.
static inline void checkpoint_write(const char* folder, const Model* m, const RunState* state, const Settings* settings,
                                    Error* error) {
    Text checksums = {NULL, 0, 0};
    HfTensor* list = hf_tensors(&m->params);
    for (int i = 0; i < CHECKPOINT_FILE_COUNT; i++) {
        SharedFile file;
        Path path = path_in(folder, CHECKPOINT_FILES[i]);
        if (i == FILE_WEIGHTS) {
            checkpoint_write_weights(&file, path, m, list, error);
        } else if (i == FILE_OPTIMIZER) {
            checkpoint_write_moments(&file, path, m, list, error);
        } else {
            Text text = i == FILE_CONFIG ? hf_config_json(m->config, settings->hidden_dropout)
                                         : checkpoint_state_json(state, settings);
            checkpoint_open_file(&file, path, text, 0, error);
        }
        shared_close(&file);
        text_printf(&checksums, "%s\n  \"%s\": {\"bytes\": %" PRId64 ", \"crc32\": %" PRIu32 "}", i == 0 ? "{" : ",",
                    CHECKPOINT_FILES[i], file.size, file.crc);
    }
    text_printf(&checksums, "\n}\n");
    if (world.rank == 0) {
        write_file(path_in(folder, CHECKPOINT_CHECKSUMS), checksums.data, error);
        hf_write_tokenizer(folder, m->config, error);
        sync_folder(folder, error);
    }
    world_agree(error);
    free(checksums.data);
    free(list);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

// Checks the first `count` of CHECKPOINT_FILES.
static inline bool checkpoint_verify(const char* folder, int count, Error* error) {
    Json* checksums = json_read(path_in(folder, CHECKPOINT_CHECKSUMS).s, error);
    world_agree(error);
    for (int i = 0; i < count && !error->set; i++) {
        const Json* saved = json_get(checksums, CHECKPOINT_FILES[i]);
        int64_t bytes = json_integer(json_get(saved, "bytes"), -1), crc = json_integer(json_get(saved, "crc32"), -1);
        shared_verify(path_in(folder, CHECKPOINT_FILES[i]), bytes, crc, error);
    }
    json_free(checksums);
    return !error->set;
}

static inline void checkpoint_parse_state(RunState* state, Settings* settings, const Json* root, const char* path,
                                          Error* error) {
    state->step = json_integer(json_get(root, "step"), -1);
    state->updates = json_integer(json_get(root, "updates"), -1);
    state->best_step = json_integer(json_get(root, "best_step"), -1);
    state->best_loss = json_number(json_get(root, "best_val_loss"), 0);
    state->start_loss = json_number(json_get(root, "start_val_loss"), 0);
    state->fingerprint = strtoull(json_string(json_get(root, "data_fingerprint"), ""), NULL, 16);
    state->resumed_from = json_integer(json_get(root, "resumed_from"), 0);
    guard_from_json(&state->guard, json_get(root, "guard"));
    const Json* saved = json_get(root, "settings");
    if (state->step < 1 || state->updates < 0 || state->best_step < 0 || !saved || saved->type != JSON_OBJECT) {
        error_set(error, "%s: the step counts or the settings are missing", path);
        return;
    }
    *settings = settings_of_recipe(DEFAULT_RECIPE);  // a setting that is younger than the checkpoint has its default
    Flags flags = {SETTINGS, settings, {false}};
    flags_from_json(&flags, saved, path, error);
}

// Verifies a whole checkpoint and reads its state. One from a newer release is not damage to fall back from: it exits.
static inline bool checkpoint_inspect(RunState* state, Settings* settings, const char* folder, bool verify,
                                      Error* error) {
    Path path = path_in(folder, CHECKPOINT_STATE);
    Json* root = json_read(path.s, error);
    if (json_check_format(root, CHECKPOINT_FORMAT, CHECKPOINT_VERSION, path.s, error) == FORMAT_NEWER) die_on(error);
    if (world_agree(error) && checkpoint_verify(folder, verify ? (int)CHECKPOINT_FILE_COUNT : 0, error)) {
        checkpoint_parse_state(state, settings, root, path.s, error);
        if (error->set) DIE("%s is whole, but this program cannot use it; update esm2.c (%s)", folder, error->message);
    }
    json_free(root);
    return !error->set;
}

// Loads the weights and moments of a checkpoint that has passed checkpoint_inspect.
static inline bool checkpoint_load(Model* m, const RunState* state, const char* folder, Error* error) {
    if (!hf_read_weights(m, NULL, folder, error)) return false;
    HfModel model = {m->config, 0, 0, false, false};
    HfFiles moments = {path_in(folder, CHECKPOINT_OPTIMIZER), NULL, 0, 0};
    HfTensor* list = hf_tensors(&m->params);
    hf_files_add(&moments, moments.path, error);
    for (int part = PART_MOMENT1; part <= PART_MOMENT2; part++) {
        for (const HfTensor* t = list; t->name[0] && !error->set; t++) {
            hf_read_tensor(m, (Part)part, t, &moments, &model, moment_prefix(part), error);
        }
    }
    hf_files_close(&moments);
    free(list);
    m->updates = state->updates;
    return !error->set;
}

// Loads only the weights, from a folder of ours or of anyone's. Ours can be checked first.
static inline bool checkpoint_warm_start(Model* m, bool* has_head, const char* folder, Error* error) {
    Error damage = NO_ERROR;
    bool ours = folder_has(folder, CHECKPOINT_CHECKSUMS) && folder_has(folder, CHECKPOINT_STATE);
    if (world_any(ours) && !checkpoint_verify(folder, FILE_WEIGHTS + 1, &damage)) {
        return FAIL(error, "%s; copy it again, or, if you changed it on purpose, delete " CHECKPOINT_CHECKSUMS,
                    damage.message);
    }
    return hf_read_weights(m, has_head, folder, error);
}

#endif
