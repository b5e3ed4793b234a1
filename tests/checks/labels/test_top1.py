"""Top-1 accuracy, and the drop between two sets of records."""

import pickle

import numpy as np
import pytest

from precfix.checks.labels.dataset import read_dataset
from precfix.checks.labels.drop import paired_drop
from precfix.checks.labels.scoring import scorer_for
from precfix.errors import InputError
from tests.checks.labels.making import by_class, model_of, unchanged, written


@pytest.fixture
def scored(tmp_path):
    """Score one batch of outputs, whose images have these labels."""

    def call(labels, outputs, **metadata):
        files = [written(tmp_path / f"{n}.jpg", "") for n in range(len(labels))]
        text = "".join(f"{file.name},{label}\n" for file, label in zip(files, labels, strict=True))
        dataset = read_dataset(written(tmp_path / "labels.csv", text), files)
        outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
        outputs = {name: np.asarray(values) for name, values in outputs.items()}
        model = model_of(outputs, f"{len(labels)},3,8,8", **metadata)
        scorer = scorer_for(dataset, model, [outputs], None)
        return scorer, scorer.records(range(len(files)), outputs, [unchanged(8, 8)] * len(files))

    return call


ANSWERS = np.eye(3)[[0, 1, 1, 1]]


@pytest.mark.parametrize(
    "outputs",
    [
        ANSWERS,
        ANSWERS[..., None, None],
        np.uint8(ANSWERS),
        [0, 1, 1, 1],
        [[0.2], [0.6], [0.9], [0.7]],
        [-3.0, 0.2, 4.5, 0.1],
        {"features": np.ones((4, 16)), "logits": ANSWERS[:, :2], "scores": ANSWERS[:, :2] / 2},
    ],
)
def test_each_form_of_output_gives_the_same_score(outputs, scored):
    scorer, records = scored([0, 0, 0, 1], outputs)
    assert (scorer.name, scorer.score(records), scorer.chance) == ("top-1", 50, 75)
    assert by_class(scorer, records) == {"0": (pytest.approx(100 / 3), 3), "1": (100, 1)}
    assert pickle.loads(pickle.dumps(records)) == records


def test_an_output_with_no_batch_axis(scored):
    scorer, records = scored([2], [0.1, 0.2, 0.7])
    assert scorer.score(records) == 100


def test_a_filled_batch_and_nan_do_not_score(scored):
    scorer, _ = scored([0, 1, 1, 1], ANSWERS)
    outputs = {"y": np.array([[0, 1, 0], [np.nan, 0, 0], [0, 1, 0], [0, 1, 0]])}
    records = scorer.records([3, 0], outputs, [unchanged(8, 8)] * 2)
    assert (len(records), scorer.score(records)) == (2, 50)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["Zebra", "ant", "bee"], None),
        ([1, 2, 3], None),
        (["sea_lion", "Cat", "ant"], ["sea lion", "cat", "ant"]),
        ([1, 10, 2], ["1", "10", "2"]),
        (["n01", "n02", "n03"], ["tench", "shark", "hen"]),
    ],
)
def test_classes_get_the_models_numbers(labels, names, scored):
    scorer, records = scored(labels, np.eye(3), **{"task": "classify", "names": names})
    assert scorer.score(records) == 100
    assert list(by_class(scorer, records)) == (names or list(map(str, labels)))


@pytest.mark.parametrize(
    ("labels", "outputs", "metadata", "message"),
    [
        ([0, 1, 1, 3], ANSWERS, {}, "the class 3, but the model's 3 classes are 0 to 2"),
        (["a", "b", "a", "b"], ANSWERS, {}, r"names 2 classes \(a, b\), and the model has 3"),
        ([0, 1, 1, 1], np.ones((4, 6, 50)), {}, "no output has a score for each class"),
        ([0, 1, 1, 2], {"a": ANSWERS, "b": -ANSWERS}, {}, "any of these outputs: 'a' .*'b'"),
        ([0, 1, 1, 2], ANSWERS, {"task": "detect", "names": ["a"]}, "task as 'detect'"),
        ([*"abcc"], ANSWERS, {"task": "classify", "names": [*"bax"]}, "the class 'c', which"),
    ],
)
def test_labels_that_do_not_fit_the_model_are_refused(labels, outputs, metadata, message, scored):
    with pytest.raises(InputError, match=message):
        scored(labels, outputs, **metadata)


def test_the_drop_is_paired_and_ranks_classes_by_their_cost(scored):
    labels = np.repeat([0, 1, 2], [300, 4, 96])
    before = np.where(np.arange(400) < 150, 2, labels)
    after = before.copy()
    after[150:166], after[300:304] = 1, 0
    scorer, reference = scored(labels, np.eye(3)[before])
    _, candidate = scored(labels, np.eye(3)[after])
    drop = paired_drop(scorer, reference, candidate)
    assert (drop.reference, drop.score) == pytest.approx((62.5, 57.5))
    deviation = 100 * np.sqrt(0.05 * 0.95 / 400)  # of the 20 that changed, and no others
    assert drop.deviation == pytest.approx(deviation, rel=0.12)
    assert (drop.low, drop.high) == pytest.approx((5 - 2 * deviation, 5 + 2 * deviation), abs=0.5)
    assert drop.classes == (("0", pytest.approx(16 / 3)), ("1", 100))
    assert paired_drop(scorer, reference, candidate) == drop
    same = paired_drop(scorer, reference, reference)
    assert (same.low, same.high, same.deviation, same.classes) == (0, 0, 0, ())
