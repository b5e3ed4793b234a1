"""The relative L2 error, computed with no code of precfix."""

from __future__ import annotations

import math

import numpy as np


def relative_l2(reference: np.ndarray, result: np.ndarray) -> float:
    """Return |result - reference| / |reference|; infinity if the result is not finite."""
    if not np.isfinite(result).all():
        return math.inf
    exact = reference.astype(np.float64)
    return float(np.linalg.norm(result - exact) / np.linalg.norm(exact))
