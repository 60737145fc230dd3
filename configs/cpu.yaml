# A small model in two pipeline stages, on any machine.
#   failslow-run --config configs/cpu.yaml
format: 1
device: cpu
preset: cpu
tp: 1
pp: 2
