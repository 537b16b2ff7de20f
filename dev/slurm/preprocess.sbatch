#!/usr/bin/env bash
# Turns proteins into shards, on one node and without a GPU.
#
#     sbatch [sbatch's flags] dev/slurm/preprocess.sbatch --fasta uniref50.fasta.gz [prepro_uniref's other flags]
#
# From the environment: ESM2_IMAGE and ESM2_MOUNTS as in train.sbatch, and
#   ESM2_PREPRO   the program [./prepro_uniref, or the image's]
#
#SBATCH --job-name=esm2-preprocess
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
# At up to 48 bytes a record, UniRef50 and UniRef90 together take 12 GB. UniRef50 alone takes 2 GB.
#SBATCH --mem=16G
#SBATCH --time=2:00:00
#SBATCH --output=%x-%j.log
set -euo pipefail
: "${SLURM_JOB_ID:?submit this file with sbatch}"

launch=(srun --mpi=none --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
program=./prepro_uniref
if [ -n "${ESM2_IMAGE:-}" ]; then
    launch+=(--container-image="$ESM2_IMAGE" --container-workdir="$PWD")
    launch+=(--container-mounts="$PWD:$PWD${ESM2_MOUNTS:+,$ESM2_MOUNTS}")
    program=prepro_uniref
fi
exec "${launch[@]}" "${ESM2_PREPRO:-$program}" "$@"
