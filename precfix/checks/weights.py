"""Weight each output value for the error model, according to how the checks count its error."""

import math

import numpy as np

from precfix.checks.comparison import Criteria
from precfix.checks.default import sentinels, strictness_of_variation
from precfix.checks.detectors.importance import importance
from precfix.checks.detectors.tables import Outputs
from precfix.checks.measures import norm
from precfix.model.graph.weights import Array

# Under the default check, detections have a looser limit than the relative L2 error, so they get
# this lower weight.
_BESIDE_DEFAULT = 0.5
_NUMERIC_RULES = ("default", "l2")


def even_weights(values: Array) -> Array:
    """Return the weights of the relative L2 error. Infinite and masked values get 0."""
    counted = np.isfinite(values)
    if (apart := sentinels(np.where(counted, values, 0))) is not None:
        counted &= ~apart
    return np.asarray(counted * np.float32(1 / (norm(np.where(counted, values, 0)) or 1.0)))


def weights_of(criteria: Criteria, outputs: Outputs) -> dict[str, Array]:
    """Return the weights of the outputs that a check judges more strictly than by relative L2.

    These have a large offset, small-valued parts or detections. Others use `even_weights`.
    """
    found: dict[str, Array] = {}
    for name, rules in criteria.rules.items():
        values = outputs[name]
        is_numeric = isinstance(values, np.ndarray) and values.dtype.kind == "f"
        if is_numeric and values.size and any(rule.kind in _NUMERIC_RULES for rule in rules):
            even = even_weights(values)
            factor = strictness_of_variation(np.where(even > 0, values, 0))
            found |= {name: even * np.float32(factor)} if factor > 1 else {}
        for part in {p for rule in rules for p in rule.parts if values.size and p.is_in(values)}:
            weights = found.setdefault(name, even_weights(values))
            slices, indices = np.moveaxis(weights, part.axis, 0), list(part.indices)
            slices[indices] = np.maximum(slices[indices], 1 / part.norm(values))
    for check in criteria.boxes:
        for name, weights in importance(check.detector, outputs).items():
            if weights.size and any(r.kind in _NUMERIC_RULES for r in criteria.rules[name]):
                numeric = found[name] if name in found else even_weights(outputs[name])
                share = _BESIDE_DEFAULT / math.sqrt(len(criteria.boxes))
                weights = np.hypot(numeric, np.float32(share) * weights)
            found[name] = weights
    return found
