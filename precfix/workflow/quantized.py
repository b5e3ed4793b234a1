"""Prepare a model that already has Q/DQ nodes for the search."""

from dataclasses import replace

from precfix.repairs.int8.given import merged_activations, quantization_of, unrounded_weights
from precfix.repairs.rewrites.dequantize import without_quantizers
from precfix.repairs.rewrites.matching import Editor
from precfix.search.problem import Problem
from precfix.workflow.session import Session
from precfix.workflow.variants import UNQUANTIZE, with_model


def unquantized(session: Session, problem: Problem) -> Problem:
    """Remove the Q/DQ nodes. The plan keeps their ranges, and makes no further layer INT8."""
    if not session.is_quantized:
        return problem
    given, original = problem.stats.model, session.original
    activations = merged_activations(given, original)
    model = without_quantizers(Editor(given), activations)
    weights = tuple(unrounded_weights(model, original)) if original else ()
    return replace(
        with_model(session, problem, model, UNQUANTIZE),
        base=replace(problem.base, rounded_weights=weights, activations=activations),
        quantized=quantization_of(given),
    )
