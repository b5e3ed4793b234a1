"""A fake TensorRT-RTX: its runtime configuration API, on top of the fake TensorRT 11."""

import enum

import fake_gpu
import tensorrt
from tensorrt import *  # noqa: F403

if fake_gpu.SETTINGS["module"] != "tensorrt_rtx":
    raise ImportError("the stand-in is classic TensorRT")

__version__ = "1.4.0.76"
DynamicShapesKernelSpecializationStrategy = enum.Enum("Strategy", "LAZY EAGER NONE")


class _RuntimeCache:
    def serialize(self):
        return b"kernels"

    def deserialize(self, data):
        return data == b"kernels"


class _RuntimeConfig:
    __slots__ = ("_cache", "dynamic_shapes_kernel_specialization_strategy")

    def create_runtime_cache(self):
        return _RuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache


tensorrt.ICudaEngine.create_runtime_config = lambda engine: _RuntimeConfig()
