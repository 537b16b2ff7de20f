// print_outputs DIR ID...: for each of these tokens, a line with its logits and then its final hidden state.
#include "../../host/hf_weights.h"

int main(int argc, char** argv) {
    if (argc < 3) DIE_USAGE("give a model folder and token ids");
    int T = argc - 2;
    Token* tokens = NEW(Token, T);
    for (int t = 0; t < T; t++) tokens[t] = (Token)(strtoul(argv[2 + t], NULL, 10) % VOCAB);

    Error error = NO_ERROR;
    Config config;
    Model model;
    Batch batch;
    Sample sample = {0, T, tokens, tokens};
    if (!hf_read_config(&config, argv[1], &error)) DIE("%s", error.message);
    if (!esm2_create(&model, config, esm2_plan(T)) || !esm2_batch_create(&batch, T)) DIE("out of memory");
    if (!hf_read_weights(&model, NULL, argv[1], &error)) DIE("%s", error.message);
    if (!esm2_batch_add(&batch, &sample) || !esm2_forward(&model, &batch)) DIE("too many tokens");

    int64_t C = config.width;
    float *logits = NEW(float, (int64_t)T*VOCAB), *hidden = NEW(float, T*C);
    esm2_read_logits(logits, &model);
    esm2_read_hidden(hidden, &model);
    for (int64_t t = 0; t < T; t++) {
        for (int v = 0; v < VOCAB; v++) printf("%.9g ", logits[t * VOCAB + v]);
        for (int c = 0; c < C; c++) printf("%.9g%c", hidden[t * C + c], c + 1 < C ? ' ' : '\n');
    }
    finish_stdout();
    free(tokens), free(logits), free(hidden);
    esm2_batch_free(&batch);
    esm2_free(&model);
    return 0;
}
