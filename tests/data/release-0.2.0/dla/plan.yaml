# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: df62759c7466964dc512228de02176d2a0e06712df4609687081b3781c4b54d3
  graph_sha256: 4374503ac9ea594eca6f2a680915667f9c63d025054648272e5422b62b2b357c
platform:
  tensorrt: '8.6'
  jetpack: '6.0'
  dla: orin
target: dla
max_dla_segments: 2
rewrites:
- legalize-for-dla
layers: []
fp32_nodes: []
gpu_nodes: []
scales:
- exponent: 8
  reason: 'overflow: swish/Add peaks at 1.02e+06'
  tensors: [a, swish/Add, swish/Clip]
- exponent: 2
  reason: carries a scale that other tensors need
  tensors: [swish/Mul]
- exponent: 10
  reason: 'overflow: f peaks at 3.69e+06'
  tensors: [b, c, d, e, f]
options: {tolerance: 0.01}
dla:
  share: 1.0
  confirmed: false
  on_gpu: {}
inputs:
- name: x
  type: float32
  shape: [1, 3, 12, 12]
  bytes: 1728
outputs:
- name: y
  type: float32
  shape: [1, 4, 12, 12]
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
  error: 0.000582
  rule: relative L2 error of 'y'
  bound: 0.0835
  headroom: 4.0
  minimal: shown on emulator
  engine: absent
