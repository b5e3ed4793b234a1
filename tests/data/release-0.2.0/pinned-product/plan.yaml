# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 384db078019a0274ef914ae2b8b52e0b2fdcecb62cb06a94c873b09bc5a729f5
  graph_sha256: 196f6c6f47180c6efe0f10c55789c25013d8e334e10ddca96afbb402b856792a
platform:
  tensorrt: '8.5'
  jetpack: '5.1'
target: fp16
layers:
- dtype: fp32
  device: gpu
  reason: overflow
  nodes: [hot, relu2, pool, flat, head]
gpu_nodes: []
scales: []
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [1, 3, 12, 12]
  bytes: 1728
outputs:
- name: y
  type: float32
  shape: [1, 5]
  bytes: 20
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
  error: 0.000185
  rule: relative L2 error of 'y'
  bound: 0.0482
  headroom: 4.0
  minimal: shown on emulator
  engine: absent
