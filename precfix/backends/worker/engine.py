"""Load an engine, manage its buffers, and run it."""

from typing import Any, Dict, List, Optional, Tuple

import numpy as np

from .cuda import Device, as_graph
from .trt import TensorRT, WorkerError, deserialize, read_with_checksum, write_with_checksum

# NumPy has no BF16 type, so BF16 values are passed as their raw 16 bits.
_TYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "uint16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}


def _raw(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def load_engine(
    trt: TensorRT,
    device: Device,
    data: Any,
    kernel_cache: Optional[str] = None,
    dla_core: Optional[int] = None,
) -> "Engine":
    """Load an engine with the API that this release has.

    `kernel_cache` is a file in which TensorRT-RTX caches the kernels that it compiles at load time.
    """
    kind = _IndexedEngine if trt.before(8, 5) else Engine
    return kind(trt, device, deserialize(trt, data, dla_core), kernel_cache)


class Engine:
    """An engine with its execution context and buffers, for TensorRT 8.5 and later."""

    def __init__(
        self, trt: TensorRT, device: Device, loaded: Tuple[Any, Any], kernel_cache: Optional[str]
    ) -> None:
        self._trt, self._device, self._kernel_path = trt, device, kernel_cache
        self._runtime, self._engine = loaded
        self._kernels: Any = None
        self._context = self._create_context()
        if self._context is None:
            # TensorRT-RTX 1.4 builds some attention blocks that are partly in FP32, but cannot load
            # them ("cuDNN graph compilation failed"). The search skips such a candidate.
            raise trt.failure("TensorRT cannot create an execution context for the engine")
        self.bindings = self._describe()
        self.inputs = [binding["name"] for binding in self.bindings if binding["is_input"]]
        self.outputs = [binding["name"] for binding in self.bindings if not binding["is_input"]]
        self._kinds = {binding["name"]: binding["type"] for binding in self.bindings}
        self._buffers: Dict[str, Tuple[int, int]] = {}
        self._on_host: Dict[str, Any] = {}
        self._allocators: Dict[str, Any] = {}

    def _create_context(self) -> Any:
        if not self._trt.is_rtx:
            return self._engine.create_execution_context()
        self._config = self._engine.create_runtime_config()
        # By default, kernels are replaced in the background, so the kernels that were checked would
        # not be the ones that are timed.
        eager = self._trt.api.DynamicShapesKernelSpecializationStrategy.EAGER
        self._config.dynamic_shapes_kernel_specialization_strategy = eager
        self._kernels = self._config.create_runtime_cache()
        stored = read_with_checksum(self._kernel_path)
        if stored:
            self._kernels.deserialize(stored)
        self._config.set_runtime_cache(self._kernels)
        return self._engine.create_execution_context(self._config)

    def save_kernels(self) -> None:
        if self._kernels is not None and self._kernel_path:
            write_with_checksum(self._kernel_path, self._kernels.serialize())

    @property
    def has_fixed_outputs(self) -> bool:
        return not self._allocators

    def dtype(self, name: str) -> Any:
        kind = self._kinds[name]
        if kind not in _TYPES:
            raise WorkerError(f"the binding '{name}' has the unsupported type {kind}")
        return np.dtype(_TYPES[kind])

    def _describe(self) -> List[Dict[str, Any]]:
        names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        return [
            {
                "name": name,
                "is_input": self._engine.get_tensor_mode(name) == self._trt.api.TensorIOMode.INPUT,
                "type": self._engine.get_tensor_dtype(name).name,
                "shape": list(self._engine.get_tensor_shape(name)),
            }
            for name in names
        ]

    def _input(self, sample: Dict[str, Any], name: str) -> Any:
        if name not in sample:
            raise WorkerError(f"the engine has an input '{name}' that the model lacks")
        array = np.array(sample[name], self.dtype(name), order="C")
        if array.dtype == np.int32 and not np.array_equal(array, sample[name]):
            raise WorkerError(f"the input '{name}' has values too large for its INT32 binding")
        return array

    def bind(self, sample: Dict[str, Any]) -> None:
        """Upload a sample's inputs, and allocate the output buffers."""
        for name in self.inputs:
            array = self._input(sample, name)
            if not self._context.set_input_shape(name, array.shape):
                raise self._trt.failure(
                    f"the engine rejects shape {list(array.shape)} for '{name}'"
                )
            address = self._place(name, array)
            if array.size and name not in self._on_host:
                self._device.upload(address, _raw(array))
        for name in self.outputs:
            shape = tuple(self._context.get_tensor_shape(name))
            if any(size < 0 for size in shape):
                self._allocators.setdefault(name, self._make_allocator())
                self._context.set_output_allocator(name, self._allocators[name])
            else:
                self._place(name, np.empty(shape, self.dtype(name)))
        self._device.synchronize()

    def _place(self, name: str, array: Any) -> int:
        if self._engine.get_tensor_location(name) == self._trt.api.TensorLocation.HOST:
            self._on_host[name] = array
            address = int(array.ctypes.data)
        else:
            address = self._reserve(name, array.nbytes)
        self._context.set_tensor_address(name, address)
        return address

    def _reserve(self, name: str, size: int) -> int:
        if name not in self._buffers or self._buffers[name][1] < size:
            self._buffers[name] = self._device.allocate(size), size
        return self._buffers[name][0]

    def _make_allocator(self) -> Any:
        """Make an allocator for an output whose shape depends on the data."""
        base: Any = self._trt.api.IOutputAllocator
        reserve = self._reserve

        class Allocator(base):  # type: ignore[misc]
            def __init__(self) -> None:
                base.__init__(self)
                self.shape: Tuple[int, ...] = ()

            def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
                return reserve(name, size)

            def reallocate_output_async(
                self, name: str, memory: int, size: int, alignment: int, stream: int
            ) -> int:
                return reserve(name, size)

            def notify_shape(self, name: str, shape: Any) -> None:
                self.shape = tuple(shape)

        return Allocator()

    def launch(self) -> None:
        if not self._context.execute_async_v3(self._device.stream):
            raise self._trt.failure("the engine failed to run")

    def infer(self, sample: Dict[str, Any], replayed: bool = False) -> Dict[str, Any]:
        """Run one sample, and return its outputs.

        With `replayed`, run it as a CUDA graph. That only works if the previous run had the same
        input shapes.
        """
        self.bind(sample)
        graph = as_graph(self._device, self.launch) if replayed and self.has_fixed_outputs else None
        (graph or self.launch)()
        self._device.synchronize()
        return {name: self._fetch(name) for name in self.outputs}

    def layer_times(self, runs: int) -> Dict[str, List[float]]:
        """Run the bound sample under TensorRT's profiler."""
        base: Any = self._trt.api.IProfiler
        times: Dict[str, List[float]] = {}

        class Profiler(base):  # type: ignore[misc]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                times.setdefault(name, []).append(milliseconds)

        self._context.profiler = self._profiler = Profiler()
        for _ in range(runs):
            self.launch()
            self._device.synchronize()
        return times

    def _fetch(self, name: str) -> Any:
        if name in self._on_host:
            return self._on_host[name]
        sized = self._allocators.get(name)
        shape = sized.shape if sized else tuple(self._context.get_tensor_shape(name))
        return self._download(name, shape)

    def _download(self, name: str, shape: Tuple[int, ...]) -> Any:
        array = np.empty(shape, self.dtype(name))
        if array.size:
            self._device.download(_raw(array), self._buffers[name][0])
        return array


class _IndexedEngine(Engine):
    """An engine for TensorRT before 8.5.

    That API addresses bindings by index, and does not support data-dependent shapes.
    """

    def _describe(self) -> List[Dict[str, Any]]:
        engine = self._engine
        return [
            {
                "name": engine.get_binding_name(index),
                "is_input": engine.binding_is_input(index),
                "type": engine.get_binding_dtype(index).name,
                "shape": list(engine.get_binding_shape(index)),
            }
            for index in range(engine.num_bindings // engine.num_optimization_profiles)
        ]

    def bind(self, sample: Dict[str, Any]) -> None:
        for name in self.inputs:
            index, array = self._engine.get_binding_index(name), self._input(sample, name)
            declared = tuple(self.bindings[index]["shape"])
            if any(size < 0 for size in declared):
                fits = self._context.set_binding_shape(index, array.shape)
            else:
                fits = declared == array.shape
            if fits and self._engine.is_shape_binding(index):
                fits = self._context.set_shape_input(index, array.reshape(-1).tolist())
            if not fits:
                raise self._trt.failure(
                    f"the engine rejects shape {list(array.shape)} for '{name}'"
                )
            address = self._reserve(name, array.nbytes)
            if array.size:
                self._device.upload(address, _raw(array))
        for name in self.outputs:
            self._reserve(name, np.empty(self._shape(name), self.dtype(name)).nbytes)
        self._addresses = [self._buffers[binding["name"]][0] for binding in self.bindings]
        self._addresses += [0] * (self._engine.num_bindings - len(self.bindings))  # other profiles
        self._device.synchronize()

    def launch(self) -> None:
        if not self._context.execute_async_v2(self._addresses, self._device.stream):
            raise self._trt.failure("the engine failed to run")

    def _shape(self, name: str) -> Tuple[int, ...]:
        return tuple(self._context.get_binding_shape(self._engine.get_binding_index(name)))

    def _fetch(self, name: str) -> Any:
        return self._download(name, self._shape(name))
