# Nodes of eight GPUs on a RoCE network. Run the same line on each.
#   failslow-run --config configs/roce.yaml --ckpt-dir /shared/run1
format: 1
device: cuda
tp: 8
pp: 2
precision: bf16
preflight: true
master_port: 29500-29510
env:
  # Often RoCE v2 over IPv4, but it differs between clusters: check with show_gids.
  # NCCL 2.21 and later choose an index themselves, so try without this line first.
  NCCL_IB_GID_INDEX: 3
  # The adapters for training traffic, and the interface over which ranks first meet.
  NCCL_IB_HCA: mlx5
  NCCL_SOCKET_IFNAME: ^lo,docker
