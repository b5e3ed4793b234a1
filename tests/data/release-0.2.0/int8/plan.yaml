# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 2a7ce585fff51b7c38c9f2e28fa8866f894f18b7cbfe8ede9db28d695de170e5
  graph_sha256: 3797e3711707ec5cf00c9516c618156b23a68b742e1f61c0beb603882d8a8922
target: int8
layers:
- dtype: int8
  device: gpu
  reason: speed
  nodes: [first, third]
- dtype: fp16
  device: gpu
  reason: quantization
  nodes: [fragile]
fp32_nodes: []
gpu_nodes: []
scales: []
int8_ranges:
  x: 1.0
  a: 2.972
  d: 1.046
  y: 1.442
rounded_weights:
  file: plan.weights.npz
  sha256: cf1e969ba0ba3230dfadf9cb8ac7e9984c85684f6d21d8bccf62255d8ca92ba6
options: {tolerance: 0.05}
inputs:
- name: x
  type: float32
  shape: [1, 16, 8, 8]
  bytes: 4096
outputs:
- name: y
  type: float32
  shape: [1, 16, 6, 6]
  bytes: 2304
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
  error: 0.0157
  rule: relative L2 error of 'y'
  bound: 0.941
  headroom: 4.0
  minimal: shown on emulator
  engine: absent
