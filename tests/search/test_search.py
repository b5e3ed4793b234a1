"""The search on engines, against a back end whose faults and speeds the tests choose."""

import math
import random

import numpy as np
import pytest

import precfix
from precfix.output.report.summary import summary
from precfix.progress import Reason, Step
from precfix.search.faults import needed
from tests import zoo
from tests.doubles import FakeEngines, Tf32Engines
from tests.models import Example, matrix
from tests.oracle import runner

DEPTH = 60
CHAIN = Example(
    "(float[4,8] t0) => (float[4,8] y) {"
    + "".join(f"[n{i}] t{i + 1} = Mul(t{i}, k{i % 2}) " for i in range(DEPTH))
    + f"[last] y = MatMul(t{DEPTH}, w) }}",
    lambda rng: {"t0": rng.normal(size=(4, 8))},
    {"k0": 2.0, "k1": 0.5, "w": matrix(8, 8)},
)

# Each factor rounds to 1, so every node that stays in FP16 adds to the error.
DRIFT = Example(
    "(float[4,8] t0) => (float[4,8] t80) {"
    + "".join(f"[n{i}] t{i + 1} = Mul(t{i}, k{i % 2}) " for i in range(80))
    + "}",
    lambda rng: {"t0": rng.normal(size=(4, 8))},
    {"k0": 1.0004, "k1": 1.0003},
)


@pytest.fixture
def on_engines(tmp_path, monkeypatch):
    def call(example, faults=None, double=FakeEngines, **options):
        engines = double(tmp_path, **faults or {}).install(monkeypatch)
        given = {"output": tmp_path / "out"} | options
        return precfix.repair(example.model(), example.samples(), **given), engines

    return call


def needing(*names):
    return {"broken": lambda plan: not plan.pinned.issuperset(names)}


def test_where_engine_and_emulator_agree_few_engines_are_built(on_engines, tmp_path):
    result, engines = on_engines(zoo.CONV_OVERFLOW, strict=True)
    assert result.passed and result.verification.engine == "measured"
    assert result.builds == len(engines.plans) <= 3
    assert (tmp_path / "out/model.engine").read_text() == repr(result.plan)
    timed = {trial.label for trial in result.candidates if trial.latency}
    assert timed == {"FP32", "plain FP16", "scaled"}


def test_a_healthy_model_is_only_converted_and_no_engine_is_built_twice(on_engines):
    result, engines = on_engines(zoo.HEALTHY)
    assert not result.plan.layers and not result.plan.scales
    assert len({repr(plan.layers) for plan in engines.plans}) == len(engines.plans)


@pytest.mark.parametrize("faulty", [("n7",), ("n3", "n41"), ("n0", "n30", "last")])
def test_faults_that_only_the_engine_shows_are_found_by_bisection(faulty, on_engines):
    result, _ = on_engines(CHAIN, needing(*faulty))
    assert {(pin.name, pin.reason) for pin in result.plan.fp32_nodes} == {
        (n, "kernel") for n in faulty
    }
    assert result.builds <= 2 + len(faulty) * (math.log2(DEPTH) + 3)
    assert {fault.node for fault in result.diagnosis.faults} == set(faulty)


def test_a_wrong_fp32_engine_is_blamed_on_tensorrt(on_engines):
    result, engines = on_engines(CHAIN, {"broken": lambda plan: True})
    assert result.verification.verdict == "failed"
    assert any("TensorRT itself causes the error" in warning for warning in result.warnings)
    assert len(engines.plans) <= 3


def test_a_model_that_tensorrt_cannot_build_is_an_error_of_the_back_end(on_engines):
    with pytest.raises(precfix.BackendError, match="even in FP32: the builder crashed"):
        on_engines(zoo.HEALTHY, {"unbuildable": lambda plan: True})


def test_a_crashed_build_costs_one_candidate(on_engines):
    result, _ = on_engines(
        zoo.LAYER_NORM, {"unbuildable": lambda plan: bool(plan.rewrites)}, explore=True
    )
    assert result.passed and result.plan.rewrites == ()
    assert "the builder crashed" in [trial.accuracy.failure for trial in result.candidates]


@pytest.mark.parametrize(("fused", "kept"), [(0.9, True), (1.1, False)])
def test_of_two_forms_that_hold_the_faster_is_kept(fused, kept, on_engines):
    def milliseconds(plan):
        return 3 if plan.fp32_nodes else fused if plan.rewrites else 1

    result, _ = on_engines(zoo.LAYER_NORM, {"milliseconds": milliseconds}, explore=True)
    assert result.plan.rewrites == (("fuse-layer-norms",) if kept else ())


def test_fp32_wins_where_it_is_faster(on_engines):
    result, _ = on_engines(zoo.HEALTHY, {"milliseconds": lambda plan: 1 if plan.pinned else 2})
    assert {pin.reason for pin in result.plan.fp32_nodes} == {"baseline"}


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_max_builds_returns_the_best_verified_plan(limit, on_engines):
    result, engines = on_engines(CHAIN, needing("n3", "n41"), max_builds=limit)
    assert len(engines.plans) == result.builds == limit
    assert result.passed == (limit > 1)
    assert result.plan.pinned in [plan.pinned for plan in engines.plans]
    assert any("budget" in warning for warning in result.warnings)


def test_a_time_budget_still_gives_a_verified_plan(repair):
    result = repair(DRIFT, time_budget=1e-6)
    assert result.verification.verdict == "passed" and result.verification.accuracy.samples == 8
    assert len(result.plan.fp32_nodes) < 80
    assert any("budget" in warning for warning in result.warnings)


def test_a_second_or_interrupted_run_repeats_nothing(on_engines):
    cut, _ = on_engines(CHAIN, needing("n9"), max_builds=4)
    rest, _ = on_engines(CHAIN, needing("n9"))
    again, engines = on_engines(CHAIN, needing("n9"))
    assert cut.builds == 4 and rest.plan.pinned == {"n9"}
    assert (again.builds, engines.timings) == (0, 0)
    assert again.plan == rest.plan


def test_the_same_inputs_give_the_same_plan(repair, tmp_path):
    first, second = (repair(zoo.RMS_NORM, cache=tmp_path / name) for name in "ab")
    assert first.plan == second.plan


def test_bisection_finds_exactly_the_needed_items():
    rng = random.Random(0)
    for count in (0, 1, 2, 5, 40, 300):
        faulty = set(rng.sample(range(300), count))
        assert set(needed(range(300), faulty.issubset)) == faulty


def test_bisection_keeps_the_earlier_of_two_items_that_each_suffice():
    assert needed(range(50), lambda kept: bool({12, 31}.intersection(kept))) == [12]


def test_an_error_that_many_nodes_share_keeps_its_margin(repair):
    result = repair(DRIFT, strategies="pin")
    checked = result.verification
    assert checked.verdict == "passed" and not result.warnings
    assert 0.3 < checked.accuracy.ratio < 0.8 and checked.evidence.bound <= 1
    assert 45 < len(result.plan.fp32_nodes) < 60


def test_more_samples_buy_a_faster_plan_and_the_summary_says_so(repair):
    few, many = (repair(DRIFT, inputs=DRIFT.samples(count), tolerance=0.0095) for count in (8, 64))
    assert len(many.plan.fp32_nodes) < len(few.plan.fp32_nodes)
    assert "more samples may allow a faster plan" in dict(summary(few))["Evidence"]
    assert "would not allow" in dict(summary(repair(zoo.CONV_OVERFLOW)))["Evidence"]


def test_a_board_that_builds_only_the_emulators_plan_gets_the_same_advice(on_engines):
    result, engines = on_engines(DRIFT, {"milliseconds": lambda plan: 1})
    assert result.verification.proven and len(engines.plans) <= 3
    assert "more samples may allow a faster plan" in dict(summary(result))["Evidence"]


def test_samples_that_pass_with_too_little_margin_leave_the_plan_unproven(repair):
    result = repair(DRIFT, strategies="scale", tolerance=0.033)
    assert result.verification.accuracy.passed and result.verification.verdict == "unproven"
    assert "too little margin" in dict(summary(result))["Verdict"]


def test_a_spread_error_blames_no_node(repair):
    result = repair(DRIFT)
    assert result.plan.fp32_nodes and result.diagnosis.faults == ()
    assert "rounding of weights" in dict(summary(result))["Cause"]
    assert not precfix.diagnose(DRIFT.model(), DRIFT.samples()).passed


CANCELLING = Example(
    """(float[4,16] x) => (float[4,16] y) {
    h = MatMul(x, w)  [up] u = Add(h, big)  [down] d = Sub(u, big)  [hot] g = MatMul(d, v)
    y = Relu(g) }""",
    zoo.normal(4, 16),
    {"w": matrix(16, 16), "big": 1024.0, "v": matrix(16, 16, seed=1)},
)


def test_rounding_of_activations_is_named_with_its_place(repair):
    result = repair(CANCELLING)
    assert result.plan.pinned == {"up", "down"} and not result.plan.rounded_weights
    assert (
        "rounding of activations and accumulators (100% of the error), most at up"
        in dict(summary(result))["Cause"]
    )


def test_what_makes_the_nan_is_named_before_rounding(repair):
    weights = CANCELLING.weights | {"v": matrix(16, 16, gain=1e5)}
    result = repair(Example(CANCELLING.text, CANCELLING.draw, weights))
    assert result.plan.pinned == {"up", "down"}
    assert "at hot" in dict(summary(result))["Cause"]
    assert result.diagnosis.plain.samples == 8


def test_progress_counts_the_work_and_gives_reasons(repair):
    messages = []
    repair(DRIFT, progress=messages.append)
    steps = [message for message in messages if isinstance(message, Step)]
    assert all(0 <= step.done < step.total == 100 for step in steps)
    assert [step.done for step in steps] == sorted(step.done for step in steps)
    assert any("best so far" in step for step in steps)
    reasons = {message.split()[0] for message in messages if isinstance(message, Reason)}
    assert {"Accepted", "Rejected"} < reasons


def test_an_output_that_is_always_empty_is_reported(repair):
    nothing = Example(
        "(float[8] x) => (int64[1,N] y) { big = Greater(x, limit)  y = NonZero(big) }",
        zoo.normal(8),
        {"limit": 100.0},
    )
    assert any("empty on every sample" in warning for warning in repair(nothing).warnings)


def test_a_near_miss_on_the_engine_is_fixed_with_a_margin(on_engines):
    early = {f"n{i}" for i in range(12)}
    result, _ = on_engines(CHAIN, {"broken": lambda plan: 0.0015 * len(early - plan.pinned)})
    assert result.verification.accuracy.error < 0.008
    assert result.plan.pinned < early


class Amplifying(FakeEngines):
    """Its error is the emulated one times `gain`."""

    gain = 1.0

    def compute(self, candidate, samples, indices):
        exact = runner(DRIFT.model())
        for index, found in zip(indices, super().compute(candidate, samples, indices), strict=True):
            (want,) = exact(samples.get(index))
            yield {"t80": want + np.float32(self.gain) * (found["t80"] - want)}


def on_amplifying(on_engines, gain, **options):
    double = type("Engines", (Amplifying,), {"gain": gain})
    return on_engines(DRIFT, double=double, **options)[0]


def test_an_engine_that_errs_more_than_predicted_moves_up_the_ladder(on_engines, repair):
    emulated, built = repair(DRIFT), on_amplifying(on_engines, 2.0)
    assert built.verification.proven and built.builds <= 6
    assert len(emulated.plan.pinned) < len(built.plan.pinned) < 80


@pytest.mark.parametrize("typing", ["strong", "weak"])
def test_one_that_errs_less_moves_down_unless_the_builder_chose_its_types(
    typing, on_engines, repair
):
    emulated, built = repair(DRIFT), on_amplifying(on_engines, 0.5, explore=True, typing=typing)
    assert built.verification.proven
    assert (len(built.plan.pinned) < len(emulated.plan.pinned)) == (typing == "strong")


def test_an_engine_whose_runs_differ_is_not_chosen(on_engines):
    result, _ = on_engines(CHAIN, {"noisy": lambda plan: 2.5 * ("n7" not in plan.pinned)})
    assert any(trial.accuracy.unstable for trial in result.candidates)
    assert result.passed and "n7" in result.plan.pinned


LAYERS = Example(
    "(float[8,8] t0) => (float[8,8] t20) {"
    + "".join(
        f"[m{i}] h{i} = MatMul(t{i}, w) [s{i}] p{i} = Softmax(h{i}) t{i + 1} = Add(p{i}, t{i}) "
        for i in range(20)
    )
    + "}",
    lambda rng: {"t0": rng.normal(size=(8, 8))},
    {"w": matrix(8, 8, gain=0.1)},
)


def test_an_error_from_one_kind_of_node_leaves_the_products_in_fp16(on_engines):
    kind = {f"s{i}" for i in range(20)}
    faults = {
        "broken": lambda plan: 0.002 * len(kind - plan.pinned),
        "milliseconds": lambda plan: 1 + 0.01 * len(plan.pinned),
    }
    result, _ = on_engines(LAYERS, faults, strategies="pin")
    assert result.verification.proven and result.plan.pinned < kind


def test_only_the_products_that_need_it_are_split_where_fp32_is_tf32(on_engines):
    faults = {"broken": lambda plan: 0.03 * ("m19" not in plan.split_products)}
    result, _ = on_engines(LAYERS, faults, Tf32Engines)
    assert result.verification.proven and result.plan.split_products == ("m19",)


def test_no_product_is_split_where_fp32_is_exact(on_engines):
    result, engines = on_engines(LAYERS, {"broken": lambda plan: 0.03})
    assert not result.passed and not any(plan.split_products for plan in engines.plans)
