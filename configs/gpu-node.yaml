# One node. With eight GPUs this gives two data-parallel replicas.
#   failslow-run --config configs/gpu-node.yaml
format: 1
device: cuda
tp: 2
pp: 2
precision: bf16  # Before Ampere, use fp16.
preflight: true
