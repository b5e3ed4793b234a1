"""Time an INT8 plan for no particular board against FP16, once `apply` has a GPU to do it on.

The search for such a plan assumes that conversions to and from INT8 are fused, which depends on
the builder. A plan for a named release is priced for that release, and is built as it is.
"""

from dataclasses import dataclass, replace

from precfix.backends.base import Candidate
from precfix.backends.tensorrt import TensorRTBackend
from precfix.errors import CandidateError
from precfix.plan import Plan
from precfix.repairs.int8.fallback import int8_layers, with_layers
from precfix.samples.shapes import timing_sample
from precfix.search.problem import NO_FASTER
from precfix.storage.plan_file import StoredPlan
from precfix.workflow.session import Session


@dataclass(frozen=True)
class Fp16Rival:
    """The FP16 form of an INT8 plan, and the number of builds that it took.

    `ratio` is the INT8 engine's latency divided by the FP16 engine's. It is None unless the INT8
    engine is slower by more than timing noise.
    """

    candidate: Candidate
    builds: int
    ratio: float | None = None

    @property
    def warning(self) -> str:
        return (
            f"The plan was made for no particular board, and its INT8 engine took {self.ratio:.2f} "
            "times as long as FP16 here, so the result is FP16. Run `precfix repair` with this "
            "board to find the INT8 layers that are faster on it."
        )


def fp16_rival(
    session: Session, stored: StoredPlan, built: Candidate, backend: TensorRTBackend
) -> Fp16Rival | None:
    """Build and time the FP16 form of a candidate, if that is an INT8 plan for no board."""
    plan = built.plan
    if not plan.int8 or plan.platform.tensorrt or plan.device == "dla":
        return None
    fp16 = _in_fp16(session, stored, built)
    rival = Fp16Rival(fp16, builds=int(not backend.built(fp16)))
    session.progress("Timing the INT8 engine against FP16")
    try:
        backend.build(fp16)
    except CandidateError:  # the INT8 engine is then the only one
        return rival
    samples = session.samples_for_timing()
    ours, theirs = backend.time([built, fp16], samples, timing_sample(samples, session.options))
    if ours and theirs and ours.exceeds(theirs):
        return replace(rival, ratio=ours.median_ms / theirs.median_ms)
    return rival


def _in_fp16(session: Session, stored: StoredPlan, candidate: Candidate) -> Candidate:
    """Return the candidate without INT8.

    Equalization can add nodes, but it can also be what keeps a channel from overflowing. So it is
    dropped only if plain FP16 passed with these weights, and the plan has no other fix.
    """
    plan = with_layers(candidate.plan, int8_layers(candidate.plan, NO_FASTER))
    has_fixes = plan.scales or plan.constants or any(x.dtype != plan.default for x in plan.layers)
    plain_passes = stored.plain_passed and stored.model_sha256 == session.sha256
    if plan.channel_exponents and plain_passes and not has_fixes:
        plain = Plan(plan.target, io_dtype=plan.io_dtype, platform=plan.platform)
        return Candidate(session.structure, plain)
    return replace(candidate, plan=plan)
