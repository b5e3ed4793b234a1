"""Build an engine from an ONNX file."""

import time
from typing import Any, Dict

from .lock import hold_gpu
from .trt import TensorRT, WorkerError, publish, read_optional


def build(job: Dict[str, Any], folder: str) -> Dict[str, Any]:
    trt = TensorRT(job["module"])
    if not trt.is_rtx:  # classic TensorRT times kernels on the GPU as it builds
        hold_gpu(alone=False)
    started = time.time()
    builder = trt.api.Builder(trt.logger)
    network = create_network(trt, builder)
    parser = trt.api.OnnxParser(network, trt.logger)
    if not parser.parse_from_file(job["model"]):
        errors = [str(parser.get_error(i)) for i in range(min(parser.num_errors, 2))]
        raise WorkerError("TensorRT cannot parse the model: " + " ".join(errors or trt.errors))
    config = create_config(trt, builder, job)
    _add_profile(builder, network, config, job["profile"])
    cache = config.create_timing_cache(read_optional(job.get("timing_cache")))
    if cache is not None:
        config.set_timing_cache(cache, False)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise trt.failure("TensorRT cannot build the engine")
    publish(job["engine"], engine)
    if cache is not None and job.get("timing_cache"):
        publish(job["timing_cache"], cache.serialize())
    return {"seconds": time.time() - started, "bytes": engine.nbytes, "warnings": trt.warnings[:20]}


def create_network(trt: TensorRT, builder: Any) -> Any:
    flags = trt.api.NetworkDefinitionCreationFlag
    if not trt.is_rtx and trt.version < (10, 0):
        raise WorkerError(f"TensorRT {trt.api.__version__} has no strong typing; 10.0 is needed")
    strong = getattr(flags, "STRONGLY_TYPED", None)  # where it is gone, all networks are
    return builder.create_network(0 if strong is None else 1 << int(strong))


def create_config(trt: TensorRT, builder: Any, job: Dict[str, Any]) -> Any:
    config = builder.create_builder_config()
    # TF32 rounds as FP16 does, so with it an FP32 node would not cure a rounding fault.
    config.clear_flag(trt.api.BuilderFlag.TF32)
    if job.get("workspace"):
        config.set_memory_pool_limit(trt.api.MemoryPoolType.WORKSPACE, job["workspace"])
    return config


def _add_profile(builder: Any, network: Any, config: Any, ranges: Dict[str, Any]) -> None:
    """`ranges` has each input's least, usual and largest shape, and values where those are few."""
    profile, needed = builder.create_optimization_profile(), False
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        known = ranges.get(tensor.name, {})
        if tensor.is_shape_tensor:
            if not known.get("values"):
                raise WorkerError(f"the input '{tensor.name}' sets a shape; give samples of it")
            profile.set_shape_input(tensor.name, *known["values"])
            needed = True
        elif any(size < 0 for size in tensor.shape):
            profile.set_shape(tensor.name, *known["shapes"])
            needed = True
    if needed:
        config.add_optimization_profile(profile)
