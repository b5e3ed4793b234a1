import fake_gpu as gpu

mem_alloc = gpu.allocate


def init():
    gpu.start("pycuda")


def get_driver_version():
    return gpu.DRIVER


def memcpy_htod(address, array):
    gpu.write(address, memoryview(array).cast("B"))


def memcpy_dtoh(array, address):
    memoryview(array).cast("B")[:] = gpu.read(address, array.nbytes)


class Context:
    def push(self):
        pass

    def synchronize(self):
        assert gpu.captured is None, "a capture allows no waiting"


class Device:
    def __init__(self, index):
        assert index == 0

    def name(self):
        return gpu.NAME

    def compute_capability(self):
        return gpu.CAPABILITY

    def retain_primary_context(self):
        return Context()


class Stream:
    handle = gpu.STREAM


class Event(Context):
    def record(self, stream):
        self._time = gpu.clock

    def time_since(self, start):
        return self._time - start._time
