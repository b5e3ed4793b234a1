# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 92868be5ae2e69ae6fb7bcde2985eca953f73096bff7ce0ebe83ee5709b94fb3
  graph_sha256: b78ee4a4d7180ee0a4d3e47f300548dddf77d92dc3f492994ffe0d645e046cfc
platform:
  tensorrt: '8.5'
  jetpack: '5.1'
  dla: orin
target: dla-int8
max_dla_segments: 2
layers:
- dtype: int8
  device: dla
  reason: speed
  nodes: [first, relu, second, sum, relu2, third]
fp32_nodes: []
gpu_nodes: []
scales: []
int8_outputs: true
int8_ranges:
  x: 4.324
  a: 3.809
  b: 3.759
  c: 2.494
  d: 4.452
  e: 4.496
  y: 3.465
rounded_weights:
  file: plan.weights.npz
  sha256: daaf1a51145607d4edeb3e772ada0b0081c175b4965fe142c5cd6120d272fc22
options: {tolerance: 0.05}
dla:
  share: 1.0
  confirmed: false
  on_gpu: {}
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
  error: 0.0234
  rule: relative L2 error of 'y'
  bound: 0.704
  headroom: 4.0
  minimal: shown on emulator
  engine: absent
