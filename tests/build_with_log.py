"""Build the ONNX model on stdin with TensorRT-RTX, and write the log and the engine to stdout."""

import sys

import tensorrt_rtx as trt

logger = trt.Logger(trt.Logger.VERBOSE)
builder = trt.Builder(logger)
network, config = builder.create_network(0), builder.create_builder_config()
parser = trt.OnnxParser(network, logger)
assert parser.parse(sys.stdin.buffer.read())
profile = builder.create_optimization_profile()
for each in map(network.get_input, range(network.num_inputs)):
    shapes = ([size if size > 0 else free for size in each.shape] for free in (1, 8, 16))
    profile.set_shape(each.name, *shapes)
config.add_optimization_profile(profile)
config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
sys.stdout.buffer.write(builder.build_serialized_network(network, config))
