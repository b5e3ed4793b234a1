# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: ca62ec17eedc6a50dfcd4243e0d80d1a2ae3f640a43705add5033337d8dc543b
  graph_sha256: 8eb04f2b16d88efae4c3339aeba5fcb6c4df322dba659b5b72e82a3f2cbf14d7
target: fp16
rewrites:
- fold-batch-norms
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Conv_c]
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
  shape: [2, 4, 6, 6]
  bytes: 1152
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
