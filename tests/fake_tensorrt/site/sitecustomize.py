"""Make ctypes load the fake CUDA driver."""

import ctypes

_open = ctypes.CDLL.__new__


def _new(cls, name, *arguments, **keywords):
    if name != "libcuda.so.1":
        return _open(cls)
    import fake_gpu

    return fake_gpu.Driver()


ctypes.CDLL.__new__ = staticmethod(_new)
