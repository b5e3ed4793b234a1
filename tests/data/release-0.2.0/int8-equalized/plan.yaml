# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 1796b274b12c75e6e1c5f4ccd0a4e5c75978b3584decf5ded2c4fdc8a4935310
  graph_sha256: f4bda6a8db9958cc947523b6c7c8b519605486c856ca62c9a1add045bc217dea
platform:
  tensorrt: '8.5'
  jetpack: '5.1'
target: int8
rewrites:
- equalize-channels
layers:
- dtype: int8
  device: gpu
  reason: speed
  nodes: [first, Relu_b, depthwise, Relu_d, third]
fp32_nodes: []
gpu_nodes: []
scales: []
int8_outputs: true
int8_ranges:
  x: 4.324
  a/equalized: 57.37
  b/equalized: 52.0
  c: 3.746
  d: 3.993
  y: 2.135
channel_exponents:
  depthwise: [-2, -2, -2, -2, -2, -1, 0, -1, 1, 0, 2, 1, 2, 3, 3, 4]
rounded_weights:
  file: plan.weights.npz
  sha256: 18384a5c900d02cf114b151cf1c3c34b5fb19b0543c29ef7ca5bfbf983e322a8
options: {tolerance: 0.15}
inputs:
- name: x
  type: float32
  shape: [1, 16, 8, 8]
  bytes: 4096
outputs:
- name: y
  type: float32
  shape: [1, 16, 8, 8]
  bytes: 4096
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
  error: 0.0367
  rule: relative L2 error of 'y'
  bound: 0.354
  headroom: 4.0
  minimal: shown on emulator
  engine: absent
