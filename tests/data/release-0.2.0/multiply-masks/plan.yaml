# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 42f2614e30f147ab8326ec589cfc74e5b76cfbcf48552460d07bdbbe28289f94
  graph_sha256: eec71b3319088d8a1c31a064f99debe60ef7faf5451a41a26430589329558dfa
target: fp16
rewrites:
- multiply-masks
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Where_m/Cast]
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
