#!/usr/bin/env bash
# Installs the optional tools on Debian or Ubuntu. Building and training need none of them.
#
#     dev/install-tools.sh [compilers] [linters] [python] [mpi] [slurm] [data] [arm] [cutlass] [cuda12]   all by default
#
# The Python packages (PyTorch among them: about 6 GB) go into $VENV, by default ~/.cache/esm2.c/venv. Arm's zlib,
# CUTLASS and a second CUDA go into ~/.cache/esm2.c, the last by micromamba. The main CUDA toolkit is not installed here.
set -euo pipefail
cd "$(dirname "$0")/.."
cache="$HOME/.cache/esm2.c"
venv="${VENV:-$cache/venv}"

apt_install() {
    local missing=() root=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || root=(sudo)
    "${root[@]}" apt-get update -qq
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

[ $# -gt 0 ] || set -- compilers linters python mpi slurm data arm cutlass cuda12
for group in "$@"; do
    case "$group" in
    compilers) apt_install gcc g++ make zlib1g-dev python3 curl clang llvm libclang-rt-dev libomp-dev libopenblas-dev ;;
    arm) # a cross compiler and an emulator. zlib is unpacked aside, so the system keeps its one architecture.
        [ "$(uname -m)" = aarch64 ] || apt_install gcc-aarch64-linux-gnu libc6-dev-arm64-cross
        apt_install qemu-user
        [ -d "$cache/arm64/usr" ] || (
            mkdir -p "$cache/arm64/partial" && cd "$cache/arm64"
            arm=(-qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 "-oDir::State::Lists=$PWD" "-oDir::Cache=$PWD")
            apt-get "${arm[@]}" update && apt-get "${arm[@]}" download zlib1g-dev && dpkg -x zlib1g-dev_*.deb .
        )
        ;;
    linters) apt_install git clang-format clang-tidy clang-tidy-22 libomp-dev shellcheck ;;
    python)
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
        [ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
        "$venv/bin/pip" install --quiet --requirement dev/requirements.txt
        ;;
    mpi) apt_install openmpi-bin libopenmpi-dev ;;
    slurm) apt_install slurmctld slurmd slurm-client munge ;;
    data) # the source of dev/data, and what tests and times the readers
        apt_install mmseqs2-examples mmseqs2 seqkit time sqlite3 strace
        ;;
    cutlass) # NVIDIA's own kernels, which the simulator has to get right
        [ -d "$cache/cutlass" ] || python3 -m pip install --quiet --no-deps --target "$cache/cutlass" nvidia-cutlass==4.2.0.0
        ;;
    cuda12)
        [ -d "$cache/cuda12" ] || micromamba create --quiet --yes --prefix "$cache/cuda12" --channel conda-forge \
            cuda-version=12.9 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-cccl cuda-nvtx-dev libcublas-dev
        ;;
    *)
        echo "install-tools.sh: '$group' is unknown; the top of this script lists the choices" >&2
        exit 2
        ;;
    esac
done
