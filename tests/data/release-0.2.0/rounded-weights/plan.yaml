# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 8022102e57c3a96e177b83b005a6afc058ae6c7ea5172427c1b66f4046bccb40
  graph_sha256: 0e36ba4c3a6a18270a86add594037267bffd4a73fe244c51d062dbcde5da5f28
target: fp16
layers: []
fp32_nodes: []
gpu_nodes: []
scales: []
rounded_weights:
  file: plan.weights.npz
  sha256: e532e12ef936de5dd9caf23d6c4f3e22ff716c3bd129ec421849a12cfe510087
options: {tolerance: 0.0007}
inputs:
- name: x
  type: float32
  shape: [4, 64]
  bytes: 1024
outputs:
- name: y
  type: float32
  shape: [4, 8]
  bytes: 128
environment:
  precfix: 0.2.0
  gpu_present: false
  dla_cores: 0
  builds: false
  runs: false
  obstacle: --no-engine was given
verified:
  verdict: passed
  backend: emulator
  emulated: true
  inputs: real
  samples: 8
  held_out: 2
  error: 0.000443
  rule: relative L2 error of 'y'
  bound: 0.983
  headroom: 4.0
  minimal: shown on emulator
  engine: absent
