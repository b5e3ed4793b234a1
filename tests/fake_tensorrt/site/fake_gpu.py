"""A fake GPU: device memory in a dictionary, and a simulated clock."""

import json
import os
import signal

SETTINGS = json.loads(os.environ["FAKE_TENSORRT"])
NAME, CAPABILITY, DRIVER, STREAM = "Stand-in", tuple(SETTINGS["capability"]), 12020, 0x5000

_memory, _engines = {}, []
clock = 0.0
events = []  # when each was last recorded
captured = None  # the launches of a graph, while one is being captured


def note(event, **facts):
    with open(SETTINGS["log"], "a") as stream:
        stream.write(json.dumps(dict(facts, event=event, pid=os.getpid())) + "\n")


def is_lost():
    if SETTINGS["lost_after"] is None:
        return False
    with open(SETTINGS["log"], "a+") as stream:
        stream.seek(0)
        return stream.read().count('"event": "build"') >= SETTINGS["lost_after"]


def start(library):
    if is_lost():
        raise RuntimeError("cuInit failed with CUDA_ERROR_UNKNOWN")
    note("cuda", library=library)


def load_engine():
    _engines.append(None)
    if len(_engines) > SETTINGS["most_engines"]:
        os.kill(os.getpid(), signal.SIGKILL)


def allocate(size):
    assert size > 0, "CUDA allocates no empty block"
    address = 0x7D00_0000_0000_0000 + (len(_memory) << 40)
    _memory[address] = bytearray(size)
    return address


def write(address, data):
    assert len(data) <= len(_memory[address]), "a write beyond the end of a buffer"
    _memory[address][: len(data)] = data


def read(address, size):
    assert size <= len(_memory[address]), "a read beyond the end of a buffer"
    return bytes(_memory[address][:size])


def spend(milliseconds):
    global clock
    if captured is None:
        clock += milliseconds
    else:
        captured.append(milliseconds)


class Driver:
    """The calls that the worker makes to libcuda.so.1 itself. Each returns 0 for success."""

    def cuInit(self, flags):
        return 999 if is_lost() else 0

    def cuDeviceGetCount(self, count):
        count._obj.value = 1
        return 0

    def cuEventElapsedTime(self, elapsed, start, end):
        elapsed._obj.value = events[end.value - 1] - events[start.value - 1]
        return 0

    def cuStreamBeginCapture_v2(self, stream, mode):
        global captured
        captured = []
        return 0

    def cuStreamEndCapture(self, stream, graph):
        global captured
        self._graph, captured = sum(captured), None
        return 0

    def cuGraphInstantiateWithFlags(self, runnable, graph, flags):
        runnable._obj.value = round(self._graph * 1000)
        return 0

    def cuGraphLaunch(self, runnable, stream):
        spend(runnable.value / 1000)
        return 0
