# Apply the deployed plan to retrained weights, and score them. See docs/deepstream.md.
jobs:
  - name: detector
    model: ../examples/detector/retrained.onnx
    plan: ../deployed/plan.yaml
    new-weights: true
    inputs: ../examples/detector/images
    labels: ../examples/detector/labels
