# Options for one model. The keys are the command line's flags; paths are relative to this file.
#
#   python examples/make_example.py
#   precfix repair examples/overflow/model.onnx --config configs/repair.yaml

inputs: ../examples/overflow/inputs
tolerance: 1e-2
headroom: 8
time-budget: 10m
