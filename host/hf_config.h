// The small files of a Hugging Face folder: config.json and the tokenizer.
#ifndef HOST_HF_CONFIG_H
#define HOST_HF_CONFIG_H

#include "../esm2.cuh"
#include "hf_folder.h"

enum { MAX_LAYERS = 1000, MAX_WIDTH = 1 << 16, MAX_FFN = 1 << 18, MAX_LENGTH = 1 << 16 };
#define MAX_DROPOUT 0.9
enum { ESM2_LENGTH = 1024 };                 // in tokens, of the crops that the published models were trained on
enum { HF_FIRST_POSITION = TOKEN_PAD + 1 };  // transformers keeps the rows of its table below this for padding

// What a config.json says. NVIDIA's models have other names for their tensors, and query, key and value in one.
typedef struct {
    Config config;
    double rope_theta;  // the base of the rotary frequencies, for a folder that does not store them
    double hidden_dropout;
    bool nvidia;
    bool interleaved;  // NVIDIA's one tensor has the query, key and value of the first head, then those of the next
} HfModel;

// What our model has in common with every one that we can run. Some differ from transformers' defaults, so a file must
// say them.
typedef struct {
    const char *key, *value;
    const char* if_absent;  // what transformers would assume
} HfFact;

static const HfFact HF_FACTS[] = {
    {"is_folding_model", "false", "false"}, {"emb_layer_norm_before", "false", "false"},
    {"layer_norm_eps", "1e-05", "1e-12"},   {"vocab_size", "33", "null"},
    {"pad_token_id", "1", "null"},          {"mask_token_id", "32", "null"},
    {"is_decoder", "false", "false"},       {NULL, NULL, NULL},
};

static const HfFact NVIDIA_FACTS[] = {
    {"position_embedding_type", "\"rotary\"", "\"absolute\""},
    {"encoder_activation", "\"gelu\"", "\"gelu\""},
    {"attn_mask_type", "\"padding\"", "\"padding\""},
    {"fuse_qkv_params", "true", "true"},
    {NULL, NULL, NULL},
};

// ---------------------------------------------------------------------------------------------------------------------
// Writing

static inline Text hf_config_json(Config c, double hidden_dropout) {
    Text text = {NULL, 0, 0};
    int positions = c.learned_positions || c.max_length > ESM2_LENGTH ? c.max_length : (int)ESM2_LENGTH;
    Phrase dropout = hidden_dropout > 0 ? exactly(hidden_dropout) : phrase("0.0");  // transformers insists on a float
    text_printf(&text, "{\n  \"architectures\": [\"EsmForMaskedLM\"],\n  \"model_type\": \"esm\",\n");
    for (const HfFact* fact = HF_FACTS; fact->key; fact++)
        text_printf(&text, "  \"%s\": %s,\n", fact->key, fact->value);
    text_printf(&text,
                "  \"num_hidden_layers\": %d,\n"
                "  \"hidden_size\": %d,\n"
                "  \"num_attention_heads\": %d,\n"
                "  \"intermediate_size\": %d,\n"
                "  \"max_position_embeddings\": %d,\n"
                "  \"position_embedding_type\": \"%s\",\n"
                "  \"token_dropout\": %s,\n"
                "  \"hidden_act\": \"gelu\",\n"
                "  \"hidden_dropout_prob\": %s,\n"
                "  \"attention_probs_dropout_prob\": 0.0,\n"
                "  \"initializer_range\": 0.02,\n"
                "  \"torch_dtype\": \"float32\"\n}\n",
                c.layers, c.width, c.heads, c.ffn, HF_FIRST_POSITION + positions,
                c.learned_positions ? "absolute" : "rotary", c.no_token_dropout ? "false" : "true", dropout.s);
    return text;
}

static inline void hf_write_tokenizer(const char* folder, Config c, Error* error) {
    Text vocabulary = {NULL, 0, 0};
    for (int token = 0; token < VOCAB; token++) text_printf(&vocabulary, "%s\n", esm2_token_name(token));
    write_file(path_in(folder, "vocab.txt"), vocabulary.data, error);
    free(vocabulary.data);
    Phrase limit = c.learned_positions ? phrase(", \"model_max_length\": %d", c.max_length) : phrase("%s", "");
    write_file(path_in(folder, "tokenizer_config.json"),
               path_printf("{\"tokenizer_class\": \"EsmTokenizer\"%s}\n", limit.s).s, error);
    write_file(path_in(folder, "special_tokens_map.json"),
               "{\"cls_token\": \"<cls>\", \"pad_token\": \"<pad>\", \"eos_token\": \"<eos>\", "
               "\"unk_token\": \"<unk>\", \"mask_token\": \"<mask>\"}\n",
               error);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

// A value as it was written, with a string's quotes.
static inline Phrase hf_value(const Json* root, const char* key, const char* if_absent) {
    const Json* value = json_get(root, key);
    if (!value || value->type == JSON_NULL) return phrase("%s", if_absent);
    const char* quote = value->type == JSON_STRING ? "\"" : "";
    return phrase("%s%s%s", quote, value->text ? value->text : "a list or an object", quote);
}

static inline bool hf_other_architecture(Error* error, const char* path, const char* key, Phrase found,
                                         const char* expected) {
    return FAIL(error,
                "%s: \"%s\" is %s, not %s, so this is another architecture; give an ESM-2 model, such as a download of "
                "facebook/esm2_t6_8M_UR50D, or run this one in transformers",
                path, key, found.s, expected);
}

static inline void hf_check_facts(const Json* root, const HfFact* facts, const char* path, Error* error) {
    for (const HfFact* fact = facts; fact->key; fact++) {
        Phrase found = hf_value(root, fact->key, fact->if_absent);
        bool same_number = fabs(json_number(json_get(root, fact->key), NAN) / strtod(fact->value, NULL) - 1) < 1e-6;
        if (same_number || strcmp(found.s, fact->value) == 0) continue;
        hf_other_architecture(error, path, fact->key, found, fact->value);
    }
}

// For a key that can have two values: whether it has the first.
static inline bool hf_either(const Json* root, const char* key, const char* first, const char* second,
                             const char* if_absent, const char* path, Error* error) {
    Phrase found = hf_value(root, key, if_absent);
    if (strcmp(found.s, first) == 0) return true;
    if (strcmp(found.s, second) != 0)
        hf_other_architecture(error, path, key, found, phrase("%s or %s", first, second).s);
    return false;
}

static inline int hf_size(const Json* root, const char* key, int least, int most, const char* path, Error* error) {
    int64_t size = json_integer(json_get(root, key), 0);
    if (size >= least && size <= most) return (int)size;
    error_set(error, "%s: \"%s\" must be a whole number from %d to %d; restore the file", path, key, least, most);
    return 0;
}

// A table has a row for each position that it has learned. A rotary model takes any length, so for that the number only
// tells whether it was trained on more than ESM-2 was.
static inline int hf_max_length(const Json* root, bool learned_positions, const char* path, Error* error) {
    const char* key = "max_position_embeddings";
    int unused = HF_FIRST_POSITION;
    if (learned_positions) return hf_size(root, key, unused + 3, unused + MAX_LENGTH, path, error) - unused;
    double stated = json_number(json_get(root, key), 0) - unused;
    return (int)fmin(fmax(stated, ESM2_LENGTH), MAX_LENGTH);
}

static inline void hf_parse_shape(Config* c, const Json* root, const char* path, Error* error) {
    const char *absolute = "\"absolute\"", *rotary = "\"rotary\"";
    c->learned_positions = hf_either(root, "position_embedding_type", absolute, rotary, absolute, path, error);
    c->no_token_dropout = !hf_either(root, "token_dropout", "true", "false", "false", path, error);
    c->layers = hf_size(root, "num_hidden_layers", 1, MAX_LAYERS, path, error);
    c->width = hf_size(root, "hidden_size", 1, MAX_WIDTH, path, error);
    c->heads = hf_size(root, "num_attention_heads", 1, MAX_WIDTH, path, error);
    c->ffn = hf_size(root, "intermediate_size", 1, MAX_FFN, path, error);
    c->max_length = hf_max_length(root, c->learned_positions, path, error);
    const char* problem = esm2_config_problem(*c);
    if (problem) error_set(error, "%s: this shape cannot work: %s", path, problem);
}

// A model with 33 other tokens, or these in another order, would load and give nonsense.
static inline void hf_check_vocabulary(Path path, Error* error) {
    Text text = {NULL, 0, 0};
    const char* at = read_text(&text, path.s, JSON_MAX_BYTES, error) && text.data ? text.data : "";
    for (int token = 0; token < VOCAB && !error->set; token++) {
        at += strspn(at, " \t\r\n");
        size_t length = strcspn(at, " \t\r\n");
        const char* ours = esm2_token_name(token);
        if (length != strlen(ours) || !starts_with(at, ours)) {
            error_set(error, "%s: token %d is '%.*s', where ESM-2 has '%s'; give a model with ESM-2's vocabulary",
                      path.s, token, length < 20 ? (int)length : 20, at, ours);
        }
        at += length;
    }
    free(text.data);
}

// A caller may change the max_length of a rotary model. With learned positions, it may only lower it.
static inline bool hf_read_model(HfModel* model, const char* folder, Error* error) {
    memset(model, 0, sizeof *model);
    Path file = path_in(folder, "config.json");
    const char* path = file.s;
    if (!path_exists(path)) return FAIL(error, "%s: no config.json here; %s", folder, hf_way_to_a_folder(folder).s);
    Json* root = json_read(path, error);
    if (!root) return false;
    model->nvidia = !hf_either(root, "model_type", "\"esm\"", "\"nv_esm\"", "null", path, error);
    hf_check_facts(root, HF_FACTS, path, error);
    if (model->nvidia) {
        hf_check_facts(root, NVIDIA_FACTS, path, error);
        model->interleaved = hf_either(root, "qkv_weight_interleaved", "true", "false", "true", path, error);
    }
    hf_parse_shape(&model->config, root, path, error);
    model->rope_theta = json_number(json_get(root, "rope_theta"), 10000);
    model->hidden_dropout = json_number(json_get(root, "hidden_dropout_prob"), 0);
    json_free(root);
    if (!(model->rope_theta >= 1)) error_set(error, "%s: \"rope_theta\" is below 1; restore the file", path);
    if (!(model->hidden_dropout >= 0 && model->hidden_dropout <= MAX_DROPOUT)) {
        error_set(error, "%s: \"hidden_dropout_prob\" must be from 0 to %g; restore the file", path, MAX_DROPOUT);
    }
    if (!error->set && folder_has(folder, "vocab.txt")) hf_check_vocabulary(path_in(folder, "vocab.txt"), error);
    return !error->set;
}

// The shape alone.
static inline bool hf_read_config(Config* c, const char* folder, Error* error) {
    HfModel model;
    bool read = hf_read_model(&model, folder, error);
    *c = model.config;
    return read;
}

#endif
