# yaml-language-server: $schema=jobs.schema.json
#
# Four repairs of the bundled example. They need neither TensorRT nor a GPU.
#
#   python examples/make_example.py
#   precfix batch configs/jobs.yaml --jobs 2

output: ../precfix-out/batch

defaults:
  model: ../examples/overflow/model.onnx
  inputs: ../examples/overflow/inputs
  backend: emulator
  no-engine: true

jobs:
  - name: overflow
    matrix:
      target: [fp16, dla]
  - name: roomy
    config: repair.yaml
  - name: pins-only
    strategies: [pin]
