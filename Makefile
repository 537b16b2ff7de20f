# make            builds prepro_uniref, train_esm2, infer_esm2 and test_esm2
# make train_esm2cu infer_esm2cu test_esm2cu    builds them for NVIDIA GPUs
# make gpu-check  tests and times everything on a GPU; make gpusim builds the simulator, for machines without one
# make demo       preprocesses a sample of real proteins and trains a tiny model, under demo/
# make test       runs every test that this machine's tools allow; make test-full adds the slow ones
# make fuzz       fuzzes each reader for five minutes; needs clang
# make slurm-check  runs the sbatch files under a private one-node Slurm
# make bench      measures speed and memory beside PyTorch, gzip and seqkit
# make install    copies the programs, the header and the manual to PREFIX, by default /usr/local
# make dist       packs the last commit as build/esm2.c-VERSION.tar.gz
# make tutorial   brings the numbers and links of docs/tutorial.md up to date
# make lint       runs the linters; make format fixes the layout
#
# Options; changing one rebuilds:
#   CC=clang                 the compiler
#   ARCH=-march=x86-64-v3    the instruction set; by default, this machine's
#   BLAS=-lopenblas          use a CBLAS for the matrix products, given its link flags
#   OPS=plain                use only the textbook loops of cpu/plain.h
#   OPENMP=                  build without threads
#   MPI=  NCCL=              build without them, though they are installed; MPICC=PATH names another OpenMPI
#   PRECISION=FP32           GPU: fp32 in place of bf16
#   GPU_ARCH="80 90"         GPU: the cards to build for; by default this machine's, or without one, all
#   NVCC=/opt/cuda/bin/nvcc  GPU: the toolkit; by default that of CUDA_HOME, of PATH, or in /usr/local/cuda

CFLAGS ?= -O2 -g
PYTHON ?= python3
VENV ?= $(HOME)/.cache/esm2.c/venv
export CC VENV

# Gives the first flag of a list with which a C program builds.
first_that_builds = $(shell for flag in $(1); do \
    printf '$(2)' | $(CC) -Werror -x c - $$flag -o /dev/null 2>/dev/null && echo $$flag && break; done)
ifeq ($(origin ARCH),undefined)
ARCH := $(call first_that_builds,-march=native -mcpu=native,int main(void) { return 0; })
endif
ifeq ($(origin OPENMP),undefined)
OPENMP := $(call first_that_builds,-fopenmp,\043include <omp.h>\nint main(void) { return omp_get_max_threads(); })
endif
ZLIB := $(call first_that_builds,-lz,\043include <zlib.h>\nint main(void) { return !zlibVersion(); })

# Only the trainer uses MPI. OpenMPI's compiler wrapper says where it is.
MPICC ?= mpicc
ifeq ($(origin MPI),undefined)
MPI := $(shell $(MPICC) --showme:version >/dev/null 2>&1 && echo yes)
endif
ifneq ($(MPI),)
MPI_LIBRARY_PATH := $(shell $(MPICC) --showme:libdirs)
MPI_FLAGS := -DESM2_MPI -DOMPI_SKIP_MPICXX $(addprefix -isystem ,$(shell $(MPICC) --showme:incdirs)) \
    $(MPI_LIBRARY_PATH:%=-L%) $(MPI_LIBRARY_PATH:%=-Xlinker -rpath -Xlinker %) -lmpi
endif

# Fused multiply-adds are half of the speed. Nothing else may reorder the arithmetic: no -ffast-math.
MATH := -ffp-contract=fast -fno-math-errno
WARNINGS := -Wall -Wextra -Wshadow -Wno-psabi -Wno-unknown-pragmas
DEFINES := -D_FILE_OFFSET_BITS=64 $(if $(BLAS),-DESM2_CBLAS) $(if $(filter plain,$(OPS)),-DESM2_PLAIN)
COMPILE := $(CC) -std=gnu11 $(CPPFLAGS) $(CFLAGS) $(ARCH) $(or $(OPENMP),-fopenmp-simd) -pthread $(MATH) $(WARNINGS) $(DEFINES)
LIBRARIES := $(LDFLAGS) $(BLAS) -lz -lm

PROGRAMS := prepro_uniref train_esm2 test_esm2 infer_esm2
GPU_PROGRAMS := train_esm2cu test_esm2cu infer_esm2cu
HEADERS := esm2.cuh $(wildcard cpu/*.h host/*.h)

.PHONY: all demo test test-full fuzz gpusim gpu-check has-nccl slurm-check bench install dist tutorial lint format clean always
.DELETE_ON_ERROR:

all: $(PROGRAMS)

prepro_uniref: prepro_uniref.c $(HEADERS) build/options
	$(COMPILE) $< -o $@ $(LIBRARIES)

train_esm2 test_esm2 infer_esm2: %: %.cu $(HEADERS) build/options
	$(COMPILE) -x c $< -x none -o $@ $(LIBRARIES) $(if $(findstring train,$@),$(MPI_FLAGS))

vpath %.c dev/bench dev/tutorial
build/%: %.c $(HEADERS) build/options
	$(COMPILE) $< -o $@ $(LIBRARIES)

# Holds the command line, and is touched only when that changes.
build/options: always
	@$(if $(ZLIB)$(LDFLAGS)$(CPPFLAGS),,echo "cannot build with $(CC) and zlib; on Debian: apt install gcc zlib1g-dev" >&2; exit 1)
	@mkdir -p build
	@echo '$(COMPILE) $(LIBRARIES) $(MPI_FLAGS)' | cmp -s - $@ || { echo '$(COMPILE) $(LIBRARIES) $(MPI_FLAGS)' > $@; \
	    echo "compiler: $(CC) $(ARCH); OpenMP: $(if $(OPENMP),yes,no, so one thread); BLAS: $(or $(BLAS),built in); MPI: $(or $(MPI),no)"; }

# ----------------------------------------------------------------------------------------------------------------------
# CUDA. These variables are worked out only when a GPU target needs them.

PRECISION ?= BF16
NVCC ?= $(firstword $(wildcard $(CUDA_HOME:%=%/bin/nvcc)) $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
NVCCFLAGS ?= -O2
GPU_BUILD ?= build/cuda
once = $(eval $(1) := $$(shell ($$($(1)_COMMAND)) 2>/dev/null))$($(1))

# The folder with cuda_runtime.h and its libraries beside it, as nvcc itself names it.
TOOLKIT_COMMAND = $(NVCC) --dryrun -E -x cu /dev/null 2>&1 | sed -n 's|^.. INCLUDES="-I\([^"]*\)/include".*|\1|p'
TOOLKIT = $(call once,TOOLKIT)
CUDA_LIBRARY_PATH = $(realpath $(firstword $(wildcard $(TOOLKIT:%=%/lib64) $(TOOLKIT:%=%/lib))))
KNOWN_ARCH_COMMAND = $(NVCC) --list-gpu-code | sed 's/sm_//'
KNOWN_ARCH = $(call once,KNOWN_ARCH)
NVIDIA_SMI ?= nvidia-smi
SEEN_ARCH_COMMAND = ($(NVIDIA_SMI) --query-gpu=compute_cap --format=csv,noheader) | grep -E '^[0-9]+\.[0-9]$$' | tr -d . | sort -nu
SEEN_ARCH = $(call once,SEEN_ARCH)
OLDEST_ARCH = $(if $(filter FP32,$(PRECISION)),75,80)
USABLE_ARCH = $(filter-out 50 52 53 60 61 62 70 72 $(if $(filter 80,$(OLDEST_ARCH)),75),$(KNOWN_ARCH))
GPU_ARCH ?= $(or $(filter $(USABLE_ARCH),$(SEEN_ARCH)),$(filter $(USABLE_ARCH),75 80 86 89 90 100 120))

# Every card's code is made from one PTX, the assembly language that all of them share. The program carries that too,
# as text: a newer card compiles it at the start, and dev/gpusim executes it.
CODE = $(foreach code,$(GPU_ARCH:%=sm_%) compute_$(OLDEST_ARCH),-gencode arch=compute_$(OLDEST_ARCH),code=$(code))
CUDA_COMPILE = $(NVCC) -std=c++17 $(CPPFLAGS) $(NVCCFLAGS) $(CODE) --threads 0 --no-compress -cudart shared \
    -Xcompiler -Wall,-Wextra,-Wshadow,-Wno-unknown-pragmas,-pthread -D_FILE_OFFSET_BITS=64 \
    $(if $(filter FP32,$(PRECISION)),-DESM2_FP32)
CUDA_LIBRARIES = $(LDFLAGS) $(CUDA_LIBRARY_PATH:%=-Xlinker -rpath,%) -lcublasLt -lz -ldl

# Several GPUs need both MPI and NCCL. NCCL_HOME is for one that the compiler does not find by itself.
NCCL_PATHS = $(NCCL_HOME:%=-I%/include) $(NCCL_HOME:%=-L%/lib) $(NCCL_HOME:%=-Xlinker -rpath,%/lib)
HAS_NCCL_COMMAND = printf '\043include <nccl.h>\n' | $(NVCC) $(CPPFLAGS) $(NCCL_HOME:%=-I%/include) -E -x c++ - -o /dev/null && echo yes
NCCL ?= $(call once,HAS_NCCL)
TEAM_FLAGS = $(MPI_FLAGS) $(if $(and $(MPI),$(NCCL)),-DESM2_NCCL $(NCCL_PATHS) -lnccl)

$(GPU_PROGRAMS): %cu: %.cu $(HEADERS) $(GPU_BUILD)/options
	$(CUDA_COMPILE) $< -o $@ $(CUDA_LIBRARIES) $(if $(findstring train,$*),$(TEAM_FLAGS))

# Tests and benchmarks, which give each set of options a GPU_BUILD of its own.
vpath %.cu dev/tests dev/bench dev/gpu_check
GPU_INPUTS := $(HEADERS) $(wildcard dev/tests/*.h) $(GPU_BUILD)/options
$(GPU_BUILD)/%: %.cu $(GPU_INPUTS)
	$(CUDA_COMPILE) $< -o $@ $(CUDA_LIBRARIES) $(if $(findstring train,$*),$(TEAM_FLAGS)) \
	    $(if $(filter all_reduce,$*),$(NCCL_PATHS) -lnccl)

$(GPU_BUILD)/test_model: dev/tests/test_model.c $(GPU_INPUTS)
	$(CUDA_COMPILE) -x cu $< -o $@ $(CUDA_LIBRARIES)

$(GPU_BUILD)/options: always
	@$(if $(filter BF16 FP32,$(PRECISION)),,echo "PRECISION is BF16 or FP32, not $(PRECISION)" >&2; exit 1)
	@$(if $(KNOWN_ARCH),,echo "cannot run nvcc; install or module load CUDA 12 or 13, or give NVCC=PATH" >&2; exit 1)
	@$(if $(filter-out $(USABLE_ARCH),$(GPU_ARCH)),echo "GPU_ARCH takes $(USABLE_ARCH) in $(PRECISION); 75 needs PRECISION=FP32" >&2; exit 1)
	@mkdir -p $(@D)
	@echo '$(CUDA_COMPILE) $(CUDA_LIBRARIES) $(TEAM_FLAGS)' | cmp -s - $@ || { \
	    printf '#include <cublasLt.h>\n#include <nvtx3/nvToolsExt.h>\n#include <zlib.h>\n' | \
	    $(NVCC) $(CPPFLAGS) -arch=sm_80 -E -x c++ - -o /dev/null || { \
	    echo "$(NVCC) lacks a header above; install cuBLAS, NVTX or zlib, or give CPPFLAGS=-IDIR LDFLAGS=-LDIR" >&2; exit 1; }; \
	    echo '$(CUDA_COMPILE) $(CUDA_LIBRARIES) $(TEAM_FLAGS)' > $@; \
	    echo "CUDA $$($(NVCC) --version | sed -n 's/.*release \([0-9.]*\).*/\1/p') and cuBLASLt: $(NVCC);" \
	        "$(PRECISION) for $(if $(GPU_ARCH),$(GPU_ARCH:%=sm_%) and )PTX; GPU here: $(or $(SEEN_ARCH:%=sm_%),none);" \
	        "MPI: $(or $(MPI),no); NCCL: $(or $(NCCL),no)"; }

gpusim:
	$(MAKE) -C dev/gpusim

gpu-check:
	$(PYTHON) dev/gpu_check/run.py

has-nccl:
	@echo $(NCCL)

# ----------------------------------------------------------------------------------------------------------------------

demo/shards/manifest.json: dev/data/proteins.fasta.gz | prepro_uniref
	./prepro_uniref --fasta $< --out demo/shards --valid-fraction 0.1 --overwrite

demo: demo/shards/manifest.json train_esm2
	./train_esm2 --recipe tiny --data demo/shards --result-dir demo/results
	@echo 'The model opens in transformers: AutoModelForMaskedLM.from_pretrained("demo/results/best")'

test: all
	$(PYTHON) dev/tests/run.py $(if $(NO_SKIPS),--no-skips) $(ONLY)

test-full: all
	$(PYTHON) dev/tests/run.py --full $(if $(NO_SKIPS),--no-skips) $(ONLY)

fuzz:
	$(PYTHON) dev/fuzz/fuzz.py $(ONLY)

slurm-check: all
	dev/slurm/check.sh

bench: all build/peak build/balance
	$(VENV)/bin/python dev/bench/speed.py
	$(VENV)/bin/python dev/bench/embed.py
	$(PYTHON) dev/bench/prepro.py speed
	$(if $(MPI),$(PYTHON) dev/bench/ranks.py)

# GPU programs are installed if they have been built. The tests stay with the checkout, which has their references.
PREFIX ?= /usr/local
TO = $(DESTDIR)$(PREFIX)
install: $(filter-out test_%,$(PROGRAMS) $(wildcard $(GPU_PROGRAMS)))
	install -d "$(TO)/bin" "$(TO)/include/esm2.c/cpu" "$(TO)/share/doc/esm2.c/docs"
	install $^ dev/download_uniref.sh "$(TO)/bin"
	install -m 644 esm2.cuh "$(TO)/include/esm2.c"
	install -m 644 cpu/*.h "$(TO)/include/esm2.c/cpu"
	install -m 644 README.md LICENSE "$(TO)/share/doc/esm2.c"
	install -m 644 docs/* "$(TO)/share/doc/esm2.c/docs"

RELEASE = esm2.c-$(shell sed -n 's/.*ESM2_VERSION "\(.*\)"/\1/p' host/version.h)
dist:
	@test -e .git || { echo "make dist needs a git checkout" >&2; exit 1; }
	@git diff --quiet HEAD || echo "warning: changes that are not committed are left out" >&2
	@mkdir -p build
	git archive --prefix=$(RELEASE)/ --output=build/$(RELEASE).tar.gz HEAD

tutorial: build/walk
	build/walk | $(PYTHON) dev/tutorial/refresh.py

lint:
	dev/lint.sh

format:
	dev/lint.sh --fix

clean:
	rm -rf $(PROGRAMS) $(GPU_PROGRAMS) build
