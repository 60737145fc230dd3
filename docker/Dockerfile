# The GPU image. NVIDIA's base brings PyTorch, NCCL, Apex, Transformer Engine and a compiler.
#   docker build -f docker/Dockerfile -t failslow .
FROM nvcr.io/nvidia/pytorch:25.11-py3

ARG MEGATRON_CORE=0.16.1

RUN apt-get update \
    && apt-get install -y --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/failslow
RUN pip install --no-cache-dir "megatron-core==${MEGATRON_CORE}" /opt/failslow

WORKDIR /data
CMD ["failslow-run"]
