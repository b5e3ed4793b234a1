# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 25f5c232f42e68e6fea112046d645d560b21154d1e1ce6c1c6a2453ac4e96eec
  graph_sha256: 9cf510838584f296b08406c12009a642cb277c6717b45321384dac451a8c107b
target: fp16
rewrites:
- fuse-layer-norms
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Add_y]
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
