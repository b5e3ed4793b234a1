# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 2ca8e5c0d36bbb83b8e2c5f8411bfd1e011b8942ad25a0055a38a8818e244c18
  graph_sha256: 081f61a92bb8bfdf0c883150cf991e7b575c407c7968d5b3ddf108b051b5120c
target: fp16
rewrites:
- transpose-deep-convs
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Conv_y]
gpu_nodes: []
scales: []
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [2, 256, 5, 6]
  bytes: 61440
outputs:
- name: y
  type: float32
  shape: [2, 6, 3, 4]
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
