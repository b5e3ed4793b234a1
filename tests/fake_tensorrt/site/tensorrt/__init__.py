"""A strict fake of classic TensorRT, 8.2 to 11, that computes with NumPy.

Its names are those of NVIDIA's Python bindings at the tags 8.2.1, 8.5.2, v8.6.1, v10.3.0 and
v11.1. What the chosen version lacks is absent, and no unknown attribute can be set.
"""

from . import release
from .builder import Builder  # noqa: F401
from .names import *  # noqa: F403
from .parser import OnnxParser  # noqa: F401
from .runtime import ICudaEngine, IOutputAllocator, IProfiler, Runtime  # noqa: F401

__version__ = release.TEXT

if not release.within((8, 5)):
    del IOutputAllocator, TensorIOMode  # noqa: F821
if not release.within((8, 4)):
    del MemoryPoolType  # noqa: F821


def init_libnvinfer_plugins(logger, namespace):
    return True


class _Registry(release.Strict):
    @release.only((8, 6))
    def load_library(self, plugin_path):
        release.gpu.note("load_library", path=plugin_path)
        return 1


def get_plugin_registry():
    return _Registry()
