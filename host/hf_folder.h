// Finding a model's files in a Hugging Face folder, and saying what to do about a folder that is something else.
#ifndef HOST_HF_FOLDER_H
#define HOST_HF_FOLDER_H

#include "safetensors.h"

#define HF_WEIGHTS "model.safetensors"
#define HF_INDEX HF_WEIGHTS ".index.json"

static inline bool folder_has(const char* folder, const char* name) { return path_exists(path_in(folder, name).s); }

// For a path that has no config.json in it.
static inline Path hf_way_to_a_folder(const char* path) {
    static const char* const signs[][2] = {
        {"run.json", "this is a result folder; give a checkpoint in it, such as its best or last"},
        {"snapshots", "this is a model's place in the Hub's cache; give the folder inside its snapshots"},
        {"adapter_config.json",
         "this is a PEFT adapter; save the whole model: merge_and_unload().save_pretrained(DIR)"},
    };
    for (size_t i = 0; i < sizeof signs / sizeof *signs; i++) {
        if (folder_has(path, signs[i][0])) return path_printf("%s", signs[i][1]);
    }
    if (ends_with(path, ".pt") || ends_with(path, ".nemo") || folder_has(path, "weights/.metadata")) {
        return path_printf("checkpoints of fair-esm and NeMo are not read; take the same model from the Hugging Face "
                           "Hub: hf download facebook/esm2_t6_8M_UR50D --local-dir DIR, or another size. Convert "
                           "a NeMo model of your own with BioNeMo's convert_esm2 convert-nemo-to-hf");
    }
    const char* slash = strchr(path, '/');
    if (!path_exists(path) && slash && !strchr("./", path[0]) && !strchr(slash + 1, '/') && strstr(slash, "esm")) {
        return path_printf("nothing is downloaded; for a model on the Hub, first run: hf download %.200s --local-dir "
                           "%.200s",
                           path, path);
    }
    bool file = path_exists(path) && !is_folder(path);
    return path_printf("give %s with config.json and " HF_WEIGHTS,
                       file ? "not a file but the folder" : "a local folder");
}

// The weights: one safetensors file, or the shards that an index names.
typedef struct {
    Path path;  // of that file or index
    Safetensors* files;
    int count, capacity;
} HfFiles;

static inline void hf_files_close(HfFiles* f) {
    for (int i = 0; i < f->count; i++) safetensors_close(&f->files[i]);
    free(f->files);
}

// Opens a file unless it is open already. NULL on failure.
static inline const Safetensors* hf_files_add(HfFiles* f, Path path, Error* error) {
    for (int i = 0; i < f->count; i++) {
        if (strcmp(f->files[i].file.path.s, path.s) == 0) return &f->files[i];
    }
    RESERVE(Safetensors, f->files, f->capacity, f->count + 1);
    Safetensors* file = &f->files[f->count++];
    return safetensors_open(file, path, error) ? file : NULL;
}

// A folder that was saved into twice can hold shards of both saves. Only those that the index names are opened.
static inline bool hf_files_add_shards(HfFiles* f, const char* folder, Error* error) {
    Json* index = json_read(f->path.s, error);
    const Json* map = json_get(index, "weight_map");
    if (!map || map->type != JSON_OBJECT || !map->first) error_set(error, "%s: expected a \"weight_map\"", f->path.s);
    for (const Json* entry = map ? map->first : NULL; entry && !error->set; entry = entry->next) {
        const char* name = json_string(entry, "");
        if (!name[0] || strchr(name, '/') || strlen(name) > 255) {
            error_set(error, "%s:%d: expected the name of a file in the same folder", f->path.s, entry->line);
            break;
        }
        const Safetensors* shard = hf_files_add(f, path_in(folder, name), error);
        if (shard && !safetensors_find(shard, entry->key)) {
            error_set(error, "%s: %s is missing, though the index puts it here", shard->file.path.s, entry->key);
        }
    }
    json_free(index);
    return !error->set;
}

// Unpickling runs whatever code the file asks for, and so is left to PyTorch, which can restrict it.
static inline bool hf_require_safetensors(const char* folder, Error* error) {
    if (folder_has(folder, HF_WEIGHTS) || folder_has(folder, HF_INDEX)) return true;
    if (!folder_has(folder, "pytorch_model.bin") && !folder_has(folder, "pytorch_model.bin.index.json")) {
        return FAIL(error, "%s: neither " HF_WEIGHTS " nor " HF_INDEX " is here; fetch or save the model again",
                    folder);
    }
    return FAIL(error,
                "%s: the weights are pickled, and only safetensors are read; convert them once, and give NEW: "
                "python -c 'import sys, transformers as t; "
                "t.EsmForMaskedLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])' \"%s\" NEW",
                folder, folder);
}

// As in transformers, a single file wins over an index. End with hf_files_close, whatever this returns.
static inline bool hf_files_open(HfFiles* f, const char* folder, Error* error) {
    memset(f, 0, sizeof *f);
    bool sharded = !folder_has(folder, HF_WEIGHTS);
    f->path = path_in(folder, sharded ? HF_INDEX : HF_WEIGHTS);
    return sharded ? hf_files_add_shards(f, folder, error) : hf_files_add(f, f->path, error) != NULL;
}

#endif
