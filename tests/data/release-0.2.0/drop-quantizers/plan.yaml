# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
format: 2
model:
  name: model.onnx
  sha256: d75292263c9c1d461b1e3c358926c608cf9978924989d9ab141a9994dd26191c
  graph_sha256: 2fc20dc7760b71755ffc832d9043810e9ef3443b669751bfce5a2e62c8666199
target: fp16
rewrites:
- drop-quantizers
layers:
- dtype: fp32
  device: gpu
  reason: rounding
  nodes: [first, Tanh_t, Add_o, Relu_b, fragile, Tanh_d, third, y_DequantizeLinear]
gpu_nodes: []
scales: []
options: {tolerance: 0.01}
inputs:
- name: x
  type: float32
  shape: [1, 16, 8, 8]
  bytes: 4096
outputs:
- name: y
  type: float32
  shape: [1, 16, 6, 6]
  bytes: 2304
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
