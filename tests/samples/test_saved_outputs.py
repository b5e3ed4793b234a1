"""Outputs that the user saved, as `--reference` and as `--observed`."""

import numpy as np
import pytest
from polygraphy.comparator import IterationResult, RunResults

import precfix
from precfix.errors import InputError
from tests import zoo
from tests.models import Example, matrix, parse
from tests.oracle import run

SCORER = Example(
    "(float[2,32] x) => (float[2,1,16] y) { h = MatMul(x, w)  s = Sigmoid(h)  y = Reshape(s, to) }",
    zoo.normal(2, 32),
    {"w": matrix(32, 16, gain=2), "to": np.array([2, 1, 16])},
)
SAMPLE = SCORER.samples(1)[0]
(RIGHT,) = run(SCORER.model(), SAMPLE)


def verify(model=None, sample=SAMPLE, **options):
    model = model or SCORER.model()
    return precfix.verify(model, model, [sample], backend="emulator", **options)


def test_saved_outputs_pair_with_the_samples_of_the_same_names(repair, tmp_path):
    for folder in ("in", "right"):
        (tmp_path / folder).mkdir()
    for name, sample in zip(("airplane", "cat", "cat2", "cat10"), SCORER.samples(4), strict=True):
        np.savez(tmp_path / "in" / name, **sample)
        np.savez(tmp_path / "right" / name, y=run(SCORER.model(), sample)[0])
    (tmp_path / "right/._cat.npz").write_text("left by an archiver")
    assert repair(SCORER, inputs=tmp_path / "in", reference=tmp_path / "right").passed


def test_saved_outputs_replace_the_reference(repair, tmp_path):
    samples = SCORER.samples(3)
    for folder, factor in (("right", 1), ("other", 0.9)):
        (tmp_path / folder).mkdir()
        for index, sample in enumerate(samples):
            np.savez(tmp_path / folder / f"{index}.npz", y=run(SCORER.model(), sample)[0] * factor)
    assert repair(SCORER, inputs=samples, reference=tmp_path / "right").passed
    assert not repair(SCORER, inputs=samples, reference=tmp_path / "other").passed
    with pytest.raises(precfix.InputError, match="3 files for 8 samples"):
        repair(SCORER, reference=tmp_path / "right")


def test_saved_outputs_whose_compressed_data_is_damaged_are_refused(repair, tmp_path):
    np.savez_compressed(path := tmp_path / "right.npz", y=RIGHT)
    data = bytearray(path.read_bytes())
    name, extra = (int.from_bytes(data[at : at + 2], "little") for at in (26, 28))
    data[30 + name + extra] = 0xFF  # an invalid deflate block type
    path.write_bytes(data)
    with pytest.raises(precfix.InputError, match=r"right\.npz is not a readable NumPy file"):
        repair(SCORER, inputs=[SAMPLE], reference=path)


@pytest.mark.parametrize("name", ["right.npz", "right.npy", "right.raw"])
def test_saved_outputs_are_subject_to_the_tensor_size_limit(name, repair, tmp_path, monkeypatch):
    large = np.zeros(1024, np.float32)
    np.savez(tmp_path / "right.npz", y=large)
    np.save(tmp_path / "right.npy", large)
    large.tofile(tmp_path / "right.raw")
    monkeypatch.setattr("precfix.samples.limits.MAX_TENSOR_BYTES", 4000)
    with pytest.raises(precfix.InputError, match="over the limit"):
        repair(SCORER, inputs=[SAMPLE], reference=tmp_path / name)


@pytest.mark.parametrize(
    "stored",
    [
        lambda y: y.reshape(-1),
        lambda y: y.squeeze(),
        lambda y: y[None],
        lambda y: y.reshape(-1).view(np.uint8),
        lambda y: y.astype(">f8"),
        np.asfortranarray,
    ],
    ids=["flat", "squeezed", "extra axis", "bytes", "big-endian doubles", "by columns"],
)
def test_a_reference_is_read_in_every_unambiguous_form(stored, tmp_path):
    np.savez(path := tmp_path / "right.npz", y=stored(RIGHT / 2))
    assert verify(reference=path).verification.accuracy.error == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("option", ["reference", "observed"])
@pytest.mark.parametrize("name", ["y.NPY", "y.NPZ", "y.bin"])
def test_the_extension_selects_the_format_in_upper_or_lower_case(option, name, tmp_path):
    with (path := tmp_path / name).open("wb") as file:
        {".NPY": np.save, ".NPZ": np.savez}.get(path.suffix, lambda f, y: y.tofile(f))(file, RIGHT)
    assert verify(**{option: path}).passed


@pytest.mark.parametrize("option", ["reference", "observed"])
@pytest.mark.parametrize("dtype", ["U8", "complex64", "V4"])
def test_values_that_are_not_real_numbers_are_refused(option, dtype, tmp_path):
    np.save(path := tmp_path / "y.npy", np.zeros(RIGHT.shape, dtype))
    with pytest.raises(precfix.InputError, match="the output contains real numbers"):
        verify(**{option: path})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (RIGHT.T, r"as float32\[16, 1, 2\], but the model gives float32\[2, 1, 16\]"),
        (RIGHT.astype(np.float16).reshape(-1).view(np.uint8), r"as uint8\[64\]"),
        (RIGHT * np.nan, "contains NaN in 'y'"),
    ],
)
def test_a_reference_that_no_model_could_match_is_refused(values, message, tmp_path):
    np.save(path := tmp_path / "y.npy", values)
    with pytest.raises(precfix.InputError, match=message):
        verify(reference=path)


def test_an_ignored_output_may_hold_a_placeholder(tmp_path):
    model = parse("(float[4] x) => (float[4] y, float[4] z) { y = Relu(x)  z = Neg(x) }")
    np.savez(path := tmp_path / "right.npz", y=np.ones(4), z=np.nan)
    assert verify(model, {"x": np.ones(4)}, reference=path, check="z=ignore").passed


def test_an_observed_sequence_is_refused(tmp_path):
    model = parse("(float[4] x) => (seq(float[4]) y) { y = SequenceConstruct(x, x) }")
    np.save(path := tmp_path / "y.npy", np.ones((2, 4)))
    with pytest.raises(precfix.InputError, match="reads tensors only"):
        verify(model, {"x": np.ones(4)}, observed=path)


def polygraphy_outputs(path, **runners):
    runs = {name: [{"y": values} for values in steps] for name, steps in runners.items()}
    RunResults([(k, list(map(IterationResult, v))) for k, v in runs.items()]).save(str(path))
    return path


def test_polygraphys_saved_outputs_serve_as_the_reference(repair, tmp_path):
    right = [run(zoo.HEALTHY.model(), sample)[0] for sample in zoo.HEALTHY.samples()]
    path = tmp_path / "outputs.json"
    assert repair(zoo.HEALTHY, reference=polygraphy_outputs(path, ort=right)).passed
    for runners, words in (
        ({"ort": right[:3]}, "outputs for 3 samples, and there are 8"),
        ({"ort": right, "trt": right}, "2 runners"),
    ):
        with pytest.raises(InputError, match=words):
            repair(zoo.HEALTHY, reference=polygraphy_outputs(path, **runners))
    doubled = polygraphy_outputs(path, ort=[2 * values for values in right])
    assert not repair(zoo.HEALTHY, reference=doubled).passed
    path.write_text("[1, 2]")
    with pytest.raises(InputError, match="does not contain Polygraphy's outputs"):
        repair(zoo.HEALTHY, reference=path)
