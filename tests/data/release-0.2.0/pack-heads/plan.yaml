# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: f1e60d9fe7da41ee56b56e1f21dbcf09122881701ec3ef244479f15f42e2fbd9
  graph_sha256: f693debd0afeb063ff50b346c1ede4ba1631c872dabae59179e7dd1972189a5c
target: fp16
rewrites:
- pack-heads
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [MatMul_fq/MatMul, MatMul_fq/Reshape, MatMul_fq/Transpose, MatMul_fq/Split]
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
