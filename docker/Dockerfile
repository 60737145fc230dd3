# The GPU image. NVIDIA's base brings PyTorch, NCCL, Apex, Transformer Engine and a compiler.
#   docker build -f docker/Dockerfile -t failslow .
# Each release of Megatron goes with one base. For a release that is not listed, name its base:
#   --build-arg MEGATRON_CORE=VERSION --build-arg BASE=IMAGE
ARG MEGATRON_CORE=0.16.1
ARG BASE=base-for-megatron-${MEGATRON_CORE}

FROM nvcr.io/nvidia/pytorch:25.11-py3 AS base-for-megatron-0.16.1
FROM nvcr.io/nvidia/pytorch:26.02-py3 AS base-for-megatron-0.17.1
FROM nvcr.io/nvidia/pytorch:26.04-py3 AS base-for-megatron-0.18.2
FROM nvcr.io/nvidia/pytorch:26.06-py3 AS base-for-megatron-0.19.2

FROM ${BASE}
ARG MEGATRON_CORE

RUN apt-get update \
    && apt-get install -y --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/failslow
RUN pip install --no-cache-dir "megatron-core==${MEGATRON_CORE}" /opt/failslow

WORKDIR /data
CMD ["failslow-run"]
