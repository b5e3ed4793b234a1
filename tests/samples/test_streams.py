"""Models with state, checked over whole sequences."""

import numpy as np
import onnx
import pytest

import precfix
from precfix.output.report.summary import summary
from tests.fake_tensorrt import FakeTensorRT
from tests.models import Example, matrix
from tests.oracle import runner, with_rounding

# Each step adds a small value to a large sum, so one step is accurate and a hundred are not.
METER = Example(
    """(float[1,8] x, float[1,16] state) => (float[1,4] y, float[1,16] next_state) {
    h = MatMul(x, w)  p = Sigmoid(h)  d = Mul(p, rate)  [sum] next_state = Add(state, d)
    y = MatMul(next_state, v) }""",
    lambda rng: {"x": rng.normal(size=(1, 8))},
    {"w": matrix(8, 16), "v": matrix(16, 4), "rate": 6e-4},
)
STATE = {"state": "next_state:state"}


def stream(steps=160, seed=1):
    first, *others = METER.samples(steps, seed)
    return [first | {"state": np.ones((1, 16), np.float32)}, *others]


def drift(result, steps):
    """Measure the written model's error after a new sequence, with none of precfix's code."""
    ends = []
    for model in (METER.model(), with_rounding(onnx.load(result.files[0]))):
        step, state = runner(model), steps[0]["state"]
        for sample in steps:
            y, state = step(sample | {"state": state})
        ends.append(y)
    return np.linalg.norm(ends[1] - ends[0]) / np.linalg.norm(ends[0])


def test_the_check_covers_the_drift_that_single_steps_miss(repair):
    states = np.random.default_rng(0).uniform(1, 2, (8, 1, 16)).astype(np.float32)
    steps = [sample | {"state": s} for sample, s in zip(METER.samples(), states, strict=True)]
    single = repair(METER, inputs=steps)
    assert single.passed and drift(single, stream(seed=2)) > 0.02
    assert any("--state next_state:state" in warning for warning in single.warnings)
    fed = repair(METER, inputs=stream(), **STATE)
    assert fed.verification.verdict == "passed" and "sum" in fed.plan.pinned
    assert drift(fed, stream(seed=2)) < 0.01
    assert not any("--state" in warning for warning in fed.warnings)


def test_each_folder_is_a_sequence_in_the_order_of_its_numbers(repair, tmp_path):
    clips = [stream(12, seed) for seed in range(3)]
    for number, clip in enumerate(clips):
        (folder := tmp_path / f"clips/{number}").mkdir(parents=True)
        for index, sample in enumerate(clip):
            np.savez(folder / f"{index}.npz", **sample)
    stored, given = (repair(METER, inputs=each, **STATE) for each in (tmp_path / "clips", clips))
    assert "36 real samples in 3 sequences" in dict(summary(stored))["Verified"]
    assert stored.verification.accuracy.error == given.verification.accuracy.error


def test_a_state_that_no_sample_gives_starts_at_zero(repair):
    steps = METER.samples(16)
    zeros = [steps[0] | {"state": np.zeros((1, 16), np.float32)}, *steps[1:]]
    found = (repair(METER, inputs=each, **STATE).verification.accuracy for each in (steps, zeros))
    assert len({accuracy.error for accuracy in found}) == 1


def test_a_plan_remembers_the_state(repair, tmp_path):
    repair(METER, inputs=stream(4), **STATE)
    given = {"backend": "emulator", "no_engine": True, "output": tmp_path / "again"}
    longer = precfix.apply(METER.model(), tmp_path / "out/plan.yaml", stream(), **given)
    assert longer.verification.sequences == 1


def check_the_drift_on_engines(repair):
    plain = repair(METER, inputs=stream(), strategies="scale", **STATE)
    emulated = plain.verification.accuracy.error
    found = precfix.verify(METER.model(), plain.files[0], stream(), backend="tensorrt", **STATE)
    assert found.verification.accuracy.error == pytest.approx(emulated, rel=0.2)
    assert not found.passed
    result = repair(METER, inputs=stream(), backend="tensorrt", no_engine=False, **STATE)
    assert result.verification.proven


def test_the_worker_feeds_the_state_back(repair, tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, "11.4.1").install(monkeypatch)
    check_the_drift_on_engines(repair)


@pytest.mark.gpu
def test_a_real_engine_drifts_as_predicted(repair):
    check_the_drift_on_engines(repair)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("next_state", "such as next_state:state"),
        ("state:next_state", "not OUTPUT:INPUT"),
        ("y:state", r"has shape .*4.* takes"),
        ("next_state:state,y:state", "twice"),
    ],
)
def test_a_wrong_pair_is_refused(state, message, repair):
    with pytest.raises(precfix.InputError, match=message):
        repair(METER, inputs=stream(4), state=state)


@pytest.mark.parametrize("steps", [1, 2, 15])
def test_sequences_too_short_to_show_drift_prove_nothing(steps, repair):
    result = repair(METER, inputs=[stream(steps, seed) for seed in range(8)], **STATE)
    lines = dict(summary(result))
    assert result.verification.verdict == "unproven" and not result.verification.evidence
    assert "cannot show drift" in lines["Verdict"] and "at least 16 steps" in lines["Unproven"]


def test_short_sequences_beside_a_long_one_are_no_evidence(repair):
    clips = [stream(32), *(stream(2, seed) for seed in range(2, 22))]
    alone, mixed = (repair(METER, inputs=each, **STATE) for each in (clips[:1], clips))
    assert mixed.verification.evidence.samples == alone.verification.evidence.samples
    assert mixed.verification.accuracy.samples == 72 and "20 of the sequences" in mixed.warnings[0]


@pytest.mark.parametrize(
    "given",
    [{"inputs": "clips"}, {"inputs": "clips/**/*.npy"}, {"load_inputs": "x:clips/*/*/0.npy"}],
)
def test_a_folder_for_each_step_is_read_as_one_stream(given, repair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clips = [METER.samples(16, seed) for seed in range(2)]
    for number, clip in enumerate(clips):
        for index, sample in enumerate(clip):
            (folder := tmp_path / f"clips/{number}/{index}").mkdir(parents=True)
            np.save(folder / "0.npy", sample["x"])
    stored = repair(METER, **{"inputs": None} | given, **STATE).verification
    assert (stored.verdict, stored.sequences, stored.longest_sequence) == ("passed", 2, 16)
    assert stored.accuracy.error == repair(METER, inputs=clips, **STATE).verification.accuracy.error
