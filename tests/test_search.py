"""The search on engines, against a back end whose faults and speeds the tests choose."""

import math
import random

import pytest

import precfix
from precfix.search.budget import BudgetEnded
from precfix.search.minimise import minimise
from precfix.search.spread import Groups, release_regions
from tests import zoo
from tests.doubles import FakeEngines
from tests.graphs import structure_of
from tests.models import Example, matrix, parse

DEPTH = 60
CHAIN = Example(
    "(float[4,8] t0) => (float[4,8] y) {"
    + "".join(f"[n{i}] t{i + 1} = Mul(t{i}, k{i % 2}) " for i in range(DEPTH))
    + f"[last] y = MatMul(t{DEPTH}, w) }}",
    lambda rng: {"t0": rng.normal(size=(4, 8))},
    {"k0": 2.0, "k1": 0.5, "w": matrix(8, 8)},
)


@pytest.fixture
def on_engines(tmp_path, monkeypatch):
    def call(example, faults=None, **options):
        engines = FakeEngines(tmp_path, **faults or {}).install(monkeypatch)
        given = {"output": tmp_path / "out"} | options
        return precfix.repair(example.model(), example.samples(), **given), engines

    return call


def needing(*names):
    return {"broken": lambda plan: not plan.pinned.issuperset(names)}


def test_where_engine_and_emulator_agree_few_engines_are_built(on_engines, tmp_path):
    result, engines = on_engines(zoo.CONV_OVERFLOW, strict=True)
    assert result.passed and result.verification.engine == "measured"
    assert result.builds == len(engines.plans) == 3
    assert (tmp_path / "out/model.engine").read_text() == repr(result.plan)
    timed = {trial.label for trial in result.candidates if trial.latency}
    assert timed == {"FP32", "plain FP16", "frugal scales"}


def test_a_healthy_model_takes_two_builds(on_engines):
    result, _ = on_engines(zoo.HEALTHY)
    assert (result.builds, result.plan.fp32_nodes) == (2, ())


@pytest.mark.parametrize("faulty", [("n7",), ("n3", "n41"), ("n0", "n30", "last")])
def test_faults_that_only_the_engine_shows_are_found_in_k_log_n_builds(faulty, on_engines):
    result, _ = on_engines(CHAIN, needing(*faulty))
    assert {(pin.name, pin.reason) for pin in result.plan.fp32_nodes} == {
        (n, "kernel") for n in faulty
    }
    assert result.verification.minimal_on == "tensorrt"
    assert result.builds <= 2 + len(faulty) * (math.log2(DEPTH) + 3)
    assert {fault.node for fault in result.diagnosis.faults} == set(faulty)


def test_a_wrong_fp32_engine_is_blamed_on_tensorrt(on_engines):
    result, engines = on_engines(CHAIN, {"broken": lambda plan: True})
    assert result.verification.verdict == "failed"
    assert any("TensorRT itself is at fault" in warning for warning in result.warnings)
    assert len(engines.plans) == 2


def test_a_model_that_tensorrt_cannot_build_is_an_error_of_the_back_end(on_engines):
    with pytest.raises(precfix.BackendError, match="even in FP32: the builder crashed"):
        on_engines(zoo.HEALTHY, {"unbuildable": lambda plan: True})


def test_a_crashed_build_costs_one_candidate(on_engines):
    result, _ = on_engines(zoo.LAYER_NORM, {"unbuildable": lambda plan: bool(plan.rewrites)})
    assert result.passed and result.plan.rewrites == ()
    assert "the builder crashed" in [trial.accuracy.failure for trial in result.candidates]


@pytest.mark.parametrize(("fused", "kept"), [(0.9, True), (0.995, False), (1.1, False)])
def test_a_rewrite_is_kept_only_where_it_measures_faster(fused, kept, on_engines):
    def milliseconds(plan):
        return 3 if plan.fp32_nodes else fused if plan.rewrites else 1

    result, _ = on_engines(zoo.LAYER_NORM, {"milliseconds": milliseconds})
    assert result.plan.rewrites == (("fuse-layer-norms",) if kept else ())


@pytest.mark.parametrize(("pinned", "kept"), [(0.9, True), (0.995, False)])
def test_the_fastest_wins_and_within_noise_the_fewest_fp32_nodes(pinned, kept, on_engines):
    def milliseconds(plan):
        return 3 if "head" in plan.pinned else pinned if plan.fp32_nodes else 1

    gated = Example(
        """(float[4,8] x) => (float[4,8] y) {
        h = MatMul(x, w)  g = Tanh(h)  r = Relu(g)  [head] y = MatMul(r, v) }""",
        zoo.normal(4, 8),
        {"w": matrix(8, 8, gain=1e5), "v": matrix(8, 8)},
    )
    result, _ = on_engines(gated, {"milliseconds": milliseconds}, tolerance=0.1)
    assert bool(result.plan.fp32_nodes) == kept


def test_fp32_wins_where_it_is_faster(on_engines):
    result, _ = on_engines(zoo.HEALTHY, {"milliseconds": lambda plan: 1 if plan.pinned else 2})
    assert {pin.reason for pin in result.plan.fp32_nodes} == {"speed"}


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_max_builds_returns_the_best_verified_plan(limit, on_engines):
    result, engines = on_engines(CHAIN, needing("n3", "n41"), max_builds=limit)
    assert len(engines.plans) == result.builds == limit
    assert result.passed == (limit > 1)
    assert result.plan.pinned in [plan.pinned for plan in engines.plans]
    assert result.verification.minimal_on is None
    assert any("budget" in warning for warning in result.warnings)


def test_a_time_budget_still_gives_a_verified_plan(repair):
    result = repair(zoo.ANGLES, time_budget=1e-6)
    assert result.passed and result.verification.accuracy.samples == 8
    assert result.verification.minimal_on is None
    assert result.plan.pinned > {"angle", "sin"}


def test_a_second_or_interrupted_run_repeats_nothing(on_engines):
    cut, _ = on_engines(CHAIN, needing("n9"), max_builds=4)
    rest, _ = on_engines(CHAIN, needing("n9"))
    again, engines = on_engines(CHAIN, needing("n9"))
    assert cut.builds == 4 and rest.builds <= 7
    assert (again.builds, engines.timings) == (0, 0)
    assert again.plan == rest.plan


def test_the_same_inputs_give_the_same_plan(repair, tmp_path):
    first, second = (repair(zoo.RMS_NORM, cache=tmp_path / name) for name in "ab")
    assert first.plan == second.plan


@pytest.mark.parametrize("ranked", [True, False])
def test_minimise_finds_exactly_the_needed_items(ranked):
    rng, items = random.Random(0), [str(i) for i in range(300)]
    for count in (0, 1, 2, 5, 40, 300):
        needed = frozenset(rng.sample(items, count))
        found = minimise(items, needed.issubset, ranked=ranked)
        assert (found.items, found.minimal) == (needed, True)


def test_minimise_keeps_the_earlier_of_two_items_that_each_suffice():
    items = [str(i) for i in range(50)]
    assert minimise(items, lambda kept: bool(kept & {"12", "31"})).items == {"12"}


def test_minimise_returns_a_passing_set_when_the_budget_ends():
    calls = iter(range(5))

    def passes(kept):
        if next(calls, None) is None:
            raise BudgetEnded
        return "70" in kept

    found = minimise([str(i) for i in range(500)], passes, ranked=False)
    assert "70" in found.items and len(found.items) < 500 and not found.minimal


def test_regions_that_carry_the_most_work_are_released_first():
    nodes = [str(i) for i in range(128)]
    work = {name: 10.0 if int(name) >= 96 else 1.0 for name in nodes}
    sensitive = frozenset(nodes[16:32])
    assert release_regions(nodes, work, sensitive.issubset, 16) == sensitive
    assert release_regions(nodes, work, lambda kept: len(kept) >= 96, 16) == frozenset(nodes[:96])


def test_an_error_that_many_nodes_share_is_repaired_minimally(repair):
    long = Example(
        "(float[4,8] t0) => (float[4,8] t80) {"
        + "".join(f"[n{i}] t{i + 1} = Mul(t{i}, k{i % 2}) " for i in range(80))
        + "}",
        lambda rng: {"t0": rng.normal(size=(4, 8))},
        {"k0": 1.0004, "k1": 1.0003},  # each rounds to 1
    )
    result = repair(long, strategies="pin")
    assert result.passed and result.verification.minimal_on == "emulator"
    assert 45 < len(result.plan.fp32_nodes) < 60


def test_an_output_that_is_always_empty_is_reported(repair):
    nothing = Example(
        "(float[8] x) => (int64[1,N] y) { big = Greater(x, limit)  y = NonZero(big) }",
        zoo.normal(8),
        {"limit": 100.0},
    )
    assert any("empty on every sample" in warning for warning in repair(nothing).warnings)


def test_a_near_miss_on_the_engine_takes_a_few_builds_and_leaves_room(on_engines):
    early = {f"n{i}" for i in range(12)}
    result, _ = on_engines(CHAIN, {"broken": lambda plan: 0.0015 * len(early - plan.pinned)})
    assert result.verification.accuracy.error < 0.008
    assert result.builds <= 6
    assert result.plan.pinned == {f"n{i}" for i in range(15)}
    assert result.verification.minimal_on is None


def test_pins_that_were_not_narrowed_down_are_not_all_called_faults(repair):
    result = repair(CHAIN, tolerance=1e-5, time_budget=1e-6)
    assert len(result.plan.fp32_nodes) == DEPTH + 1
    assert len(result.diagnosis.faults) == 5
    assert all(fault.detail.startswith("a suspect") for fault in result.diagnosis.faults)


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


def test_an_error_from_one_kind_of_node_leaves_the_products_narrow(on_engines):
    kind = {f"s{i}" for i in range(20)}
    faults = {
        "broken": lambda plan: 0.002 * len(kind - plan.pinned),
        "milliseconds": lambda plan: 1 + 0.01 * len(plan.pinned),
    }
    result, _ = on_engines(LAYERS, faults)
    assert result.passed and result.builds <= 5
    assert kind <= result.plan.pinned
    assert {name for name in result.plan.pinned if name.startswith("m")} == {"m0"}
    assert len(result.plan.pinned) == 22


def pinned_products(plan):
    return {name for name in plan.pinned if name.startswith("m")}


def early_and_light(plan):
    """The error that is left by the first three products, and by each Softmax."""
    early = {"m0", "m1", "m2"} - plan.pinned
    return 0.02 * len(early) + 0.001 * len({f"s{i}" for i in range(20)} - plan.pinned)


def test_the_way_in_is_pinned_as_deep_as_needed(on_engines):
    faults = {"broken": early_and_light, "milliseconds": lambda plan: 1 + len(plan.pinned)}
    result, _ = on_engines(LAYERS, faults)
    assert result.passed and result.builds == 8
    assert pinned_products(result.plan) == {"m0", "m1", "m2"}


def split_from(error_by_count):
    return {"broken": lambda plan: error_by_count.get(len(plan.split_products), 0.001)}


def test_a_model_that_fails_in_fp32_splits_only_its_way_in_and_keeps_half_the_room(on_engines):
    result, engines = on_engines(LAYERS, split_from({0: 0.03, 1: 0.02, 2: 0.02, 3: 0.007}))
    assert result.passed and result.plan.split_products == ("m0", "m1", "m2", "m3")
    assert max(len(plan.split_products) for plan in engines.plans) <= 10


def test_fp32s_own_error_tells_that_a_large_one_in_fp16_is_rounding(on_engines):
    def broken(plan):
        return 0.001 if plan.split_products else 0.03 if plan.pinned else 0.3

    result, _ = on_engines(LAYERS, {"broken": broken})
    assert result.plan.split_products == ("m0",) and result.builds <= 6


def test_a_narrow_pass_is_not_trusted_where_fp32_fails(on_engines):
    def broken(plan):
        return 0.001 if plan.split_products else 0.03 if plan.pinned else 0.009

    result, _ = on_engines(LAYERS, {"broken": broken})
    assert result.plan.split_products == ("m0",)


def test_all_products_are_split_where_the_way_in_is_not_enough(on_engines):
    faults = {"broken": lambda plan: 0.03 * ("m19" not in plan.split_products)}
    result, _ = on_engines(LAYERS, faults)
    assert result.passed and "m19" in result.plan.split_products
    assert len(result.plan.split_products) <= 5


def test_a_narrow_pass_is_kept_if_the_budget_ends_before_a_better_one(on_engines):
    result, _ = on_engines(LAYERS, split_from({0: 0.03, 10: 0.009}), max_builds=3)
    assert result.passed and len(result.plan.split_products) == 10
    assert any("of the tolerance" in warning for warning in result.warnings)


def chain_of_products():
    chain = "".join(f"[m{i}] t{i + 1} = MatMul(t{i}, w) " for i in range(160))
    proto = parse(f"(float[8,8] t0) => (float[8,8] t160) {{ {chain} }}", w=matrix(8, 8))
    return structure_of(proto).model


@pytest.mark.parametrize("needed", [1, 2, 5, 17, 50, 73, 81])
def test_the_depth_is_found_to_within_a_third_in_five_trials(needed):
    model, tried = chain_of_products(), []
    found = Groups(model, list(model.nodes)).shallowest(
        lambda names: tried.append(names) or len(names) >= needed
    )
    assert len(tried) <= (5 if found else 1)
    assert needed <= len(found) <= 4 / 3 * needed if needed <= 80 else found is None


@pytest.mark.parametrize(
    ("first", "needed", "fast", "depths"),
    [
        (50, 40, 60, [50]),
        (50, 4, 20, [50, 7]),
        (50, 60, 0, [50, 80, 63, 56]),
        (120, 100, 0, [120, 11, 36, 66, 89]),
        (120, 130, 0, [120]),
    ],
)
def test_the_search_by_depth_can_begin_elsewhere_and_ends_once_it_is_fast(
    first, needed, fast, depths
):
    model, tried = chain_of_products(), []
    Groups(model, list(model.nodes)).shallowest(
        lambda names: tried.append(len(names)) or len(names) >= needed,
        first,
        lambda names: len(names) <= fast,
    )
    assert tried == depths


def test_what_ends_a_narrow_convs_kernel_is_not_among_the_light_nodes():
    blocks = "".join(
        f"[c{i}] h{i} = Conv(t{i}, w) [sum{i}] s{i} = Add(h{i}, t{i}) [r{i}] t{i + 1} = Relu(s{i}) "
        for i in range(4)
    )
    text = f"(float[1,8,4,4] t0) => (float[1,8,4,4] y) {{ {blocks} [last] y = Softmax(t4) }}"
    model = structure_of(parse(text, w=matrix(8, 8, 1, 1))).model
    assert Groups(model, list(model.nodes)).cheap()[-1] == {"c0", "sum0", "r0", "last"}


def test_scales_that_leave_nothing_subnormal_are_not_solved_for_again(repair, monkeypatch):
    solved, solve = [], precfix.search.problem.solve
    monkeypatch.setattr(
        "precfix.search.problem.solve",
        lambda seen, care, *rest: solved.append(care.name) or solve(seen, care, *rest),
    )
    result = repair(zoo.CONV_OVERFLOW, tolerance=1e-5, strategies="scale")
    assert not result.passed and result.plan.scales
    assert solved == ["frugal"]
