# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 0ff4cf9b095e1db794dbfcf21c7cedda412a35ac03268f7c47c5243a67069fff
  graph_sha256: d1d5548d2294f4dbd5ba392d54110bd0bfaee166dd85838aaed47d35407bbac3
target: fp16
rewrites:
- balance-channels
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Gemm_c, Relu_r, Gemm_y]
gpu_nodes: []
scales: []
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [8, 6]
  bytes: 192
outputs:
- name: y
  type: float32
  shape: [8, 9]
  bytes: 288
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
