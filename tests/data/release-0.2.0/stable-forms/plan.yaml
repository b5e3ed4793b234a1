# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: 125e76f5fe95635e82cf5a9a57d834b35dc6f2d0fbca927145d2ff0d03391566
  graph_sha256: 7214b31e73909d55bd9cabe77707c7b4f2ee22ae3ab9a7beba9aa9b9d9385055
target: fp16
rewrites:
- stable-forms
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [Log_y]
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
