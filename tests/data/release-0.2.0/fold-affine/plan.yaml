# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 53aaa3fab00779b11f3c9b104bd15c7a36100a2b251a1787dbf52fe775e95592
  graph_sha256: 6da060a83e41c0bba02feb6a99dd964e51c1c1d16bcdfaf183c948793f97b4f7
target: fp16
rewrites:
- fold-affine
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Conv_y/Add]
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
