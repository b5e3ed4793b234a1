# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 666d9925aed0a094168aa94df915021ff467e733f25b89cd42e52bfd6805768a
  graph_sha256: f47ec8c2f4363150ce52436a023d0071aeab0e634ec26a152c748caf9c7d4c1b
target: fp16
rewrites:
- fuse-rms-norms
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Div_y]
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
