"""Give all of precfix's ONNX Runtime sessions one memory arena.

Hundreds of sessions can be open at once, so they cannot each keep an arena. With no arena, every
tensor gets fresh pages, and the page faults take as long as the run itself.
"""

import ctypes
from functools import cache

import numpy as np
import onnx.parser
import onnxruntime as ort

_EMPTY = '<ir_version: 7, opset_import: ["": 13]> empty (float[1] x) => (float[1] y) { y = Neg(x) }'


def use_shared_arena(options: ort.SessionOptions) -> None:
    _register_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")


def release_memory() -> None:
    """Return the unused parts of the arena and of the heap to the operating system.

    NumPy cannot reuse the arena's memory, so call this when a stage of the work ends.
    """
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    _empty_session().run(None, {"x": np.zeros(1, np.float32)}, options)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@cache
def _register_arena() -> None:
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


@cache
def _empty_session() -> ort.InferenceSession:
    """Open a session that does nothing, since only the end of a run can shrink an arena."""
    use_shared_arena(options := ort.SessionOptions())
    options.intra_op_num_threads = 1
    model = onnx.parser.parse_model(_EMPTY).SerializeToString()
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])
