"""Each call returns a status, and then its results.

As with release 13 on JetPack 6, cuEventElapsedTime is not available.
"""

import ctypes
import enum

import fake_gpu as gpu


class CUdevice_attribute(enum.Enum):
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76


_CALLS = {
    "cuInit": lambda flags: gpu.start("cuda-bindings"),
    "cuDeviceGet": lambda index: 0,
    "cuDevicePrimaryCtxRetain": lambda device: 1,
    "cuCtxSetCurrent": lambda context: None,
    "cuCtxSynchronize": lambda: None,
    "cuStreamCreate": lambda flags: gpu.STREAM,
    "cuDeviceGetAttribute": lambda kind, device: gpu.CAPABILITY[kind.value - 75],
    "cuDeviceGetName": lambda size, device: gpu.NAME.encode().ljust(size, b"\0"),
    "cuDriverGetVersion": lambda: gpu.DRIVER,
    "cuMemAlloc": gpu.allocate,
    "cuMemcpyHtoD": lambda address, host, size: gpu.write(address, ctypes.string_at(host, size)),
    "cuMemcpyDtoH": lambda host, at, size: ctypes.memmove(host, gpu.read(at, size), size) and None,
    "cuEventCreate": lambda flags: gpu.events.append(None) or len(gpu.events),
    "cuEventRecord": lambda event, stream: gpu.events.__setitem__(event - 1, gpu.clock),
    "cuEventSynchronize": lambda event: None,
}


def _with_status(function):
    def call(*arguments):
        result = function(*arguments)
        return (0,) if result is None else (0, result)

    return call


globals().update({name: _with_status(function) for name, function in _CALLS.items()})
