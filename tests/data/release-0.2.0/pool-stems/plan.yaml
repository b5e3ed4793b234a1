# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: b7d39f1ba173955f9870bd02589d610337482fbc8c60f7afea312b739f6a5604
  graph_sha256: ae92ff566dfcdadd80e52e825558f686c9b79566bd6c9415fe05d1d7e653e903
target: fp16
rewrites:
- pool-stems
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [MaxPool_y/SpaceToDepth, MaxPool_y/ConvTranspose, MaxPool_y/Relu, MaxPool_y/Slice, MaxPool_y/Mul,
    MaxPool_y/Slice__2, MaxPool_y/Slice__3, MaxPool_y/Max, MaxPool_y/Slice__4, MaxPool_y/Mul__2, MaxPool_y/Slice__5,
    MaxPool_y/Slice__6]
gpu_nodes: []
scales: []
shapes:
  min:
    x: [1, 3, 4, 4]
  opt:
    x: [1, 3, 4, 4]
  max:
    x: [1, 3, 4, 4]
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [N, 3, 4, 4]
  bytes: 192
outputs:
- name: y
  type: float32
  shape: [N, 8, 1, 1]
  bytes: 32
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
