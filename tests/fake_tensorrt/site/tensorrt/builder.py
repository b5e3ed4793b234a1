"""The builder. Under weak typing it takes FP16 wherever it is allowed to.

A layer's name can ask for a fault: `crash`, `hang`, or `wait` until the file `<log>.go` exists.
"""

import ctypes
import os
import pickle
import signal
import time

from .names import (
    BuilderFlag,
    DataType,
    DeviceType,
    ILogger,
    NetworkDefinitionCreationFlag,
    ProfilingVerbosity,
    _Memory,
    _refuse,
)
from .network import FLOATS, INetworkDefinition
from .release import TEXT, Strict, gpu, only, within

_ON_DLA = ("CONVOLUTION", "ACTIVATION", "ELEMENTWISE", "CONCATENATION", "CONSTANT")
_ALWAYS = ((0, 0),)


class IOptimizationProfile(Strict):
    def __init__(self):
        self._shapes, self._values = {}, {}

    def set_shape(self, input, min, opt, max):
        self._shapes[input] = list(min), list(opt), list(max)

    def set_shape_input(self, input, min, opt, max):
        self._values[input] = list(min), list(opt), list(max)


class ITimingCache(Strict):
    def __init__(self, stored):
        self._is_foreign = stored not in (b"", b"timings")

    def serialize(self):
        return _Memory(b"timings")


class IBuilderConfig(Strict):
    _writable = {  # noqa: RUF012
        "default_device_type": _ALWAYS,
        "DLA_core": _ALWAYS,
        "profiling_verbosity": _ALWAYS,
        "max_workspace_size": ((0, 0), (10, 0)),
    }

    def __init__(self):
        self.default_device_type, self.DLA_core = DeviceType.GPU, -1
        self.profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
        self._flags, self._devices, self._profile, self._pool = {"TF32"}, {}, None, None

    def set_flag(self, flag):
        self._flags.add(BuilderFlag(flag).name)

    def clear_flag(self, flag):
        self._flags.discard(BuilderFlag(flag).name)

    @only((8, 4))
    def set_memory_pool_limit(self, pool, pool_size):
        self._pool = pool_size

    def add_optimization_profile(self, profile):
        self._profile = profile

    def create_timing_cache(self, serialized_timing_cache):
        assert isinstance(serialized_timing_cache, bytes)
        gpu.note("timings", stored=serialized_timing_cache.decode())
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        return ignore_mismatch or not cache._is_foreign

    def set_device_type(self, layer, device_type):
        self._devices[layer] = DeviceType(device_type)

    def can_run_on_DLA(self, layer):
        fits = layer.type.name in _ON_DLA and layer._output.dtype in FLOATS
        return fits and layer._precision != DataType.FLOAT


class Builder(Strict):
    _faulted = False

    def __init__(self, logger):
        if gpu.SETTINGS["refuses"]:
            _refuse(logger, "Error Code 9: API Usage Error (Target GPU SM is not supported)")
        if gpu.SETTINGS["refuses"] or gpu.is_lost():
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self._logger = logger
        self._offer(num_DLA_cores=gpu.SETTINGS["dla_cores"])

    def create_network(self, flags=0):
        chosen = [flag.name for flag in NetworkDefinitionCreationFlag if flags >> int(flag) & 1]
        assert len(chosen) == bin(flags).count("1"), "an unknown flag"
        assert within((10, 0)) or "EXPLICIT_BATCH" in chosen, "ONNX needs an explicit batch"
        return INetworkDefinition(strong=within((11, 0)) or "STRONGLY_TYPED" in chosen)

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        layers = network._layers
        gpu.note(
            "build",
            strong=network._strong,
            flags=sorted(config._flags),
            workspace=config._pool or vars(config).get("max_workspace_size"),
            precisions={each.name: each._precision.name for each in layers if each._precision},
            output_types=[layer.name for layer in layers if layer._output_type],
            ranges={t.name: t._range for t in network._tensors if t._range},
            on_gpu=[layer.name for layer in config._devices],
            dla_core=config.DLA_core,
        )
        _misbehave({layer.name.partition("<")[0] for layer in layers})
        mistake = next(self._mistakes(network, config), None)
        if mistake:
            return _refuse(self._logger, f"Error Code 4: Internal Error ({mistake})")
        for layer in layers:
            self._decide(layer, network, config)
            if gpu.SETTINGS["no_int8_convs"] and layer._op == "Conv" and layer._fused:
                mistake = "cudnn_impl.cpp:1040: CHECK(dtype == myelinTypeFloat || ...) failed."
                return _refuse(self._logger, f"Error Code 1: Myelin ({mistake})")
            name, in_int8 = layer.name.partition("<")[0], layer._in_int8 or layer._fused
            if in_int8 and name in gpu.SETTINGS["faults_in_int8"]:
                Builder._faulted = True  # CUDA keeps this error until the process ends
            if Builder._faulted:
                mistake = "an illegal memory access was encountered"
                return _refuse(self._logger, f"Error Code 1: Cuda Runtime ({mistake})")
            if in_int8 and name in gpu.SETTINGS["no_int8_kernel"]:
                mistake = f"Could not find any implementation for node {layer.name}."
                return _refuse(self._logger, f"Error Code 10: Internal Error ({mistake})")
        detailed = config.profiling_verbosity == ProfilingVerbosity.DETAILED
        return _Memory(TEXT.encode() + b"\n" + pickle.dumps((network, config._profile, detailed)))

    def _mistakes(self, network, config):
        flags, profile = config._flags, config._profile or IOptimizationProfile()
        pinned = [layer for layer in network._layers if layer._precision or layer._output_type]
        if network._strong and (pinned or flags & {"FP16", "BF16", "INT8"}):
            yield "a strongly typed network takes no precision flags and no layer precisions"
        if flags >= {"OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS"}:
            yield "only one kind of precision constraint may be set"
        for layer in pinned:
            tensors = [*layer._inputs, layer._output]
            if layer._output.is_shape_tensor or not any(t.dtype in FLOATS for t in tensors):
                yield f"{layer.name}: cannot use a float precision for shapes or indices"
            if layer._output_type and layer._output.dtype not in FLOATS:
                yield f"{layer.name}: the output cannot take a float type"
        types = [t.dtype for t in network._inputs] + [layer._precision for layer in pinned]
        if not network._strong and DataType.HALF in types and "FP16" not in flags:
            yield "fp16 precision has been set, but fp16 is not configured in the builder"
        if "INT8" in flags and not any(t._range or t._dequantized for t in network._tensors):
            yield "calibration failure occurred with no scaling factors detected"
        if not config._profile and any(t._data_dependent for t in network._tensors):
            yield "Profile kOPT values are not self-consistent. need profile"
        for tensor in network._inputs:
            if tensor.is_shape_tensor and tensor.name not in profile._values:
                yield f"the profile has no values for the shape input {tensor.name}"
            if -1 in tensor.shape and tensor.name not in profile._shapes:
                yield "the network has dynamic inputs, but no optimization profile"
        if config.default_device_type == DeviceType.DLA:
            if not 0 <= config.DLA_core < self.num_DLA_cores:
                yield "there is no such DLA core"
            if network._strong and not within((11, 0)):
                yield "DLA takes no strongly typed network"
            if not network._strong and not flags & {"FP16", "INT8"}:
                yield "DLA needs FP16 or INT8"
            if "GPU_FALLBACK" not in flags and not all(map(config.can_run_on_DLA, network._layers)):
                yield "a layer is not supported on DLA, and falling back to GPU is not enabled"

    def _decide(self, layer, network, config):
        """Set the type that the layer computes in, the type that it stores, and its device."""
        layer._stores = layer._output.dtype
        layer._computes = next((t.dtype for t in layer._inputs if t.dtype in FLOATS), layer._stores)
        if not network._strong and layer._op != "Cast":
            heeded = any("CONSTRAINTS" in flag for flag in config._flags)
            heeded = heeded and not gpu.SETTINGS["disobeys"]
            narrows = "FP16" in config._flags and not gpu.SETTINGS["lucky"]
            usual = DataType.HALF if narrows else DataType.FLOAT
            layer._computes = (heeded and layer._precision) or usual
            if layer._stores in FLOATS:
                layer._stores = (heeded and layer._output_type) or usual
        computed = [t for t in (*layer._inputs, layer._output) if t not in network._constants]
        ranged = computed and all(tensor._range for tensor in computed)
        layer._in_int8 = "INT8" in config._flags and bool(ranged) and not layer._precision
        wanted = config._devices.get(layer, config.default_device_type) == DeviceType.DLA
        bounds = config._profile._shapes.values() if config._profile else ()
        able = config.can_run_on_DLA(layer) and layer._computes == DataType.HALF
        layer._on_dla = wanted and able and all(low == high for low, _, high in bounds)
        # As on a board, where the builder may fall back silently once a DLA core is full.
        layer._on_dla &= layer.name.partition("<")[0] not in gpu.SETTINGS["falls_back"]
        layer._spoiled = layer.name.partition("<")[0] in gpu.SETTINGS["wrong_on_dla"]
        if wanted and not able:
            self._logger.log(
                ILogger.Severity.WARNING,
                f"Layer '{layer.name}' ({layer.type.name}): Unsupported on DLA. "
                "Switching this layer's device type to GPU.",
            )


def _misbehave(names):
    if "crash" in names:
        os.kill(os.getpid(), signal.SIGSEGV)
    if "hang" in names:
        ctypes.PyDLL(None).sleep(120)  # holds the GIL, as some of TensorRT's calls do
    while "wait" in names and not os.path.exists(gpu.SETTINGS["log"] + ".go"):
        time.sleep(0.01)
