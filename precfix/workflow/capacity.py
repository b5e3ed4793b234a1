"""What a machine can do for a target."""

import os

from precfix.model.graph.model import Model
from precfix.model.runtime.session import cpu_count
from precfix.targets.environment import Environment
from precfix.targets.formats import DLA_TARGETS
from precfix.targets.platforms import Platform

_CORES_A_BUILD, _BYTES_A_BUILD, _MODELS_A_BUILD, _MOST_PARALLEL = 4, 2**31, 8, 6
_FIRST_WITH_BF16 = 8.0


def mismatch(found: Environment, wanted: Platform) -> str | None:
    """Why a machine's TensorRT must have no say in a plan for another, and gives it no engine."""
    if not found.builds or not wanted.tensorrt:
        return None
    if found.platform.tensorrt != wanted.tensorrt:
        return f"the plan is for {wanted}, and {found.host or 'this machine'} has {found.release}"
    if wanted.jetpack and not found.is_jetson and not found.host:
        return f"the plan is for {wanted}, and this machine is no Jetson"
    return None


def lack(found: Environment, target: str) -> str | None:
    """Why a machine that builds engines builds none for this target."""
    if found.builds and target in DLA_TARGETS and not found.dla_cores:
        return "this machine has no DLA"
    capability = float(found.compute_capability or _FIRST_WITH_BF16)
    if found.builds and target == "bf16" and capability < _FIRST_WITH_BF16:
        return f"{found.gpu} has no BF16, which needs an Ampere GPU or a later one"
    return None


def affordable_builds(found: Environment, model: Model) -> int:
    """Classic TensorRT picks kernels by timing them, so its builds must not share the GPU."""
    if found.module != "tensorrt_rtx" or found.host:
        return 1
    weights = sum(weight.nbytes for weight in model.weights.values())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    by_memory = memory // (_BYTES_A_BUILD + _MODELS_A_BUILD * weights)
    return max(1, min(_MOST_PARALLEL, cpu_count() // _CORES_A_BUILD, by_memory))
