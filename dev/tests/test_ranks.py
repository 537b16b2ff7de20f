"""Several ranks train the model that one would, and are started right or refused."""

import json
import os
import random
import signal
import time

from gpu_support import counted, simulated
from mpi_support import JobTest, kill, mpirun, ranks_of
from support import ROOT, build, flip_byte, floats, random_proteins, read_safetensors, slow

VARIANTS = {
    "plain": [],
    "accumulated": ["--micro-batch-tokens", 48],
    "sharded": ["--zero-stage", 1],
    "everything": ["--micro-batch-tokens", 48, "--zero-stage", 1, "--recompute", "layer"],
}


class Ranks(JobTest):
    RUN = ("--num-steps", 12, "--val-check-interval", 4, "--global-batch-size", 11)

    def test_2_and_3_ranks_give_the_same_losses(self):
        self.train(*self.RUN)
        for ranks in [2, 3]:
            for name, flags in VARIANTS.items():
                self.train_on(ranks, f"{name}{ranks}", *self.RUN, *flags)
                self.assert_same_curve(f"{name}{ranks}", "results")

    @slow
    def test_up_to_32_ranks_agree_on_tiny(self):
        self.run_program(ROOT / "prepro_uniref", "--fasta", ROOT / "dev/data/proteins.fasta.gz", "--out", "real")
        tiny = [
            ROOT / "train_esm2",
            "--recipe",
            "tiny",
            "--data",
            "real",
            "--num-steps",
            30,
            "--scheduler-num-steps",
            600,
        ]
        self.run_program(*tiny)
        everything = ["--micro-batch-tokens", 256, "--zero-stage", 1, "--recompute", "layer"]
        for ranks in [2, 3, 32]:
            for name, flags in {"plain": [], "everything": everything}.items():
                self.run_program(*mpirun(ranks), *tiny, "--result-dir", f"{name}{ranks}", *flags)
                self.assert_same_curve(f"{name}{ranks}", "results")

    def test_ranks_without_proteins_or_targets_keep_step(self):
        self.make_shards("short", [("a", "M"), ("b", "KW"), ("c", "WAY"), ("d", "ML")])
        flags = ["--data", "short", "--global-batch-size", 2, "--num-steps", 15]
        self.train(*flags)
        self.assertEqual({row["loss"] > 0 for row in self.rows()}, {False, True})
        self.train_on(3, "three", *flags, "--zero-stage", 1)
        self.assert_same_curve("three", "results")

    def test_saved_on_4_resumed_on_3_and_on_1(self):
        self.train(*self.RUN)
        schedule = ["--scheduler-num-steps", 12]
        self.train_on(4, "moved", *self.RUN, *schedule, "--num-steps", 4, "--zero-stage", 1)
        self.train_on(3, "moved", *self.RUN, "--num-steps", 8)
        self.train(*self.RUN, "--result-dir", "moved")
        self.assert_same_curve("moved", "results")

    def test_a_checkpoint_does_not_show_how_many_ranks_wrote_it(self):
        """Steps that are passed over change nothing, so each start only reads the files and writes them again."""
        self.train("--num-steps", 3)
        files = ["model.safetensors", "optimizer.safetensors"]
        expected = [(self.dir / "results/last" / name).read_bytes() for name in files]
        for step, (ranks, stage) in enumerate([(3, 1), (2, 0), (5, 1)], 4):
            self.train_on(ranks, "results", "--num-steps", step, "--skip-steps", "4-9", "--zero-stage", stage)
            self.assertTrue([(self.dir / "results/last" / name).read_bytes() for name in files] == expected, ranks)
        for stage in [0, 1]:
            warm = ["--init-from", "results/last", "--num-steps", 1, "--skip-steps", 1, "--zero-stage", stage]
            self.train_on(3, f"warm{stage}", *warm)
            self.assertTrue((self.dir / f"warm{stage}/last" / files[0]).read_bytes() == expected[0])

    def test_several_nodes_read_a_checkpoint_back(self):
        """Each rank is told that it has a machine of its own. Then rank 1's writes are made to get lost."""
        nodes = "MPI_Comm_split_type(world_link, MPI_COMM_TYPE_SHARED, world.rank, MPI_INFO_NULL, &machine)"
        program = self.trainer_with("host/world.h", nodes, "MPI_Comm_split(world_link, world.rank, 0, &machine)")
        run = [*mpirun(2), *self.command("--keep-checkpoints", 1, program=program)]
        self.run_program(*run, "--num-steps", 2)
        self.trainer_with("host/shared_file.h", "done < count && !file", "done < count && world.rank == 0 && !file")
        self.assertIn(
            "wrong checksum, just after writing it", self.run_program(*run, "--num-steps", 4, status=1).stderr
        )
        self.assertEqual([name for name in self.listing() if "step" in name], ["step_00000002"])

    def test_ranks_with_other_settings_are_refused(self):
        command = [*mpirun(1), *self.command(), ":", "-np", 1, *self.command("--lr", 0.1)]
        self.assertIn("rank 1 has other settings", self.run_program(*command, status=2).stderr)

    def test_damage_in_any_ranks_share_is_found(self):
        self.train_on(3, "results", *self.RUN)
        flip_byte(self.dir / "results/last/optimizer.safetensors", -100)
        self.assertIn("wrong checksum; going back to step 8", self.train_on(3, "results", *self.RUN).stderr)

    def test_start_up_names_each_rank_and_the_link(self):
        result = self.train_on(2, "results", "--num-steps", 1)
        self.assertRegex(result.stderr, rf"rank 0 +{os.uname().nodename}, CPU, cores \d.*\nrank 1 ")
        self.assertRegex(result.stderr, r"link +Open MPI \d.*: [\d.]+ GB/s")
        self.assertEqual([result.stderr.count("step 1/1  loss"), result.stdout], [1, "results/step_00000001\n"])
        self.assertNotIn("warning", result.stderr)

    def test_a_rank_that_is_bound_to_one_core_gets_a_warning(self):
        core = min(os.sched_getaffinity(0))
        log = self.run_program(*mpirun(1), "taskset", "-c", core, *self.command("--num-steps", 1)).stderr
        self.assertEqual("bound to one core; give mpirun --bind-to none" in log, os.cpu_count() > 1, log)

    def test_an_error_is_told_once_with_its_status(self):
        for flags, status, words in [(["--bogus"], 2, "--bogus is unknown"), (["--data", "gone"], 1, "no shards here")]:
            self.assertEqual(self.train_on(3, "results", *flags, status=status).stderr.count(words), 1)

    def test_ranks_must_see_one_result_folder_and_one_data_set(self):
        self.make_shards("other", random_proteins(64), "--seed", 1)
        for flags, words in [
            (["--result-dir", "b"], "file system that all share"),
            (["--data", "other"], "other shards for rank 1"),
        ]:
            command = [*mpirun(1), *self.command(), ":", "-np", 1, *self.command(*flags)]
            self.assertIn(words, self.run_program(*command, status=1).stderr)

    def test_a_launcher_that_cannot_join_the_tasks_is_refused(self):
        srun = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
        self.assert_refused(self.command(), "one of 4 tasks", "srun --mpi=pmix", env=srun)
        self.assert_refused(self.command(), "torchrun", env={"LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "0"})
        self.train("--num-steps", 1, env={"SLURM_NTASKS": "4", "SLURM_PROCID": "0"})  # a batch script is one process

    def test_a_build_without_mpi_does_not_train_copies(self):
        program = build("train_esm2.cu", "-DESM2_PLAIN -O0")
        log = self.run_program(*mpirun(2), *self.command(program=program), status=1).stderr
        self.assertIn("one of 2 ranks, but built without MPI", log)
        self.assertFalse((self.dir / "results").exists())

    def test_weights_that_drift_apart_are_not_saved(self):
        drift = "m->lr = (1 + world.rank * 1e-3) * esm2_learning_rate("
        program = self.trainer_with("train_esm2.cu", "m->lr = esm2_learning_rate(", drift)
        log = self.run_program(*mpirun(2), *self.command("--num-steps", 3, program=program), status=1).stderr
        self.assertIn("the weights of rank 1 differ", log)
        self.assertEqual(list((self.dir / "results").glob("step_*")), [])

    @slow
    def test_a_faulty_sum_is_found_before_step_1(self):
        program = self.trainer_with("cpu/ranks.h", "x, (int)n, MPI_FLOAT", "x, (int)n - 1, MPI_FLOAT")
        log = self.run_program(*mpirun(2), *self.command(program=program), status=1).stderr
        self.assertIn("a sum over the ranks gave", log)
        self.assertFalse((self.dir / "results").exists())


class Faults(JobTest):
    def test_a_signal_to_any_rank_saves_and_exits_75(self):
        """Every step validates, and validation is most of the time, so that is where most of them land."""
        flags = ["--num-steps", 2000, "--val-check-interval", 2, "--global-batch-size", 2, "--zero-stage", 1]
        for rank, number in [(1, signal.SIGTERM), (0, signal.SIGUSR1), (None, signal.SIGUSR1)]:
            before = self.logged()
            job = self.start(*mpirun(2), *self.command(*flags))
            self.wait_until(lambda before=before: self.logged() > before + 3, job)
            kill(job.pid if rank is None else ranks_of(job)[rank], number)
            self.assertEqual(job.wait(120), 75, self.log())
            step = self.rows()[-1]["step"]
            self.assertIn(f"got signal {number.name[3:]}: stopped after step {step};", self.log())
            self.assertEqual(os.readlink(self.dir / "results/last"), f"step_{step:08}")
        end = ["--scheduler-num-steps", 2000, "--num-steps", step + 2]
        for results in ["results", "undisturbed"]:
            self.train_on(2, results, *flags, *end)
        self.assert_same_state("results", "undisturbed")
        self.assertEqual(self.rows(having="val_loss"), self.rows("undisturbed", "val_loss"))

    def test_a_dead_or_hung_rank_ends_the_job(self):
        for number in [signal.SIGKILL, signal.SIGSTOP]:
            job = self.start(*mpirun(2), *self.command(*self.FOREVER, "--step-timeout", 2, "--result-dir", number.name))
            self.wait_until(lambda name=number.name: self.logged(name) > 0, job)
            kill(ranks_of(job)[1], number)
            self.assertNotIn(job.wait(120), [0, 75])
        self.assertRegex(self.log(), r"step \d+: rank 0 on .* waited 2 s.*--step-timeout")

    def test_start_up_and_saves_have_deadlines_of_their_own(self):
        absent = [*mpirun(1), *self.command("--start-timeout", 1), ":", "-np", 1, "sleep", 100]
        self.assertRegex(self.run_program(*absent, status=1).stderr, "start-up: rank 0.*--start-timeout")
        job = self.start(*mpirun(2), *self.command(*self.FOREVER, "--save-timeout", 1))
        self.wait_until(self.logged, job)
        kill(
            ranks_of(job)[1], signal.SIGSTOP
        )  # which holds the step still, while its save gets a file that never opens
        time.sleep(0.2)
        for step in range(self.logged(), self.logged() + 3):
            (self.dir / f"results/.unfinished_step_{step:08}").mkdir()
            os.mkfifo(self.dir / f"results/.unfinished_step_{step:08}/config.json")
        kill(ranks_of(job)[1], signal.SIGUSR1)
        kill(ranks_of(job)[1], signal.SIGCONT)
        self.assertEqual(job.wait(120), 1)
        self.assertRegex(self.log(), r"saving step \d+: .*--save-timeout")

    def kill_repeatedly(self, kills):
        flags = ["--num-steps", 100 * kills, "--checkpoint-interval", 2, "--val-check-interval", 5, "--zero-stage", 1]
        flags += ["--keep-checkpoints", 2]
        rng, during_saves = random.Random(0), 0

        def saving():
            return any((self.dir / "results").glob(".unfinished_*"))

        for number in range(kills):
            before = self.logged() + 4
            job = self.start(*mpirun(2), *self.command(*flags))
            self.wait_until(lambda: "device " in self.log(), job)
            victims = ranks_of(job)
            if number % 5:  # or else it dies as it starts
                self.wait_until(lambda before=before: self.logged() > before, job)
            if number % 2 and number % 5:  # on a fast disk, chance alone seldom hits a save
                self.wait_until(saving, job)
            else:
                time.sleep(rng.uniform(0, 0.005))
            for rank in rng.choice([[0], [1], [0, 1]]):
                kill(victims[rank])
            self.assertNotEqual(job.wait(120), 0)
            self.assertNotIn("warning", self.log())
            during_saves += saving()
        end = ["--scheduler-num-steps", 100 * kills, "--num-steps", self.logged() + 5]
        for results in ["results", "undisturbed"]:
            self.train_on(2, results, *flags, *end)
        self.assert_same_state("results", "undisturbed")
        self.assertEqual(self.curve(), self.curve("undisturbed"))
        self.assertEqual(
            *([name for name in self.listing(run) if "step" in name] for run in ["results", "undisturbed"])
        )
        return during_saves

    def test_killed_ranks_lose_nothing(self):
        self.kill_repeatedly(4)

    @slow
    def test_fifty_kills_lose_nothing(self):
        self.assertGreater(self.kill_repeatedly(50), 4)

    def test_a_disk_that_is_full_for_one_rank_loses_nothing(self):
        flags = ["--num-steps", 8, "--val-check-interval", 4]
        self.train_on(2, "undisturbed", *flags)
        self.train_on(2, "results", *flags, "--num-steps", 4, "--scheduler-num-steps", 8)
        job = self.start(*mpirun(2), *self.command(*self.FOREVER))
        self.wait_until(lambda: self.logged() > 5, job)
        self.run_program("prlimit", "--pid", ranks_of(job)[1], "--fsize=5000")
        kill(job.pid, signal.SIGUSR1)
        self.assertEqual(job.wait(120), 1)
        self.assertRegex(self.log(), "rank 1 on .*model.safetensors: File too large; make room")
        self.assertEqual([name for name in self.listing() if "step" in name], ["step_00000004"])
        self.train_on(2, "results", *flags)
        self.assert_same_state("results", "undisturbed")


class Gpus(JobTest):
    """In the simulator, whose NCCL keeps the order of streams."""

    RUN = ("--num-steps", 4, "--val-check-interval", 2, "--global-batch-size", 7, "--micro-batch-tokens", 256)

    def on_gpus(self, ranks, results, *flags, options=(), precision="FP32", **more):
        program = simulated("train_esm2", "--devices", ranks, "--threads", 1, *options, precision=precision)
        return self.run_program(
            *mpirun(ranks), *program, *self.SMALL, *self.SHAPE, *self.RUN, "--result-dir", results, *flags, **more
        )

    def test_gpu_ranks_give_the_cpus_losses(self):
        self.train(*self.RUN)
        for seed, (ranks, name) in enumerate([(2, "plain"), (2, "everything"), (3, "accumulated"), (3, "sharded")]):
            self.on_gpus(ranks, name, *VARIANTS[name], options=["--seed", seed])
            self.assert_same_curve(name, "results")

    @slow
    def test_32_gpus(self):
        batch = ["--global-batch-size", 40, "--num-steps", 2]
        self.train(*self.RUN, *batch)
        for name in ["plain", "everything"]:
            log = self.on_gpus(32, name, *batch, *VARIANTS[name]).stderr
            self.assert_same_curve(name, "results")
        self.assertRegex(log, r"rank 3 .*GPU 3 (?s:.*)NCCL 2\.\d+")
        self.on_gpus(32, "bf16", *batch, "--micro-batch-tokens", 0, precision="BF16")
        self.assert_same_curve("bf16", "results", 3e-2)

    def test_sharded_bf16_keeps_fp32_weights_and_repeats(self):
        for seed in [1, 2]:
            self.on_gpus(2, f"seed{seed}", "--zero-stage", 1, options=["--seed", seed], precision="BF16")
        self.assert_same_state("seed1", "seed2")
        self.on_gpus(2, "whole", "--num-steps", 2, "--scheduler-num-steps", 4, precision="BF16")
        self.on_gpus(2, "whole", precision="BF16")  # a sum of two is the same in either order
        sharded, whole = (read_safetensors(self.dir / name / "last/model.safetensors") for name in ["seed1", "whole"])
        self.assertLess(
            max(abs(a - b) for name in whole for a, b in zip(floats(sharded[name]), floats(whole[name]))), 1e-7
        )

    def test_a_blocks_sum_starts_before_the_blocks_below_it_are_done(self):
        self.on_gpus(2, "results", "--micro-batch-tokens", 48, options=["--counters", "counts.json"])
        events = [event for event in counted(self.dir / "counts.json") if event["type"] in ("kernel", "collective")]
        marks = {"collective": "R", "attention_keys": "b", "embedding_backward": "e", "adamw": "U"}
        order = "".join(mark for e in events for word, mark in marks.items() if word in e["type"] + e["name"])
        self.assertRegex(order, "U(bbe)+bRRbReRRU")  # head and block 1, block 0, the embedding, the totals
        streams = {
            kind: {event["stream"] for event in events if event["type"] == kind} for kind in ["kernel", "collective"]
        }
        self.assertTrue(streams["collective"] - streams["kernel"])

    def test_each_rank_gets_a_gpu_of_its_own_or_an_error(self):
        def run(first, second, results, status):
            one = [
                *simulated("train_esm2", "--devices", 8, precision="FP32"),
                *self.SMALL,
                *self.SHAPE,
                *self.RUN,
                "--num-steps",
                1,
                "--result-dir",
                results,
            ]
            command = [*mpirun(1), "env", f"CUDA_VISIBLE_DEVICES={first}", *one]
            return self.run_program(
                *command, ":", "-np", 1, "env", f"CUDA_VISIBLE_DEVICES={second}", *one, status=status
            ).stderr

        self.assertRegex(run("4,5,6", "4,5,6", "all", 0), r"rank 0 .*GPU 0 .*\nrank 1 .*GPU 1 ")
        self.assertRegex(run("4", "5", "own", 0), r"--gpu-bind=none(?s:.*)rank 1 .*GPU 0 ")
        self.assertIn("ranks 0 and 1 both have GPU 0", run("4", "4", "same", 1))
        self.assertIn("which has 2 GPUs", self.on_gpus(3, "few", options=["--devices", 2], status=1).stderr)
        self.assertFalse((self.dir / "same").exists() or (self.dir / "few").exists())

    def test_the_smallest_card_decides_the_micro_batch(self):
        flags = [*self.SMALL, *self.SHAPE, "--global-batch-size", 400, "--num-steps", 1, "--skip-steps", 1]
        large, small = (
            simulated("train_esm2", "--devices", 2, "--memory", size, precision="FP32")
            for size in [80 << 30, (6 << 30) + 50_000_000]
        )
        self.run_program(*mpirun(1), *large, *flags, ":", "-np", 1, *small, *flags)
        chosen = json.loads((self.dir / "results/run.json").read_text())["micro_batch_tokens"]
        plan = self.run_program(*large, *flags, "--dry-run", "--ranks", 2, "--device-memory", 6 + 50e6 / 2**30).stdout
        self.assertIn(f"x up to {chosen:,} tokens", plan)
        self.assertTrue(256 <= chosen < 200 * 48, chosen)
