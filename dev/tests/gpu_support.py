"""Building the CUDA programs for the tests, and running them: in the simulator, unless GPU_RUNNER says otherwise."""

import functools
import json
import os
import shlex
import shutil
import subprocess

from support import ROOT, need

SIMULATOR = ROOT / "dev/gpusim/run"
RUNNER = shlex.split(os.environ.get("GPU_RUNNER", shlex.quote(str(SIMULATOR))))
PRECISIONS = ["BF16", "FP32"]


def need_nvcc():
    need(shutil.which("nvcc"), "nvcc on PATH")


def make(*words, cwd=ROOT):
    result = subprocess.run(
        ["make", *map(str, words)], cwd=cwd, env={**os.environ, "MAKEFLAGS": ""}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "warning" not in result.stderr.lower(), result.stdout + result.stderr
    return result


@functools.cache
def gpu_build(name, precision):
    """The simulator needs only PTX, which is quick to make. gpu-check brings its own builds, in GPU_BUILDS."""
    if "GPU_BUILDS" in os.environ:
        return ROOT / os.environ["GPU_BUILDS"] / precision / name
    need_nvcc()
    folder = f"build/tests/{precision}"
    try:
        make(f"PRECISION={precision}", f"GPU_BUILD={folder}", "GPU_ARCH=", f"{folder}/{name}")
    except AssertionError:
        (ROOT / folder / name).unlink(missing_ok=True)  # or the next run would not see the warning
        raise
    return ROOT / folder / name


def on_gpu(name, precision="BF16"):
    return [*RUNNER, gpu_build(name, precision)]


def simulated(name, *options, precision="BF16"):
    return [SIMULATOR, *options, gpu_build(name, precision)]


def counted(path):
    return json.loads(path.read_text())["events"]
