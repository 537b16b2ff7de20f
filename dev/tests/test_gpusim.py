"""The simulator: it gets right answers from NVIDIA's kernels, catches planted bugs, and counts as the hardware does."""

import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from support import ROOT, ProgramTest, can_build, need, slow

GPUSIM = ROOT / "dev/gpusim"
CACHE = Path.home() / ".cache/esm2.c"
CUTLASS = Path(os.environ.get("CUTLASS_DIR", CACHE / "cutlass/cutlass_library/source")) / "include"
CUDA_12 = Path(os.environ.get("CUDA12_HOME", CACHE / "cuda12"))
NVCC = shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME', '/nowhere')}/bin:{os.environ['PATH']}")
FOR_SIMULATOR = "-cudart shared --no-compress -gencode arch=compute_80,code=compute_80"
EXTRA_FLAGS = {
    "cutlass": ["--expt-relaxed-constexpr", f"-I{CUTLASS}"],
    "language": ["--extended-lambda"],
    "matmul": ["-lcublasLt"],
    "ranks": ["-lnccl"],
}
PRINTED = "thread 0  0.50 1099511627776 x 100%\nthread -1  0.50 1099511627776 x 100%\n"


@functools.cache
def program(name, flags=FOR_SIMULATOR, nvcc=NVCC):
    """Compiles one of dev/gpusim/tests, unless build/tests has it from the same sources."""
    need(nvcc and Path(nvcc).exists(), nvcc or "nvcc")
    source, toolkit = GPUSIM / f"tests/{name}.cu", Path(nvcc).resolve().parents[1]
    command = [str(nvcc), "-std=c++17", *flags.split(), str(source), *EXTRA_FLAGS.get(name, [])]
    command += ["-Xlinker", f"-rpath,{toolkit}/lib64:{toolkit}/lib"]
    key = repr(command) + source.read_text() + (GPUSIM / "tests/common.cuh").read_text()
    built = ROOT / "build/tests" / f"gpusim-{name}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        result = subprocess.run([*command, "-o", partial], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        partial.rename(built)
    return built


class SimulatorTest(ProgramTest):
    def simulate(self, *command, **options):
        return self.run_program(GPUSIM / "run", *command, **options)

    def lines(self, *command, **options):
        return self.simulate(*command, **options).stdout.splitlines()

    def assert_stops(self, command, *words, **options):
        """One report, which says these words."""
        report = self.simulate(*command, status=70, **options).stderr
        self.assertEqual(report.count("gpusim: "), 1, report)
        for word in words:
            self.assertIn(word, report)
        return report


class Answers(SimulatorTest):
    """The programs check their own results, and print what they have checked."""

    def test_cutlass_gemm(self):
        need((CUTLASS / "cutlass/cutlass.h").exists(), "CUTLASS")
        for seed in [0, 1]:
            checked = self.lines("--seed", seed, program("cutlass"))
            self.assertEqual(checked, ["bf16", "bf16 transposed", "fp16 m16n8k8", "tf32"])

    def test_cub_and_thrust(self):
        for seed, threads in [(0, 1), (1, 1), (2, 3)]:
            options = ["--seed", seed, "--threads", threads, program("cub")]
            self.assertEqual(self.lines(*options), ["int", "float", "double"])
            self.assertEqual(self.lines(*options, "whole device"), ["thrust"])

    def test_cubs_merge_sort_needs_unwritten_memory_allowed(self):
        self.assert_stops([program("cub"), "merge sort"], "never written", "DeviceMergeSort")
        self.assertEqual(self.lines("--ignore", "unwritten", program("cub"), "merge sort"), ["merged"])

    def test_the_language(self):
        for seed, threads in [(0, 1), (1, 3)]:
            self.assertEqual(self.simulate("--seed", seed, "--threads", threads, program("language")).stdout, PRINTED)

    def test_matrix_products(self):
        for threads in [1, 3]:
            self.assertEqual(self.lines("--threads", threads, program("matmul")), ["right"])

    def assert_all_right(self, flags=FOR_SIMULATOR, nvcc=NVCC, env=None):
        for name, output in [("language", PRINTED), ("cub", "int\nfloat\ndouble\n"), ("matmul", "right\n")]:
            with self.subTest(name):
                self.assertEqual(self.simulate(program(name, flags, nvcc), env=env).stdout, output)

    @slow
    def test_debug_builds(self):
        self.assert_all_right(f"{FOR_SIMULATOR} -G")

    @slow
    def test_ptx_for_a_newer_architecture(self):
        self.assert_all_right(FOR_SIMULATOR.replace("80", "120"), env={"GPUSIM_ARCH": "120"})

    @slow
    def test_cuda_12(self):
        nvcc, env = CUDA_12 / "bin/nvcc", {"CUDA_HOME": str(CUDA_12), "GPUSIM_LIBRARY": str(self.dir / "12.so")}
        self.assert_all_right(nvcc=nvcc, env=env)
        described = self.lines(program("device", nvcc=nvcc), "describe", env=env)
        self.assertIn("gpusim sm_90: 9.0, 232448 bytes shared, 85899345920 in all", described)

    @slow
    def test_other_compilers_and_vector_widths(self):
        need(shutil.which("clang") and (CUTLASS / "cutlass/cutlass.h").exists(), "clang and CUTLASS")
        without_avx512 = "-mno-avx512f" * (os.uname().machine == "x86_64")
        for compiler, flags in [("clang", f"-O2 -march=native {without_avx512}"), ("gcc", "-O1")]:
            env = {"CC": compiler, "GPUSIM_CFLAGS": f"{flags} -Werror", "GPUSIM_LIBRARY": str(self.dir / "other.so")}
            self.assert_all_right(env=env)
            self.assertEqual(len(self.lines(program("cutlass"), env=env)), 4)


class PlantedBugs(SimulatorTest):
    """Each bug is in bugs.cu, beside a control that must pass."""

    def check(self, bug, *words):
        for seed in [0, 1, 2]:
            self.assertEqual(self.lines("--seed", seed, program("bugs"), bug, "fixed"), ["right"])
        self.assert_stops([program("bugs"), bug], *words)

    def check_kernel(self, bug, *words):
        self.check(bug, f"kernel {bug}\n", *words)
        for seed in [1, 2, 3]:
            self.assert_stops(["--seed", seed, program("bugs"), bug], f"kernel {bug}\n", "thread (")

    def test_out_of_bounds(self):
        where = "byte 1024 of device allocation 2 (1024 bytes)"
        self.check_kernel("out_of_bounds", "out-of-bounds", where, "block (1,0,0), thread (127,0,0)", "st.global.f32")
        self.check_kernel("out_of_bounds_shared", "out-of-bounds", "byte 512 of shared", "thread (127,0,0)")
        self.check("use_after_free", "freed", "kernel copy")
        self.check("host_pointer", "a host pointer?", "kernel copy")
        self.check("long_copy", "cudaMemcpy: 1025 bytes")

    def test_misaligned_vector(self):
        self.check_kernel("misaligned", "misaligned access of 16 bytes", "byte 84 of", "thread (5,0,0)", ".v4.")

    def test_missing_barriers(self):
        self.check_kernel("missing_barrier", "race", "thread (0,0,0)", "thread (64,0,0)")
        self.check_kernel("missing_second_barrier", "race", "thread (0,0,0)", "thread (64,0,0)")
        self.check_kernel("wrong_partner", "race", "thread (32,0,0)")
        self.check_kernel("divergent_barrier", "divergent barrier", "thread (3,0,0)")
        self.check_kernel("two_writers", "race", "byte 512", "thread (0,0,0) wrote", "thread (1,0,0)")

    def test_missing_barriers_within_a_warp(self):
        self.check_kernel("missing_warp_barrier", "race", "thread (0,0,0)", "thread (1,0,0) wrote")
        self.check_kernel("narrow_warp_barrier", "race", "thread (0,0,0)", "thread (8,0,0) wrote")
        self.check_kernel("absent_lanes", "deadlock", "0xffff0000", "shfl.sync")

    def test_missing_cp_async_wait(self):
        self.check_kernel("missing_wait", "missing cp.async wait", "byte 512", "thread (0,0,0)")
        self.check_kernel("wait_without_barrier", "race", "thread (1,0,0) wrote")

    def test_unwritten_memory(self):
        self.check_kernel("unwritten_global", "never written", "byte 520 of", "block (1,0,0), thread (2,0,0)")
        self.check_kernel("unwritten_shared", "never written", "byte 28 of shared", "thread (7,0,0)")

    def test_missing_stream_event(self):
        self.check("missing_event", "never written", "kernel copy", "thread (0,0,0)")
        for bug in ["stale_without_event", "pinned_reused"]:
            self.assertEqual(self.lines(program("bugs"), bug), ["wrong"])
            for seed in range(4):
                self.assertEqual(self.lines("--seed", seed, program("bugs"), bug, "fixed"), ["right"])
        outcomes = {self.lines("--seed", seed, program("bugs"), "stale_without_event")[0] for seed in range(1, 13)}
        self.assertEqual(outcomes, {"right", "wrong"})

    def test_host_read_of_device_memory(self):
        self.check("host_read", "the host touched", "byte 12 of device allocation 1")

    def test_assertions(self):
        self.check_kernel("failed_assertion", "INDEX != 200", "bugs.cu:", "block (1,0,0), thread (72,0,0)")

    def test_what_is_not_implemented_is_named(self):
        self.check_kernel("unknown_instruction", "not implemented", "pmevent 1")
        self.check("unknown_call", "cudaStreamBeginCapture is not implemented")

    def test_a_launch_error_that_nobody_collects(self):
        self.assertEqual(self.lines(program("bugs"), "unchecked_launch", "fixed"), ["right"])
        said = self.simulate(program("bugs"), "unchecked_launch", status=70).stderr
        self.assertRegex(said, r"kernel copy: a block of \(1025,1,1\).*\n.*never asked")

    def test_checks_can_be_turned_off(self):
        self.assertEqual(self.lines("--ignore", "races", program("bugs"), "missing_barrier"), ["wrong"])
        for bug in ["unwritten_global", "unwritten_shared"]:
            self.assertEqual(self.lines("--ignore", "unwritten", program("bugs"), bug), ["wrong"])

    def test_a_seed_reproduces_its_report(self):
        def report(seed, threads):
            return self.assert_stops(["--seed", seed, "--threads", threads, program("bugs"), "missing_barrier"])

        reports = [{report(seed, threads) for threads in [1, 2, 2, 4]} for seed in range(1, 7)]
        self.assertEqual([len(same_seed) for same_seed in reports], [1] * 6)
        self.assertGreater(len(set.union(*reports)), 1)

    def test_a_report_gives_the_source_line_if_it_can(self):
        report = self.assert_stops([program("bugs", f"{FOR_SIMULATOR} -lineinfo"), "out_of_bounds"])
        line = int(re.search(r"source .*bugs.cu:(\d+)", report)[1])
        self.assertIn("INDEX == N - 1", (GPUSIM / "tests/bugs.cu").read_text().splitlines()[line - 1])


class CublasLt(SimulatorTest):
    def test_refusals(self):
        invalid, unsupported = "7", "15"
        control = self.simulate(program("matmul"), "none")
        self.assertEqual((control.stdout, control.stderr), ("0\n", ""))
        for mistake, status, reason in [
            ("other_shape", unsupported, "another shape"),
            ("misaligned", unsupported, "C is not aligned to the 256 bytes"),
            ("overlaps_a", invalid, "D overlaps A"),
            ("overlaps_c", invalid, "D overlaps C"),
            ("small_workspace", invalid, "workspace of 1048576 bytes"),
            ("misaligned_workspace", invalid, "workspace is not aligned"),
            ("narrow_output", unsupported, "D must have A's type"),
            ("wide_bias", unsupported, "the bias must have D's type"),
            ("stray_bias", invalid, "a bias pointer"),
            ("short_ld", invalid, "leading dimension of 56"),
            ("empty", invalid, "A is 0 x 64"),
        ]:
            with self.subTest(mistake):
                result = self.simulate(program("matmul"), mistake)
                self.assertEqual(result.stdout.strip(), status)
                self.assertIn(reason, result.stderr)
        self.assertEqual(self.lines("--arch", "sm_75", program("matmul"), "none"), [unsupported])

    def test_findings(self):
        self.assert_stops([program("matmul"), "out_of_bounds"], "n = 65", "B: 8320 bytes are out of bounds")
        self.assert_stops([program("matmul"), "unwritten"], "A holds memory that was never written")
        self.assert_stops([program("matmul"), "host_pointer"], "A is not device memory")
        self.assert_stops([program("matmul"), "gelu"], "epilogue 36 is not implemented")


class Nccl(SimulatorTest):
    def command(self, ranks, *mistake):
        need(NVCC and can_build("cc", f"-isystem {Path(NVCC).resolve().parents[1]}/include", "nccl.h"), "NCCL")
        return ["--devices", ranks, program("ranks"), ranks, *mistake]

    def said(self, mistake, status):
        return self.simulate(*self.command(3, mistake), status=status, timeout=60).stderr

    def test_collectives(self):
        for ranks, seed in [(1, 0), (2, 0), (3, 1), (3, 2), (3, 3), (5, 4), (32, 5)]:
            self.assertEqual(self.lines("--seed", seed, *self.command(ranks), timeout=60), ["right"])

    def test_missing_events(self):
        self.assertRegex(self.said("no_event_before", 70), "the input of ncclAllReduce .* never written")
        for mistake in ["no_event_after", "event_in_group"]:
            self.assertRegex(self.said(mistake, 70), "never written.*\n.*\n  kernel twice")

    def test_ranks_that_disagree(self):
        report = self.said("count", 70)
        self.assertIn("rank 0: ncclAllReduce of 100 f32 (sum)", report)
        self.assertRegex(report, "rank [12]: ncclAllReduce of 99 f32")

    def test_other_slices_are_lost_in_a_reduce_scatter(self):
        self.assertRegex(self.said("other_slice", 70), "never written.*\n.*\n  kernel twice")

    def test_refusals(self):
        self.assertIn("duplicate GPU: ranks 0 and 1", self.said("one_device", 1))
        self.assertIn("ncclReduceScatter overlap", self.said("overlap", 1))

    def test_a_watchdog_can_end_a_wait(self):
        self.assertEqual(self.said("alone", 0), "")

    def test_each_rank_has_its_log(self):
        self.simulate("--counters", "log", *self.command(2))
        for name in ["log", "log.1"]:
            events = [event for event in json.loads((self.dir / name).read_text())["events"] if "stream" in event]
            self.assertEqual(
                [(event["name"], event.get("bytes"), event["stream"]) for event in events[2:8]],
                [
                    ("ncclAllReduce", 800, 2),
                    ("ncclAllReduce", 400, 2),
                    ("twice", None, 1),
                    ("fill<float>", None, 1),
                    ("ncclReduceScatter", 800, 2),
                    ("ncclAllGather", 800, 2),
                ],
            )


class Device(SimulatorTest):
    def test_launch_limits(self):
        configuration, value = "cudaErrorInvalidConfiguration", "cudaErrorInvalidValue"
        # The arguments: grid.y, threads, dynamic shared bytes, and the bytes asked for beforehand.
        for arch, fits, too_much, error, limit in [
            ("sm_90", [1, 1024, 0, 0], [1, 1025, 0, 0], configuration, "1024 threads"),
            ("sm_90", [65535, 1, 0, 0], [65536, 1, 0, 0], configuration, "65535"),
            ("sm_90", [1, 1, 0, 0], [0, 1, 0, 0], configuration, "a grid of (1,0,1)"),
            ("sm_90", [1, 1, 49152, 0], [1, 1, 49153, 0], value, "limit is 49152"),
            ("sm_90", [1, 1, 232448, 232448], [1, 1, 232449, 232449], value, "sm_90 has 232448"),
            ("sm_80", [1, 1, 166912, 166912], [1, 1, 166913, 166913], value, "sm_80 has 166912"),
            ("sm_86", [1, 1, 101376, 101376], [1, 1, 101377, 101377], value, "sm_86 has 101376"),
            ("sm_90", [1, 64, 0, 0, "bounded"], [1, 65, 0, 0, "bounded"], value, "__launch_bounds__ are 64"),
        ]:
            with self.subTest(limit):
                command = ["--arch", arch, program("device"), "launch"]
                self.assertEqual(self.lines(*command, *fits), ["launch cudaSuccess"])
                result = self.simulate(*command, *too_much)
                self.assertEqual(result.stdout, f"launch {error}\n")
                self.assertRegex(result.stderr, "cannot launch kernel (empty|bounded)")
                self.assertIn(limit, result.stderr)

    def test_the_register_limit_is_read_from_the_machine_code(self):
        command = [program("device", f"{FOR_SIMULATOR} -gencode arch=compute_90,code=sm_90"), "launch", 1]
        self.assertEqual(self.lines(*command, 512, 0, 0, "hungry"), ["launch cudaSuccess"])
        result = self.simulate(*command, 513, 0, 0, "hungry")
        self.assertEqual(result.stdout, "launch cudaErrorLaunchOutOfResources\n")
        self.assertIn("with 128 registers each, the limit is 512", result.stderr)

    def test_the_machine_can_be_chosen(self):
        def describe(*options):
            return self.lines(*options, program("device"), "describe")

        self.assertEqual(describe()[1], "gpusim sm_90: 9.0, 232448 bytes shared, 85899345920 in all")
        self.assertEqual(describe()[2:], ["attributes cudaSuccess", "30 GB cudaSuccess", "30 GB cudaSuccess"])
        self.assertEqual(
            describe("--memory=59_999_999_999")[3:], ["30 GB cudaSuccess", "30 GB cudaErrorMemoryAllocation"]
        )
        self.assertEqual(describe("--devices", 0), ["count cudaErrorNoDevice"])
        for version in [0, 11080]:
            self.assertEqual(describe("--driver", version), ["count cudaErrorInsufficientDriver"])
        self.assertIn("attributes cudaErrorNoKernelImageForDevice", describe("--arch", "sm_75"))
        launched = self.lines("--arch", "sm_75", program("device"), "launch", 1, 1, 0, 0)
        self.assertEqual(launched, ["launch cudaErrorNoKernelImageForDevice"])

    def test_visible_devices(self):
        every = self.lines("--devices", 4, program("device"), "list")
        self.assertEqual(every, [f"{bus} gpusim {bus}" for bus in [1, 2, 3, 4]])
        for visible, numbers in [("3,1", [3, 1]), ("2,4,0", [2]), ("", [])]:
            seen = self.lines("--devices", 4, program("device"), "list", env={"CUDA_VISIBLE_DEVICES": visible})
            self.assertEqual(seen, [every[number] for number in numbers])

    def test_a_seed_reorders_blocks_and_warps(self):
        def tickets(seed):
            return [
                int(word) for word in self.lines("--seed", seed, "--threads", 1, program("device"), "order")[0].split()
            ]

        self.assertEqual(tickets(0), list(range(24)))
        self.assertEqual(tickets(1), tickets(1))
        self.assertNotEqual(tickets(1), tickets(2))
        self.assertEqual(sorted(tickets(1)), list(range(24)))
        self.assertNotEqual(tickets(1)[::2], sorted(tickets(1)[::2]))
        self.assertEqual({second - first for first, second in zip(tickets(1)[::2], tickets(1)[1::2])}, {-1, 1})


class Counters(SimulatorTest):
    def events(self, *command):
        self.simulate("--counters", "log.json", *command)
        return json.loads((self.dir / "log.json").read_text())["events"]

    def counts(self, kernel, *fields):
        events = self.events(program("device"), "requests")
        return [tuple(event[field] for field in fields) for event in events if event.get("name") == kernel]

    def test_the_log_is_in_the_order_of_issue(self):
        events = self.events(program("device"), "requests")
        self.assertEqual(
            events[:5] + events[-2:],
            [
                *({"type": "allocation", "bytes": size} for size in [4096, 512, 64]),
                {"type": "memset", "bytes": 4096},
                {"type": "copy", "bytes": 64, "direction": "to_device", "pinned": True},
                {"type": "copy", "bytes": 16, "direction": "to_host", "pinned": False},
                {"type": "wait"},
            ],
        )
        self.assertEqual({event["type"] for event in events[5:-2]}, {"kernel"})
        # Three blocks of two warps, each of which only returns.
        self.assertEqual(self.counts("empty", "blocks", "threads", "shared_bytes", "instructions"), [(3, 40, 0, 6)])

    def test_sectors(self):
        # A load with a stride of 0, 1, 2 and 32 floats, and one that starts a float late; each then stores 4 sectors.
        fields = "global_requests", "global_sectors", "global_bytes"
        loads = [(1, 4), (4, 128), (8, 128), (32, 128), (5, 128)]
        self.assertEqual(self.counts("global_stride<float>", *fields), [(2, n + 4, size + 128) for n, size in loads])
        self.assertEqual(self.counts("global_stride<float4>", *fields), [(2, 32, 1024)])
        self.assertEqual(self.counts("tile", *fields), [(1, 16, 512)] * 2)

    def test_bank_conflicts(self):
        # Strides of 0, 4, 8, 128 and 132 bytes; then, for wider loads, their own width and twice that.
        self.assertEqual(self.counts("shared_stride<4>", "bank_conflicts"), [(0,), (0,), (1,), (31,), (0,)])
        self.assertEqual(self.counts("shared_stride<8>", "bank_conflicts"), [(0,), (2,)])
        self.assertEqual(self.counts("shared_stride<16>", "bank_conflicts"), [(0,), (4,)])
        # cp.async and ldmatrix of rows 128 bytes apart take 8 passes for each of 4 phases; 144 bytes apart, one.
        self.assertEqual(
            self.counts("tile", "shared_requests", "bank_conflicts", "mma"), [(2, 2 * 4 * 7, 3), (2, 0, 3)]
        )

    def test_matrix_products(self):
        product = {"type": "matmul", "m": 64, "n": 64, "k": 64, "bytes": 2 * (4 * 64 * 64 + 64)}
        self.assertEqual(
            self.events(program("matmul"), "none")[-3:], [{"type": "heuristic"}, product, {"type": "wait"}]
        )


class Run(SimulatorTest):
    def test_other_programs_are_unharmed(self):
        script = f"{program('bugs')} misaligned fixed | cat; exit 3"
        self.assertEqual(self.lines("--counters", "log.json", "sh", "-c", script, status=3), ["right"])
        self.assertIn("misaligned", (self.dir / "log.json").read_text())
        self.simulate("sh", "-c", "kill -SEGV $$", status=-11)

    def test_a_program_built_without_the_flags_is_told_them(self):
        for flags in [
            FOR_SIMULATOR.replace("-cudart shared", ""),
            FOR_SIMULATOR.replace("--no-compress", "-Xfatbin -compress-all"),
            FOR_SIMULATOR.replace("code=compute", "code=sm"),
        ]:
            self.assert_stops([program("device", flags), "order"], FOR_SIMULATOR)

    def test_bad_usage(self):
        for options in [
            ["--arch", "sm_60"],
            ["--seed", "x"],
            ["--ignore", "all"],
            ["--counters", "no/log"],
            ["--fast"],
        ]:
            self.assert_refused([GPUSIM / "run", *options, "true"], "--help", status=2)
        self.assert_refused([GPUSIM / "run"], "no program", status=2)
        self.assertIn("--counters", self.simulate("--help").stdout)
