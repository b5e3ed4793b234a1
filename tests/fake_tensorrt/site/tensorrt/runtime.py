"""Engines and contexts, with the API by binding index (before 10) and by name (from 8.5)."""

import ctypes
import pickle

import numpy as np

from .inspector import EngineInspector
from .kernels import OPERATORS, plugin, run_plugin
from .names import _NUMPY, DataType, TensorIOMode, TensorLocation, _refuse
from .network import FLOATS
from .release import TEXT, Strict, gpu, only, within

_by_number, _by_name = only(until=(10, 0)), only((8, 5))


def _rounded(values, dtype, saturate=False):
    values = np.clip(values, -65504, 65504) if saturate else np.asarray(values)
    return values.astype(_NUMPY[dtype.name])


def _quantized(layer, operands):
    """Quantize a layer's operands. Weights get one scale per output channel, and a bias none."""
    for slot, (tensor, values) in enumerate(zip(layer._inputs, operands)):
        top = tensor._range
        if slot == 1 and not top and layer._op in ("Conv", "MatMul"):
            top = np.abs(values).max((1, 2, 3) if layer._op == "Conv" else 0, keepdims=True)
        yield values if top is None else np.rint(values / top * 127).clip(-128, 127) * top / 127


def _compute(network, inputs):
    """Kernels work in FP32 on rounded operands. DLA saturates."""
    values = dict(inputs)
    for layer in network._layers:
        operands = [
            _rounded(values[t], layer._computes, layer._on_dla).astype("f4")
            if t.dtype in FLOATS
            else values[t]
            for t in layer._inputs
        ]
        if layer._in_int8:
            operands = list(_quantized(layer, operands))
        if layer._op in OPERATORS:
            result = OPERATORS[layer._op][1](layer._attributes, *operands)
        else:
            result = run_plugin(layer._op, operands[0], layer._computes == DataType.HALF)
        if layer._on_dla and layer._spoiled:
            result = np.flip(result)
        values[layer._output] = _rounded(result, layer._stores, layer._on_dla)
    return {tensor: _rounded(values[tensor], tensor.dtype) for tensor in network._outputs}


def _milliseconds(layer):
    if layer._in_int8 or layer._fused:
        return 0.5
    return 2.0 if layer._computes == DataType.FLOAT else 1.0


class IOutputAllocator:
    def __init__(self):
        self._initialised = True


class IProfiler:
    pass


class Runtime(Strict):
    _writable = {"DLA_core": ((0, 0),)}  # noqa: RUF012

    def __init__(self, logger):
        self._logger, self.DLA_core = logger, -1

    def deserialize_cuda_engine(self, serialized_engine):
        version, _, body = bytes(serialized_engine).partition(b"\n")
        if version != TEXT.encode():
            return _refuse(
                self._logger, "Serialization assertion failed. Version tag does not match"
            )
        if self.DLA_core >= gpu.SETTINGS["dla_cores"]:
            return _refuse(self._logger, "there is no such DLA core")
        engine = ICudaEngine(self._logger, *pickle.loads(body))
        if not all(
            layer._op in OPERATORS or plugin(layer._op) for layer in engine._network._layers
        ):
            return _refuse(self._logger, "Cannot deserialize plugin: its creator is not registered")
        gpu.note("load", dla_core=self.DLA_core)
        gpu.load_engine()
        return engine


class ICudaEngine(Strict):
    def __init__(self, logger, network, profile, detailed):
        self._logger, self._network, self._profile = logger, network, profile
        self._detailed, self._bindings = detailed, network._inputs + network._outputs
        self._named = {tensor.name: tensor for tensor in self._bindings}

    def create_execution_context(self, *runtime_config):
        assert len(runtime_config) == hasattr(self, "create_runtime_config")
        return IExecutionContext(self)

    def create_engine_inspector(self):
        return EngineInspector(self._network, self._detailed)

    num_optimization_profiles = 1
    num_bindings = _by_number(property(lambda self: len(self._bindings)))
    get_binding_name = _by_number(lambda self, index: self._bindings[index].name)
    get_binding_index = _by_number(lambda self, name: list(self._named).index(name))
    get_binding_dtype = _by_number(lambda self, index: self._bindings[index].dtype)
    get_binding_shape = _by_number(lambda self, index: self._bindings[index].shape)
    is_shape_binding = _by_number(lambda self, index: self._bindings[index].is_shape_tensor)
    binding_is_input = _by_number(lambda self, index: index < len(self._network._inputs))

    num_io_tensors = _by_name(property(lambda self: len(self._bindings)))
    get_tensor_name = _by_name(lambda self, index: self._bindings[index].name)
    get_tensor_dtype = _by_name(lambda self, name: self._named[name].dtype)
    get_tensor_shape = _by_name(lambda self, name: self._named[name].shape)

    @_by_name
    def get_tensor_mode(self, name):
        is_input = self._named[name] in self._network._inputs
        return TensorIOMode.INPUT if is_input else TensorIOMode.OUTPUT

    @_by_name
    def get_tensor_location(self, name):
        return TensorLocation.HOST if self._named[name].is_shape_tensor else TensorLocation.DEVICE


class IExecutionContext(Strict):
    _writable = {"profiler": ((0, 0),)}  # noqa: RUF012

    def __init__(self, engine):
        self._engine, self._network = engine, engine._network
        self._shapes = {t: t.shape for t in self._network._inputs if -1 not in t.shape}
        self._values, self._addresses, self._allocators = {}, {}, {}
        self._last, self.profiler = (None, None), None

    def _within(self, given, bounds):
        low, _, high = bounds
        if len(given) == len(low) and all(a <= b <= c for a, b, c in zip(low, given, high)):
            return True
        return _refuse(self._engine._logger, f"{list(given)} is outside the profile", False)

    def _set_shape(self, tensor, shape):
        dynamic = -1 in tensor.shape
        bounds = self._engine._profile._shapes[tensor.name] if dynamic else [tensor.shape] * 3
        self._shapes[tensor] = tuple(shape)
        return self._within(shape, bounds)

    def _input(self, tensor, zeros):
        dtype, shape = np.dtype(_NUMPY[tensor.dtype.name]), self._shapes[tensor]
        size = int(np.prod(shape)) * dtype.itemsize
        if tensor in self._values:
            return np.array(self._values[tensor], dtype).reshape(shape)
        if tensor.is_shape_tensor:
            assert within((8, 5)), "a shape input's values were not set"
            assert self._addresses[tensor] < 1 << 60, "a shape input must be in host memory"
            data = ctypes.string_at(self._addresses[tensor], size)
        else:
            data = bytes(size) if zeros or not size else gpu.read(self._addresses[tensor], size)
        return np.frombuffer(data, dtype).reshape(shape)

    def _results(self, zeros=False):
        """A timing launches the same work many times, so the last results are kept."""
        inputs = {tensor: self._input(tensor, zeros) for tensor in self._network._inputs}
        key = [(array.shape, array.tobytes()) for array in inputs.values()]
        if key != self._last[0]:
            with np.errstate(all="ignore"):
                self._last = key, _compute(self._network, inputs)
        return self._last[1]

    def _shape(self, tensor):
        if tensor in self._shapes or tensor._data_dependent:
            return self._shapes.get(tensor, tensor.shape)
        return self._results(zeros=True)[tensor].shape

    def _execute(self, stream):
        assert stream == gpu.STREAM
        layers = self._network._layers
        assert gpu.captured is None or not any(layer._on_dla for layer in layers), "DLA in a graph"
        for tensor, array in self._results().items():
            if tensor._data_dependent:
                assert gpu.captured is None, "a data-dependent shape in a graph"
                allocator, request = (
                    self._allocators[tensor],
                    (tensor.name, 0, max(array.nbytes, 1), 256),
                )
                if within((10, 0)):
                    self._addresses[tensor] = allocator.reallocate_output_async(*request, stream)
                else:
                    self._addresses[tensor] = allocator.reallocate_output(*request)
                allocator.notify_shape(tensor.name, array.shape)
            gpu.write(self._addresses[tensor], array.tobytes())
        free = ("Cast", "QuantizeLinear", "DequantizeLinear")
        work = [layer for layer in layers if layer._inputs and layer._op not in free]
        gpu.spend(sum(map(_milliseconds, work)))
        for layer in work if self.profiler else ():
            self.profiler.report_layer_time(layer.name, _milliseconds(layer))
        return True

    @_by_number
    def set_binding_shape(self, binding, shape):
        return self._set_shape(self._engine._bindings[binding], shape)

    @_by_number
    def get_binding_shape(self, binding):
        return self._shape(self._engine._bindings[binding])

    @_by_number
    def set_shape_input(self, binding, shape):
        tensor = self._engine._bindings[binding]
        self._values[tensor] = list(shape)
        return self._within(shape, self._engine._profile._values[tensor.name])

    @_by_number
    def execute_async_v2(self, bindings, stream_handle):
        assert len(bindings) == len(self._engine._bindings)
        self._addresses = dict(zip(self._engine._bindings, bindings))
        return self._execute(stream_handle)

    @_by_name
    def set_input_shape(self, name, shape):
        return self._set_shape(self._engine._named[name], shape)

    @_by_name
    def get_tensor_shape(self, name):
        return self._shape(self._engine._named[name])

    @_by_name
    def set_tensor_address(self, name, memory):
        self._addresses[self._engine._named[name]] = memory
        return True

    @_by_name
    def set_output_allocator(self, name, output_allocator):
        assert output_allocator._initialised
        self._allocators[self._engine._named[name]] = output_allocator
        return True

    @_by_name
    def execute_async_v3(self, stream_handle):
        return self._execute(stream_handle)
