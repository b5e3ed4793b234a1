"""Repair ONNX models that are right in FP32 and wrong as FP16 TensorRT engines."""

import os
import sys
from typing import TYPE_CHECKING, Any

from precfix.errors import BackendError, InputError, PrecfixError

if TYPE_CHECKING:
    from precfix.api import apply, compare, diagnose, repair, verify
    from precfix.results import Check, Comparison, Diagnosis, Result

# ONNX Runtime sends usage data to its maker, unless this variable is set when it loads. Every
# module of precfix runs this file first, and child processes inherit the variable.
if "ORT_DISABLE_TELEMETRY" not in os.environ:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if "onnxruntime" in sys.modules:  # the caller has loaded it already
        sys.modules["onnxruntime"].disable_telemetry_events()

__version__ = "0.3.0"
__all__ = [
    "BackendError",
    "Check",
    "Comparison",
    "Diagnosis",
    "InputError",
    "PrecfixError",
    "Result",
    "apply",
    "compare",
    "diagnose",
    "repair",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Import the rest on first use, so that `precfix --help` need not wait for ONNX."""
    if name not in __all__:
        raise AttributeError(f"module 'precfix' has no attribute '{name}'")
    from importlib import import_module

    return getattr(import_module("precfix.results" if name[0].isupper() else "precfix.api"), name)
