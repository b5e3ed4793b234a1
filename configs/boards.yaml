# yaml-language-server: $schema=jobs.schema.json
#
# Repair each model for the GPU and for DLA, on two boards. Put your own boards under `host`.
#
#   precfix batch configs/boards.yaml --dry-run
#   precfix batch configs/boards.yaml --jobs 2

output: ../precfix-out/boards

defaults:
  backend: tensorrt
  strict: true # only real inputs on a real engine count as a pass
  timeout: 2h

matrix:
  target: [fp16, dla]
  host: [user@orin.example, user@xavier.example]

jobs:
  - model: ../examples/overflow/model.onnx
    inputs: ../examples/overflow/inputs
