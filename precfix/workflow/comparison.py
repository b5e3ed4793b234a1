"""The `compare` command, which shows what changed between two results, as after retraining."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from precfix.errors import InputError
from precfix.plan import Plan
from precfix.results import Comparison, Latency, MovedLayer, Standing, Verdict
from precfix.storage.output_folder import FAILED, PLAN, REPORT
from precfix.storage.plan_file import read_plan

_VERDICTS = ("failed", "unchecked", "unproven", "passed")


class _Score(BaseModel):
    name: str
    score: float
    pictures: int


class _Accuracy(BaseModel):
    error: float | None = None
    score: _Score | None = None


class _Verification(BaseModel):
    verdict: Verdict
    backend: str | None = None
    accuracy: _Accuracy | None = None
    latency: Mapping[str, float] | None = None


class _Trial(BaseModel):
    chosen: bool = False
    estimated_cost: float | None = None


class _Environment(BaseModel):
    gpu: str | None = None


class _Report(BaseModel):
    """The parts of report.json that are compared."""

    verification: _Verification
    environment: _Environment = _Environment()
    candidates: list[_Trial] = []


def compare(old: Path, new: Path, max_drop: float, max_slowdown: float) -> Comparison:
    """Compare two output folders, and list the layers that changed and any regressions."""
    if not (max_drop >= 0 and max_slowdown >= 0):
        raise InputError("--max-drop and --max-slowdown cannot be negative. Give 0 or more.")
    (before, old_plan), (after, new_plan) = _read(old), _read(_latest(new))
    return Comparison(
        before,
        after,
        tuple(_moved(old_plan, new_plan)),
        tuple(_regressions(before, after, max_drop, max_slowdown)),
    )


def _latest(folder: Path) -> Path:
    """Return the folder with the latest result.

    A failed run keeps an earlier passing result in place, and writes to a subfolder.
    """
    return folder / FAILED if (folder / FAILED / REPORT).is_file() else folder


def _read(folder: Path) -> tuple[Standing, Plan]:
    path, remedy = folder / REPORT, "Give the output folder of `precfix repair` or `precfix apply`."
    try:
        report = _Report.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValidationError, UnicodeError) as error:
        raise InputError(f"{path} is not a complete precfix report. {remedy}") from error
    checked = report.verification
    accuracy, timed = checked.accuracy or _Accuracy(), checked.latency or {}
    standing = Standing(
        folder=folder,
        verdict=checked.verdict,
        backend=checked.backend,
        error=accuracy.error,
        measure=accuracy.score.name if accuracy.score else None,
        score=accuracy.score.score if accuracy.score else None,
        latency=Latency(timed["median_ms"], timed.get("spread_ms", 0))
        if "median_ms" in timed
        else None,
        gpu=report.environment.gpu,
        estimated_cost=next((t.estimated_cost for t in report.candidates if t.chosen), None),
    )
    return standing, read_plan(folder / PLAN, with_weights=False).plan


def _moved(old: Plan, new: Plan) -> Iterator[MovedLayer]:
    """Yield the layers whose precision or device differs between two plans."""

    def places(plan: Plan) -> tuple[dict[str, str], str]:
        def text(dtype: str, device: str) -> str:
            return dtype + f" on {device}" * ("dla" in (old.device, new.device))

        listed = {layer.name: text(layer.dtype.value, layer.device) for layer in plan.layers}
        return listed, text(plan.default.value, plan.device)

    (before, was_usual), (after, is_usual) = places(old), places(new)
    if was_usual != is_usual:
        yield MovedLayer(None, was_usual, is_usual)
    for name in before | after:
        if (was := before.get(name, was_usual)) != (now := after.get(name, is_usual)):
            yield MovedLayer(name, was, now)


def _regressions(
    old: Standing, new: Standing, max_drop: float, max_slowdown: float
) -> Iterator[str]:
    if new.verdict == "failed" or _VERDICTS.index(new.verdict) < _VERDICTS.index(old.verdict):
        yield f"the verdict is {new.verdict}, and was {old.verdict}"
    if old.score is not None:
        if new.score is None or new.measure != old.measure:
            yield f"the new result has no {old.measure} to compare"
        elif (drop := old.score - new.score) > max_drop:
            yield f"{old.measure} falls by {drop:.1f} points, and --max-drop allows {max_drop:g}"
    growth, kind = 1.0, "latency"
    if old.latency and new.latency and old.gpu == new.gpu:
        if new.latency.exceeds(old.latency) and old.latency.median_ms:
            growth = new.latency.median_ms / old.latency.median_ms
    elif old.estimated_cost and new.estimated_cost:
        growth, kind = new.estimated_cost / old.estimated_cost, "estimated cost"
    if (percent := 100 * (growth - 1)) > max_slowdown:
        yield f"the {kind} grows by {percent:.0f}%, and --max-slowdown allows {max_slowdown:g}%"
