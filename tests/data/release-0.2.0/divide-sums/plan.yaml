# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 4017abe2225a5a335b080dfb0ef944b2721924d280d45a04c3576e2324e237bc
  graph_sha256: 2db3f84746c1021f41c7540b1e708dad673f456f55db827a0abf5768799056e3
target: fp16
rewrites:
- divide-sums
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [MatMul_y/Reshape, MatMul_y/Transpose, MatMul_y/MatMul, MatMul_y/ReduceSum]
gpu_nodes: []
scales: []
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [1024]
  bytes: 4096
outputs:
- name: y
  type: float32
  shape: [6]
  bytes: 24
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
