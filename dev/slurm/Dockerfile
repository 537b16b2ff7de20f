# train_esm2cu and prepro_uniref with CUDA, NCCL and OpenMPI, for Enroot and Pyxis. From the repository's root:
#
#     docker build --file dev/slurm/Dockerfile --tag esm2 .
#     enroot import --output esm2.sqsh dockerd://esm2
#
# On AWS, add --build-arg EFA_INSTALLER=1.43.2 (or later) for libfabric and the aws-ofi-nccl plugin.
#
# This file has never been built.

# NVIDIA's devel images hold nvcc, cuBLAS, NVTX and NCCL.
ARG BASE=nvcr.io/nvidia/cuda:12.8.1-devel-ubuntu22.04
FROM ${BASE}

ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates curl make zlib1g-dev openmpi-bin libopenmpi-dev ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# The kernel module and the limits are the host's, and there is no device to verify during a build.
ARG EFA_INSTALLER=
RUN if [ -n "$EFA_INSTALLER" ]; then \
        cd /tmp \
        && curl -fsSL -o efa.tar.gz "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_INSTALLER.tar.gz" \
        && tar -xf efa.tar.gz && cd aws-efa-installer && apt-get update \
        && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify \
        && find /opt/amazon/ofi-nccl -name 'libnccl-net*.so' -printf '%h\n' | grep . > /etc/ld.so.conf.d/esm2-efa.conf \
        && echo /opt/amazon/efa/lib >> /etc/ld.so.conf.d/esm2-efa.conf && ldconfig \
        && rm -rf /tmp/efa.tar.gz /tmp/aws-efa-installer /var/lib/apt/lists/*; \
    fi

# The image's PMIx is seldom the release that Slurm was built with, and then they cannot share memory.
ENV PMIX_MCA_gds=hash

WORKDIR /opt/esm2.c
COPY Makefile esm2.cuh prepro_uniref.c train_esm2.cu ./
COPY cpu cpu
COPY host host
# ARCH is empty because the nodes' processors may not be the builder's.
RUN make ARCH= prepro_uniref train_esm2cu && install prepro_uniref train_esm2cu /usr/local/bin
