# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 0bf737aa7a48830d1b394ededdf05a33a801b0175d79cf0ff60ae114c0e34808
  graph_sha256: c8f8599be22a353e213b8f2dfbc5f3ea0bfdf09bdabe540753e9db212b148462
target: fp16
rewrites:
- multiply-patches
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Conv_y/Reshape, Conv_y/Transpose, Conv_y/Reshape__2, Conv_y/MatMul, Conv_y/Add, Conv_y/Reshape__3]
gpu_nodes: []
scales: []
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [2, 4, 6, 6]
  bytes: 1152
outputs:
- name: y
  type: float32
  shape: [2, 4, 1, 2]
  bytes: 64
environment:
  precfix: 0.2.0
  gpu_present: false
  dla_cores: 0
  builds: false
  runs: false
  obstacle: --no-engine was given
verified:
  verdict: unchecked
  engine: absent
