"""Find out what this machine can build and run."""

import importlib.util
import platform
from typing import Any, Dict, Optional

import numpy as np

from .board import describe_board
from .cuda import Device, gpu_present, open_device
from .engine import load_engine
from .network import create_config, create_network
from .trt import MODULES, TensorRT, WorkerError


def probe(job: Dict[str, Any], folder: str) -> Dict[str, Any]:
    """Describe the first TensorRT that runs engines here, or else the first that builds them."""
    facts: Dict[str, Any] = {"machine": platform.machine(), "gpu_present": gpu_present()}
    device, obstacle = None, "no NVIDIA GPU was found"
    if facts["gpu_present"]:
        try:
            device = open_device(job.get("cuda"))
        except WorkerError as error:
            obstacle = f"a GPU is present, but {error}"
        facts.update(describe_board())
    if device:
        facts.update(gpu=device.name, cuda_library=device.library, cuda_driver=device.driver)
        facts["compute_capability"] = "{}.{}".format(*device.capability)
    wanted = [job["module"]] if job.get("module") else MODULES
    tried = [_try(name, device, obstacle) for name in wanted if importlib.util.find_spec(name)]
    tried.sort(key=lambda found: (not found["runs"], not found["builds"]))
    absent = {"builds": False, "runs": False, "obstacle": "TensorRT is not installed"}
    return dict(facts, **(tried[0] if tried else absent))


def _try(module: str, device: Optional[Device], obstacle: str) -> Dict[str, Any]:
    found: Dict[str, Any] = {"module": module, "builds": False, "runs": False}
    try:
        trt = TensorRT(module)
    except WorkerError as error:
        return dict(found, obstacle=str(error))
    found.update(version=trt.api.__version__, builds=trt.is_rtx)  # only RTX builds without a GPU
    if device is None:
        return dict(found, obstacle=obstacle)
    try:
        builder = trt.api.Builder(trt.logger)
        _smoke_test(trt, builder, device)
    except Exception as error:  # the bindings raise TypeError if a constructor fails
        reason = trt.errors[0] if trt.errors and not isinstance(error, WorkerError) else error
        major, minor = device.capability
        refusal = (
            f"a GPU is present ({device.name}, compute capability {major}.{minor}), but "
            f"{module} {trt.api.__version__} refuses it ({reason}). Install a release that "
            "supports this GPU"
        )
        if trt.is_rtx and major == 9:
            refusal += ". On Hopper, tensorrt-rtx==1.4.0.76 works"
        return dict(found, obstacle=refusal)
    if not trt.is_rtx:
        found["dla_cores"] = builder.num_DLA_cores
    return dict(found, builds=True, runs=True)


def _smoke_test(trt: TensorRT, builder: Any, device: Device) -> None:
    network = create_network(trt, builder)
    source = network.add_input("x", trt.api.float32, (1, 4))
    network.mark_output(network.add_activation(source, trt.api.ActivationType.RELU).get_output(0))
    data = builder.build_serialized_network(network, create_config(trt, builder, {}))
    if data is None:
        raise trt.failure("it cannot build an engine")
    engine = load_engine(trt, device, data)
    (result,) = engine.infer({"x": np.array([[-1, 0, 1, 2]])}).values()
    device.milliseconds(engine.launch)
    if result.tolist() != [[0, 0, 1, 2]]:
        raise WorkerError("a one-layer engine gives wrong outputs")
