"""Samples in the forms that people have them, and the messages for those that cannot be used."""

import itertools
import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from polygraphy.json import save_json

from precfix.errors import InputError
from precfix.options import parse_option
from precfix.samples.read import gather, has_inputs
from tests.loading import loaded, options

ONE = "(float[1,3,4,5] x) => (float[1,3,4,5] y) { y = Neg(x) }"
BATCHED = "(float[N,3,4,5] x) => (float[N,3,4,5] y) { y = Neg(x) }"
TWO = "(float[1,4] x, int64[1,4] ids) => (float[1,4] y) { f = Cast<to=1>(ids)  y = Add(x, f) }"
OPEN = "(float[N,T] x) => (float[N,T] y) { y = Neg(x) }"
X = np.arange(3 * 60, dtype=np.float32).reshape(3, 1, 3, 4, 5)
PAIRS = [{"x": np.float32([[i, 1, 2, 3]]), "ids": np.int64([[9, 8, 7, i]])} for i in range(3)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def read(text, **given):
    return gather(loaded(text), options(**given), Path("scratch"))


def assert_holds(samples, wanted):
    assert len(set(samples.labels)) == len(wanted)
    for index, sample in enumerate(wanted):
        assert samples.get(index).keys() == sample.keys()
        for name, values in samples.get(index).items():
            np.testing.assert_array_equal(values, sample[name], strict=True)


def write(path, values):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pb":
        onnx.save_tensor(numpy_helper.from_array(values), path)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **values)
    elif path.suffix == ".json":
        save_json(values, str(path))
    else:
        (np.save if path.suffix == ".npy" else lambda path, values: values.tofile(path))(
            path, values
        )


@pytest.mark.parametrize(
    "stored",
    [X, X[:, 0], np.asfortranarray(X), X.astype(np.float64), X.astype(">f4"), X.astype(np.int32)],
)
@pytest.mark.parametrize("name", ["all.npy", "all.npz", "unnamed.npz"])
def test_a_stack_is_cut_into_samples(stored, name):
    write(name, {"all.npy": stored, "all.npz": {"x": stored}}.get(name, {"arr_0": stored}))
    assert_holds(read(ONE, inputs=name), [{"x": x} for x in X])


def test_a_dynamic_batch_is_cut_only_as_the_flags_say():
    write("all.npy", X[:, 0])
    assert_holds(read(BATCHED, inputs="all.npy"), [{"x": X[:, 0]}])
    assert_holds(read(BATCHED, inputs="all.npy", shapes="x:1x3x4x5"), [{"x": x} for x in X])


@pytest.mark.parametrize("given", ["data", "data/*.npy", ["data/2.npy", "data/1*.npy"]])
def test_files_come_in_the_order_of_their_numbers(given):
    for number, x in zip((2, 10, 11), X, strict=True):
        write(f"data/{number}.npy", x[0])  # with no batch axis
    Path("data/._2.npy").write_text("left by an archiver")
    Path("data/labels.json").write_text("{}")
    assert_holds(read(ONE, inputs=given), [{"x": x} for x in X])


@pytest.mark.parametrize(
    ("pattern", "given"),
    [
        ("data/{i}/{name}.npy", {"inputs": "data"}),
        ("data/{i}/{name}.bin", {"inputs": "data"}),
        ("data/{name}/{i}.npy", {"inputs": "data"}),
        ("data/test_data_set_{i}/input_{place}.pb", {"inputs": "data"}),
        ("data/test_data_set_{i}/input_{place}.pb", {"inputs": "data/test_data_set_*"}),
        ("data/{name}{i}.bin", {"load_inputs": "x:data/x*.bin,'ids':data/ids*.bin"}),
        ("data/{name}/{i}", {"load_inputs": {"x": "data/x", "ids": "data/ids"}}),
    ],
)
def test_several_inputs_in_separate_files(pattern, given):
    for i, sample in enumerate(PAIRS):
        for place, (name, values) in enumerate(sample.items()):
            write(pattern.format(i=i, name=name, place=place), values)
    assert_holds(read(TWO, **given), PAIRS)


def test_onnx_test_data_goes_by_name_where_it_has_names():
    for place, name in enumerate(("ids", "x")):
        onnx.save_tensor(numpy_helper.from_array(PAIRS[0][name], name), f"data/input_{place}.pb")
    assert_holds(read(TWO, inputs="data"), PAIRS[:1])


@pytest.mark.parametrize("flag", ["inputs", "load_inputs"])
def test_polygraphys_json(flag):
    write("inputs.json", PAIRS)
    assert_holds(read(TWO, **{flag: "inputs.json"}), PAIRS)


def test_a_data_loader_may_import_neighbours_print_and_reuse_its_buffer(capsys):
    Path("data/loader_settings.py").write_text("FIRST = 9")
    Path("data/numpy.py").write_text(
        "from sys import modules\n"
        "def load_data():\n"
        "    from loader_settings import FIRST\n"
        "    x = modules['numpy'].float64([[0, 1, 2, 3]])\n"
        "    for i in range(3):\n"
        "        print(i)\n"
        "        x[0, 0] = i\n"
        "        yield {'x': x, 'ids': [[FIRST, 8, 7, i]]}\n"
    )
    assert_holds(read(TWO, data_loader_script="data/numpy.py"), PAIRS)
    assert not capsys.readouterr().out


def test_load_inputs_supplies_what_other_samples_lack():
    write("x.npy", np.stack([sample["x"] for sample in PAIRS]))
    write("ids.bin", ids := PAIRS[0]["ids"])
    samples = read(TWO, inputs="x.npy", load_inputs="ids:ids.bin")
    assert_holds(samples, [{**sample, "ids": ids} for sample in PAIRS])


def test_samples_in_memory_may_be_endless_bare_or_stacked():
    wanted = [{"x": x} for x in X]
    assert_holds(read(ONE, inputs=itertools.cycle(X), max_samples=3), wanted)
    assert_holds(read(ONE, inputs=X), wanted)


def test_labels_are_unique():
    write("a.npy", X[0])
    assert read(ONE, inputs=["a.npy"] * 3).labels == ["a.npy", "a.npy (2)", "a.npy (3)"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("inputs", ["a.npz", "b.npz"]),
        ("inputs", "data"),
        ("load_inputs", "'input:0':a.bin,input:1:b.bin"),
        ("data_loader_script", "mine.py:batches"),
    ],
)
def test_every_source_counts_parses_again_and_pickles(key, value):
    _, parsed = parse_option(key, value)
    assert parse_option(key, pickle.loads(pickle.dumps(parsed)))[1] == parsed
    assert has_inputs(options(**{key: value}))
    assert not has_inputs(options())


@pytest.mark.parametrize(
    ("text", "name", "stored", "message"),
    [
        (ONE, "a.npy", X[0].transpose(0, 2, 3, 1), r"NHWC where.*transpose\(0, 3, 1, 2\)"),
        (ONE, "a.npy", X[0].ravel(), "right number of values"),
        (ONE, "a.npy", X[0].astype(np.uint8), "not yet normalised"),
        (ONE, "a.npy", np.float64(X[0]) * 1e300, "Some values would change"),
        (ONE, "a.npy", np.array([{"x": X[0]}]), "does not load pickles"),
        (ONE, "a.npy", X[:0], "contain no samples"),
        (ONE, "a.pkl", X[0], "is a pickle"),
        (ONE, "a.csv", X[0], "does not recognise the format"),
        (ONE, "a.bin", X[0].astype(np.float16), "120 bytes.*takes 240.*float16"),
        (ONE, "a.bin", X[:2], "float64 values.*Or it contains 2 samples"),
        (BATCHED, "a.bin", X, "--shapes x:3x3x4x5"),
        (OPEN, "a.bin", X, "axis 1, 'T', is unknown.*--shapes x:1xSIZE"),
        (TWO, "a.npy", X[0], "takes 2 inputs"),
        (TWO, "a.npz", {"x": PAIRS[0]["x"]}, "lacks the input 'ids'"),
        (TWO, "a.npz", {**PAIRS[0], "id": X}, "Did you mean 'ids'"),
        (TWO, "a.npz", {**PAIRS[0], "ids": np.full((1, 4), 0.5)}, "Some values would change"),
        (TWO, "a.npz", {**PAIRS[0], "x": np.zeros((2, 4))}, "stack the same number"),
        (TWO, "input_0.pb", PAIRS[0]["x"], "has 1 input_N.pb file"),
        (ONE, "a.json", {"lst": []}, "contains outputs"),
        (
            ONE,
            "a.json",
            [{"x": {"tensor": "", "polygraphy_class": "Tensor"}}],
            "does not load pickles",
        ),
        (ONE, "a.json", [{"x": [[1], [1, 2]]}], "cannot be converted to an array"),
    ],
)
def test_an_unusable_file_gets_its_likely_cause(text, name, stored, message):
    write(name, stored)
    with pytest.raises(InputError, match=message):
        read(text, inputs=name)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.json", "input_0.pb"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.9])
def test_a_file_that_was_cut_short_is_refused(name, kept):
    write(name, X[0] if name.endswith(("npy", "pb")) else {"x": X[0]})
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(InputError, match=name):
        read(ONE, inputs=name)


def test_test_data_cannot_point_to_another_file():
    write("elsewhere.bin", X[0])
    tensor = onnx.TensorProto(data_type=1, dims=X[0].shape, data_location=1)
    tensor.external_data.add(key="location", value="elsewhere.bin")
    Path("data/input_0.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(InputError, match="stored in another file"):
        read(ONE, inputs="data")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"inputs": "absent"}, "do not exist"),
        ({"inputs": "data"}, "contains no samples"),
        ({"inputs": [1]}, "has the type int"),
        ({"load_inputs": "xx:data"}, "Did you mean 'x'"),
        ({"data_loader_script": lambda: None}, "returned NoneType"),
        ({"data_loader_script": lambda: (1 / 0 for _ in "a")}, "ZeroDivisionError"),
    ],
)
def test_an_unusable_source_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        read(ONE, **given)


def peak_memory(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_stack_streams():
    np.savez_compressed("all.npz", x=np.zeros((64, 1, 2**16), np.float32))
    model, given = loaded(OPEN), options(inputs="all.npz")
    assert peak_memory(lambda: gather(model, given, Path("scratch"))) < 2**22


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"inputs": "sparse.npy"}, "limit of 2 GiB"),
        ({"inputs": "claims.npz"}, "is truncated"),
        ({"inputs": "sparse.json"}, "limit of 1 GiB"),
        ({"shapes": "x:99999x99999"}, "limit of 2 GiB"),
        ({"inputs": {"x": [[1.0]]}, "max_shapes": "x:99999x99999"}, "limit of 2 GiB"),
    ],
)
def test_what_is_past_a_limit_is_refused_before_it_is_read(given, message):
    header = {"descr": "<f4", "fortran_order": False, "shape": (1, 2**29 + 1)}
    with open("sparse.npy", "wb") as array, open("sparse.json", "w") as text:
        np.lib.format.write_array_header_1_0(array, header)
        array.truncate(2**31 + 1024)
        json.dump([], text)
        text.truncate(2**30 + 1)
    with zipfile.ZipFile("claims.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)

    def refuse():
        with pytest.raises(InputError, match=message):
            read(OPEN, **given)

    assert peak_memory(refuse) < 2**24
