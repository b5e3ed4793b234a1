# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: e33109e5418be019ec3e5d9f512a834c48743b769593e2bafc5ec4cbc813cf29
  graph_sha256: f5f916607188cd29e342c051c7ebefaa76372ee1fe463cf582881cbed49a3700
target: fp16
rewrites:
- drop-empty-masks
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Add_s, Softmax_y]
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
