# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 1bdb00ff3d7e47e942ecf51b02f4ef8a1782cde7e7264801f8af114c0d31fb79
  graph_sha256: 36e65fe747ad1bcb427f1da094bf9435d31da9a815bf407ec4f8e37f2148ad11
target: fp16
rewrites:
- fuse-hard-swish
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Div_y/HardSigmoid]
gpu_nodes: []
scales: []
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [1, 4, 6, 6]
  bytes: 576
outputs:
- name: y
  type: float32
  shape: [1, 4, 6, 6]
  bytes: 576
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
