"""The frozen dataclasses that precfix's functions return."""

from precfix.results.candidates import EngineTypes, ListedRung, TaskHint, Trial
from precfix.results.comparison import Comparison, MovedLayer, Standing
from precfix.results.diagnosis import (
    Cause,
    Diagnosis,
    ErrorCause,
    ErrorSource,
    Fault,
    Rounding,
    TensorProfile,
)
from precfix.results.hardware import DlaUse, Int8Use, OffDla, Segment, Sensitivity
from precfix.results.measurements import (
    BROKEN,
    Accuracy,
    LabelScore,
    Latency,
    MetricScore,
    OutputErrors,
    SampleError,
)
from precfix.results.outcomes import (
    FEWEST_PICTURES,
    FEWEST_STEPS,
    Binding,
    Check,
    Evidence,
    Result,
    Verdict,
    Verification,
)
from precfix.targets.environment import Environment

__all__ = [
    "BROKEN",
    "FEWEST_PICTURES",
    "FEWEST_STEPS",
    "Accuracy",
    "Binding",
    "Cause",
    "Check",
    "Comparison",
    "Diagnosis",
    "DlaUse",
    "EngineTypes",
    "Environment",
    "ErrorCause",
    "ErrorSource",
    "Evidence",
    "Fault",
    "Int8Use",
    "LabelScore",
    "Latency",
    "ListedRung",
    "MetricScore",
    "MovedLayer",
    "OffDla",
    "OutputErrors",
    "Result",
    "Rounding",
    "SampleError",
    "Segment",
    "Sensitivity",
    "Standing",
    "TaskHint",
    "TensorProfile",
    "Trial",
    "Verdict",
    "Verification",
]
