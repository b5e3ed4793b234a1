# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: c961426db688c83bd141ece885708f7be1f0a8828ed939570aceaf77ebaee18c
  graph_sha256: 54b1bc2ad0a15ec4e5272d9036c72c6b3f175a6d69927875cd09c1eecb644831
target: fp16
rewrites:
- pack-positions
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [MatMul_a/MatMul, MatMul_a/Add, MatMul_a/Reshape, MatMul_a/Transpose, MatMul_a/Split]
gpu_nodes: []
scales: []
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [2, 5, 8]
  bytes: 320
outputs:
- name: y
  type: float32
  shape: [2, 3, 5, 4]
  bytes: 480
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
