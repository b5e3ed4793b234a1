"""Device memory, a stream and event timing, through pycuda or else cuda-bindings."""

import ctypes
import importlib
from typing import Any, Callable, Dict, List, Optional, Tuple

from .trt import CHECK_THE_GPU, SetupError, WorkerError

LIBRARIES = ("pycuda", "cuda-bindings")
_WITHOUT_A_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE


class Device:
    """The first GPU, in its primary context, which is the one that TensorRT uses."""

    library = ""
    name = ""
    capability: Tuple[int, int] = (0, 0)
    driver = 0
    stream = 0

    def allocate(self, size: int) -> int:
        """Allocate device memory, which is only freed when the process exits."""
        raise NotImplementedError

    def upload(self, address: int, array: Any) -> None:
        raise NotImplementedError

    def download(self, array: Any, address: int) -> None:
        raise NotImplementedError

    def synchronize(self) -> None:
        raise NotImplementedError

    def milliseconds(self, launch: Callable[[], None]) -> float:
        """Time, on the GPU, the work that `launch` puts on the stream."""
        raise NotImplementedError


class _PyCuda(Device):
    library = "pycuda"

    def __init__(self) -> None:
        self._api: Any = importlib.import_module("pycuda.driver")
        self._api.init()
        device = self._api.Device(0)
        if hasattr(device, "retain_primary_context"):
            self._context = device.retain_primary_context()
            self._context.push()
        else:  # before pycuda 2020.1. TensorRT works in whichever context is current
            self._context = device.make_context()
        self._stream = self._api.Stream()
        self._events = self._api.Event(), self._api.Event()
        self._allocations: List[Any] = []
        self.name, self.capability = device.name(), device.compute_capability()
        self.driver, self.stream = self._api.get_driver_version(), self._stream.handle

    def allocate(self, size: int) -> int:
        self._allocations.append(self._api.mem_alloc(max(size, 1)))
        return int(self._allocations[-1])

    def upload(self, address: int, array: Any) -> None:
        self._api.memcpy_htod(address, array)

    def download(self, array: Any, address: int) -> None:
        self._api.memcpy_dtoh(array, address)

    def synchronize(self) -> None:
        self._context.synchronize()

    def milliseconds(self, launch: Callable[[], None]) -> float:
        start, end = self._events
        start.record(self._stream)
        launch()
        end.record(self._stream)
        end.synchronize()
        return float(end.time_since(start))


class _Bindings(Device):
    library = "cuda-bindings"

    def __init__(self) -> None:
        self._api: Any = importlib.import_module("cuda.bindings.driver")
        self._library: Any = _driver()
        self._call("cuInit", 0)
        device = self._call("cuDeviceGet", 0)
        self._call("cuCtxSetCurrent", self._call("cuDevicePrimaryCtxRetain", device))
        self._stream = self._call("cuStreamCreate", 0)
        self._events = self._call("cuEventCreate", 0), self._call("cuEventCreate", 0)
        kinds = self._api.CUdevice_attribute
        major = kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        minor = kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        self.capability = (
            self._call("cuDeviceGetAttribute", major, device),
            self._call("cuDeviceGetAttribute", minor, device),
        )
        self.name = self._call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
        self.driver, self.stream = self._call("cuDriverGetVersion"), int(self._stream)

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, function)(*arguments)
        if int(status):
            raise WorkerError(f"{function} failed with {status.name}")
        return results[0] if results else None

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", max(size, 1)))

    def upload(self, address: int, array: Any) -> None:
        self._call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def download(self, array: Any, address: int) -> None:
        self._call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def milliseconds(self, launch: Callable[[], None]) -> float:
        start, end = self._events
        self._call("cuEventRecord", start, self._stream)
        launch()
        self._call("cuEventRecord", end, self._stream)
        self._call("cuEventSynchronize", end)
        # cuda-bindings 13 only has a newer version of this call, which JetPack 6's driver lacks.
        elapsed, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in self._events)
        if self._library.cuEventElapsedTime(ctypes.byref(elapsed), *events):
            raise WorkerError("cuEventElapsedTime failed")
        return elapsed.value


def _driver() -> Optional[ctypes.CDLL]:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def gpu_present() -> bool:
    """Whether there is a GPU, even if its driver reports a fault.

    This asks the driver directly, so a missing Python library is not mistaken for a missing GPU.
    """
    driver, count = _driver(), ctypes.c_int()
    if driver is None:
        return False
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status:
        return status not in _WITHOUT_A_GPU
    return count.value > 0


def open_device(library: Optional[str] = None) -> Device:
    """Open the first GPU with the given CUDA library, or with the first one that works."""
    makers: Dict[str, Callable[[], Device]] = {"pycuda": _PyCuda, "cuda-bindings": _Bindings}
    reasons, installed = [], False
    for name in [library] if library else LIBRARIES:
        try:
            return makers[name]()
        except Exception as error:  # each library has its own exception types
            reasons.append(f"{name}: {error}")
            installed = installed or not isinstance(error, ImportError)
    why = "; ".join(reasons)
    if installed:
        raise SetupError(f"CUDA cannot start ({why}). {CHECK_THE_GPU}")
    raise SetupError(f"no CUDA library for Python works ({why}). Install pycuda or cuda-bindings")


def as_graph(device: Device, launch: Callable[[], None]) -> Optional[Callable[[], None]]:
    """Capture `launch` as a CUDA graph, and return a function that replays it, or None on failure.

    A replay has no CPU launch overhead, which would hide the differences between engines. pycuda
    has no graph API, so this calls the driver directly.
    """
    driver = _driver()
    if driver is None or not hasattr(driver, "cuGraphInstantiateWithFlags"):
        return None
    stream, graph, runnable = ctypes.c_void_p(device.stream), ctypes.c_void_p(), ctypes.c_void_p()
    # 1 is CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    if driver.cuStreamBeginCapture_v2(stream, 1):
        return None
    try:
        launch()
        captured = True
    except WorkerError:
        captured = False
    if driver.cuStreamEndCapture(stream, ctypes.byref(graph)) or not captured:
        return None
    if driver.cuGraphInstantiateWithFlags(ctypes.byref(runnable), graph, ctypes.c_ulonglong(0)):
        return None
    launch_graph = driver.cuGraphLaunch

    def replay() -> None:
        if launch_graph(runnable, stream):
            raise WorkerError("a CUDA graph failed to launch")

    return replay
