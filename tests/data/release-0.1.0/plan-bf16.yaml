# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
format: 1
model:
  name: model.onnx
  sha256: e79cbe595023dfb87a35ee529962e7eb1f14d996d43791580cc0e4f2aefabddd
  graph_sha256: eb0be79b0a397ff4d3ec54f4dafd8326ce57613fdc92e0d094029532b42d9b9a
target: bf16
fp32_nodes: []
gpu_nodes: []
scales: []
inputs:
- name: image
  type: float32
  shape: [1, 3, 32, 32]
  bytes: 12288
outputs:
- name: logits
  type: float32
  shape: [1, 10]
  bytes: 40
environment:
  precfix: 0.1.0
  gpu_present: false
  operators: []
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
  error: 0.00311
  tolerance: 0.01
  headroom: 4.0
  minimal: shown on emulator
  engine: absent
