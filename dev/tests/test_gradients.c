// The backward pass against finite differences of the forward pass, for every parameter, in double precision.
#define ESM2_FP64
#include "fixtures.h"

static const int LENGTHS[] = {1, 3, 9, 20};

static Summary run(Model* m) {
    esm2_clear(m);
    run_lengths(m, LENGTHS, COUNT(LENGTHS));
    return esm2_summarize(m);
}

static double loss_with(Model* m, int64_t at, double value) {
    esm2_write(m, PART_WEIGHTS, at, &value, 1);
    return run(m).loss;
}

static void check_every_gradient(Config config, Keep keep_what, double dropout_rate) {
    Model trained, probe;
    create_varied_model(&trained, config, 40, keep_what);
    create_varied_model(&probe, config, 40, KEEP_NOTHING);
    esm2_set_dropout(&trained, dropout_rate, 7);
    esm2_set_dropout(&probe, dropout_rate, 7);
    double targets = (double)run(&trained).targets, step = 1e-6;
    double *weights = snapshot(&trained, PART_WEIGHTS), *gradients = snapshot(&trained, PART_GRADIENTS);
    for (const Tensor* t = trained.params.tensors; t < trained.params.tensors + trained.params.num_tensors; t++) {
        double largest = 0;
        for (int64_t i = t->offset; i < t->offset + t->count; i++) {
            CONTEXT("%s.%s of block %d, element %d", t->name, t->role, t->block, (int)(i - t->offset));
            double slope =
                (loss_with(&probe, i, weights[i] + step) - loss_with(&probe, i, weights[i] - step)) / (2 * step);
            esm2_write(&probe, PART_WEIGHTS, i, &weights[i], 1);
            CHECK_NEAR(gradients[i] / targets, slope, 1e-7 * (1 + fabs(slope)));
            largest = fmax(largest, fabs(slope));
        }
        CHECK(largest > 1e-3);  // or the comparison would say nothing
    }
    esm2_free(&trained);
    esm2_free(&probe);
}

TEST(every_gradient_matches_finite_differences) {
    Config config = ESM2_SHAPE(2, 8, 2, 12, 20);
    check_every_gradient(config, KEEP_ALL, 0);
}

// With recomputation, which has to draw the same masks a third time.
TEST(gradients_match_with_learned_positions_and_dropout) {
    Config config = {2, 8, 2, 12, 20, true, true};
    check_every_gradient(config, KEEP_INPUTS, 0.3);
}
