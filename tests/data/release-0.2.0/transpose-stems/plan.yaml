# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 458053bd05f6c13f0b2af8b77714197517e2b9ed235f8a9a093f7e52e312906d
  graph_sha256: 881bec00a7c57d41c5bbe0f9b80cf6e8612271ec2465414b535c5a5a3eea8195
target: fp16
rewrites:
- transpose-stems
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Conv_y/Pad, Conv_y/Slice, Conv_y/Slice__2, Conv_y/Slice__3, Conv_y/Slice__4, Conv_y/Slice__5,
    Conv_y/Slice__6, Conv_y/Slice__7, Conv_y/Slice__8, Conv_y/Concat]
gpu_nodes: []
scales: []
shapes:
  min:
    x: [1, 3, 9, 12]
  opt:
    x: [1, 3, 9, 12]
  max:
    x: [1, 3, 9, 12]
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [N, 3, 9, 12]
  bytes: 1296
outputs:
- name: y
  type: float32
  shape: [N, 6, 5, 7]
  bytes: 840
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
