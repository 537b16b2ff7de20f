# ruff: noqa: E501  (a bug to a line)
"""Plant one bug in the CUDA half of esm2.cuh, and see the test that is meant for it fail, or the self-check."""

import sys

import test_gpu
from gpu_support import SIMULATOR, make, need_nvcc
from support import ROOT, copy_project, slow

# fmt: off
# name: (right, wrong, the test that must notice)
BUGS = {
    "tanh_gelu": ("p[i] *= gaussian(p[i]).cdf;", "p[i] *= 0.5f + 0.5f * tanhf(0.7978846f * p[i] * (1 + 0.044715f * p[i] * p[i]));", "with_gelu_matches_in_fp32"),
    "gelu_derivative": (" + at[r][i] * gaussian(at[r][i]).pdf", " + 0.98f * at[r][i] * gaussian(at[r][i]).pdf", "with_gelu_matches_in_bf16"),
    "rotary_turns_one_way": ("rotary(dqkv, rotations, -1, d)", "rotary(dqkv, rotations, 1, d)", "rotary_matches_in_bf16"),
    "pad_row_learns": (" && v != TOKEN_PAD", "", "gather_match_in_bf16"),
    "stale_gradient_rows": ("device_zero(dx, sizeof(floatX) * d.T * d.C, d.device);", "", "gather_match_in_bf16"),
    "idle_threads_enter_the_variance": ("-= inside ? sum[r] * per_channel : 0", "-= sum[r] * per_channel", "layernorm_matches_in_bf16"),
    "missing_barrier": ("__syncthreads();  // before the next call writes", "", "layernorm_matches_in_bf16"),
    "gradients_are_overwritten": ("grad[column] += sum;", "grad[column] = sum;", "linear_matches_in_bf16"),
    "algorithm_of_another_shape": ("{{a.rows, a.columns, b.rows,", "{{0, a.columns, b.rows,", "its_neighbours_in_bf16"),
    "padded_vocabulary": ("e[i] = first + i < VOCAB ?", "e[i] = first + i < VOCAB + 1 ?", "loss_match_in_bf16"),
    "filling_has_a_gradient": ("row < b.M ? e[i] / sum - truth : 0", "e[i] / sum - truth", "loss_match_in_bf16"),
    "keys_past_the_end_forward": ("8 * j + i < keys ?", "8 * j + i <= keys ?", "odd_shapes_in_bf16"),
    "keys_past_the_end_backward": ("- logsumexp * LOG2_E, 0)", "- logsumexp * LOG2_E, 1e9f)", "minus_120_in_bf16"),
    "no_wait_for_copies": ('asm volatile("cp.async.wait_all;" ::: "memory");', "", "odd_shapes_in_bf16"),
    "head_24_reads_its_neighbour": ("available = chunk * 8 < a.h ?", "available = chunk * 8 <= a.h ?", "odd_shapes_in_bf16"),
    "no_swizzle": ("(chunk ^ (row * ORDERS / 8 % ORDERS))", "chunk", "no_bank_conflicts"),
    "small_weights_are_lost": ("largest + logf(sum + lost)", "largest + logf(sum)", "small_weights_in_fp32"),
    "shortest_first": ("b->length - a->length", "a->length - b->length", "every_row_once_in_bf16"),
    "upload_overtakes": ("GPU(cudaStreamWaitEvent(device->uploads, device->released));", "", "overtaking_in_bf16"),
    "upload_is_not_awaited": ("GPU(cudaStreamWaitEvent(device->stream, device->arrived));", "", "every_legal_order"),
    "staging_is_reused_too_soon": ("> device->staging_capacity) device_wait(device);", "> device->staging_capacity) device->staging.size = 0;", "overtaking_in_bf16"),
    "a_wait_for_each_batch": ("    batch_fill_up(&staged);", "    batch_fill_up(&staged), GPU(cudaStreamSynchronize(device->stream));", "waits_once"),
    "sum_does_not_wait_for_the_gradient": ("GPU(cudaStreamWaitEvent(device->reductions, device->produced));", "", "gpu_ranks_give"),
    "update_does_not_wait_for_the_sum": ("GPU(cudaStreamWaitEvent(device->stream, device->reduced));", "", "gpu_ranks_give"),
    "weights_are_not_rounded_anew": ("if ((void*)values != weights) store(values + at, w);", "(void)values;", "follows_the_cpu"),
}

# name: (right, wrong, what train_esm2cu must say)
SELF_CHECK = {
    "a_lost_residual": ("transposed(W), residual,", "transposed(W), residual ? (const floatX*)NULL : residual,", "the proj layer's output is off"),
    "a_gradient_that_is_overwritten": ("matrix(x, d.T, W.columns), dW, NULL", "matrix(x, d.T, W.columns), NULL, NULL", "the qkv layer's weight gradient is off"),
    "fused_attention_forward": ("sum[r] *= shrink;", "", "fused attention's output is off"),
    "fused_attention_backward": ("write_rows(a.dv, 3 * a.C, dv, 1,", "write_rows(a.dv, 3 * a.C, dv, 0.8f,", "--attention plain"),
}
# fmt: on


class PlantedGpuBugs(test_gpu.GpuTrainingTest):
    def plant(self, right, wrong):
        need_nvcc()
        copy_project(self.dir)
        source = (self.dir / "esm2.cuh").read_text()
        self.assertEqual(source.count(right), 1, f"esm2.cuh no longer has one '{right}'")
        (self.dir / "esm2.cuh").write_text(source.replace(right, wrong))

    def run_tests(self, *names, status):
        for program in ["prepro_uniref", "train_esm2"]:
            (self.dir / program).symlink_to(ROOT / program)
        env = {"GPU_RUNNER": str(SIMULATOR), "GPUSIM_LIBRARY": str(ROOT / "build/gpusim.so")}
        return self.run_program(sys.executable, "dev/tests/run.py", *names, status=status, env=env).stdout

    @slow
    def test_a_copy_without_a_bug_passes_them_all(self):
        self.plant("// 12. The GPU as a device", "//")
        self.run_tests(*(bug[-1] for bug in BUGS.values()), status=0)


def noticed_by_a_test(right, wrong, test):
    def check(self):
        self.plant(right, wrong)
        report = self.run_tests(test, status=1)
        self.assertIn("0 passed, 1 failed", report)
        self.assertNotIn("nvcc", report, "the bug must fail a test, and not the compiler")

    return check


def noticed_by_the_self_check(right, wrong, words):
    def check(self):
        self.plant(right, wrong)
        make("train_esm2cu", "GPU_ARCH=", cwd=self.dir)
        self.assert_refused([SIMULATOR, "./train_esm2cu", *self.SMALL, *self.SHAPE], "self-check", words)

    return check


for name, bug in BUGS.items():
    setattr(PlantedGpuBugs, f"test_{name}", slow(noticed_by_a_test(*bug)))
for name, bug in SELF_CHECK.items():
    setattr(PlantedGpuBugs, f"test_self_check_finds_{name}", slow(noticed_by_the_self_check(*bug)))
