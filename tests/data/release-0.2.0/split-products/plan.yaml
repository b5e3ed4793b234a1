# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: c6c613f10b3f7959ecd22f2e40a5308a50f3ebfb38b290da8c27a996beec9e48
  graph_sha256: 6490ff3561944309acb73c09e0305225c17dd8aef6f95587a9092d348385855b
platform:
  tensorrt: rtx
target: fp16
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [angles, sine]
gpu_nodes: []
split_products: [angles]
scales: []
rounded_weights:
  file: plan.weights.npz
  sha256: 124aa74637a36168f58708e70db791664c00d8e6a68a77197b25646ab2991e4e
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [64, 64]
  bytes: 16384
outputs:
- name: y
  type: float32
  shape: [64, 64]
  bytes: 16384
environment:
  precfix: 0.2.0
  machine: x86_64
  module: tensorrt_rtx
  version: 10.3.0
  gpu_present: true
  gpu: Stand-in
  dla_cores: 0
  builds: true
  runs: true
verified:
  verdict: passed
  backend: tensorrt
  emulated: false
  inputs: real
  samples: 8
  held_out: 2
  error: 0.000347
  rule: relative L2 error of 'y'
  bound: 0.116
  headroom: 4.0
  minimal: shown on tensorrt
  latency_ms: 1.1
  engine: absent
