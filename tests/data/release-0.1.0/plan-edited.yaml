# Every key of format 1. Later releases must go on reading this file as it is.
format: 1
model:
  name: model.onnx
  sha256: 51eb50e7d30990cd6ce6e1950d2d394ce805636ea250447d34d6cbe5d710fee2
  graph_sha256: 5cc2c37eae58caf08120f14a63099c6b2e04208e10d75b90dc640d796e1796af
target: dla
io_dtype: fp16
rewrites: [stable-forms]
fp32_nodes:
- {name: 1e3, reason: rounding}
- no
gpu_nodes:
- {name: /conv, reason: wrong on DLA}
scales:
- exponent: 3
  reason: 'overflow: a peaks at 1e+05'
  tensors: [a, b]
- {exponent: -2, tensors: [c]}
rescales:
- {node: area, input: 1, exponent: 4}
constants:
- {node: pad, input: 1, reason: mask, value: 32768.0}
shapes:
  min: {x: [1, 8]}
  opt: {x: [4, 8]}
  max: {x: [9, 8]}
fixed_nodes:
  shape arithmetic: [half]
inputs:
- {name: x, type: float16, shape: [N, 8], bytes: 144}
outputs:
- {name: y, type: float16, shape: [N, 8], bytes: 144}
environment: {precfix: 0.1.0, machine: aarch64}
verified: {verdict: passed, backend: tensorrt}
