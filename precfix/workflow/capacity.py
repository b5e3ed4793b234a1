"""Decide whether a machine can build engines for a target, and how many at a time."""

import os

from precfix.model.graph.model import Model
from precfix.model.runtime.session import cpu_count
from precfix.targets.environment import Environment
from precfix.targets.formats import DLA_TARGETS
from precfix.targets.platforms import Platform

_CORES_A_BUILD, _BYTES_A_BUILD, _MODELS_A_BUILD, _MOST_PARALLEL = 4, 2**31, 8, 6
_FIRST_WITH_BF16 = 8.0


def mismatch(found: Environment, wanted: Platform) -> str | None:
    """Return the reason why this machine's TensorRT cannot stand in for the `wanted` platform.

    Return None if it can. Otherwise it is used neither to choose the plan nor to build the engine.
    """
    if not found.builds or not wanted.tensorrt:
        return None
    if found.platform.tensorrt != wanted.tensorrt:
        return f"the plan is for {wanted}, and {found.host or 'this machine'} has {found.release}"
    if wanted.jetpack and not found.is_jetson and not found.host:
        return f"the plan is for {wanted}, and this machine is not a Jetson"
    return None


def lack(found: Environment, target: str) -> str | None:
    """Return the reason why a machine with a working TensorRT cannot build this target, if any."""
    if found.builds and target in DLA_TARGETS and not found.dla_cores:
        return "this machine has no DLA"
    capability = float(found.compute_capability or _FIRST_WITH_BF16)
    if found.builds and target == "bf16" and capability < _FIRST_WITH_BF16:
        return f"{found.gpu} has no BF16, which needs an Ampere GPU or a later one"
    return None


def affordable_builds(found: Environment, model: Model) -> int:
    """Return how many engines can be built in parallel.

    Classic TensorRT picks kernels by timing them, so its builds must not share the GPU.
    """
    if found.module != "tensorrt_rtx" or found.host:
        return 1
    weights = sum(weight.nbytes for weight in model.weights.values())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    by_memory = memory // (_BYTES_A_BUILD + _MODELS_A_BUILD * weights)
    return max(1, min(_MOST_PARALLEL, cpu_count() // _CORES_A_BUILD, by_memory))
