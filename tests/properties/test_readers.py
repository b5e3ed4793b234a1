"""Whatever a parser is given, it returns a value or raises InputError."""

import io
import json
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from precfix.errors import InputError
from precfix.options import SPECS, parse_option
from precfix.options.config import read_config
from precfix.samples.read import gather
from precfix.storage.plan_file import read_plan
from tests.loading import loaded, options
from tests.storage.test_files_as_saved import CONFIG, PLAN

quick = settings(
    max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
MODEL = "(float[N,4] x) => (float[N,4] y) { y = Neg(x) }"
words = st.sampled_from([*":,x[]()'=.-~ \n\0", "1", "1e999", "nan", "a", "top", "abs", ".py", "²"])
texts = st.lists(words, max_size=8).map("".join)
anything = st.recursive(
    texts | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
edits = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 4), st.binary(max_size=3)), max_size=3
)


def edited(data, changes):
    for place, removed, added in changes:
        place %= len(data)
        data = data[:place] + added + data[place + removed :]
    return data


@quick
@given(anything)
def test_every_option_refuses_a_value_or_takes_its_own_result(value):
    for name in SPECS:
        try:
            _, parsed = parse_option(name, value)
        except InputError as error:
            assert name.replace("_", "-") in str(error)
        else:
            assert repr(parse_option(name, parsed)[1]) == repr(parsed)


@quick
@given(
    st.dictionaries(
        st.from_regex(r"[a-z/._]{1,4}(:\d)?", fullmatch=True),
        st.lists(st.integers(0, 9999), min_size=1, max_size=5).map(tuple),
        min_size=1,
    )
)
def test_shapes_survive_both_spellings(shapes):
    trtexec = ",".join(f"{name}:{'x'.join(map(str, sizes))}" for name, sizes in shapes.items())
    polygraphy = " ".join(f"{name}:{list(sizes)}" for name, sizes in shapes.items())
    assert parse_option("shapes", trtexec)[1] == parse_option("shapes", polygraphy)[1] == shapes


@pytest.mark.parametrize(
    ("read", "text"), [(read_config, CONFIG), (read_plan, PLAN)], ids=("config", "plan")
)
@quick
@given(changes=edits)
def test_damaged_yaml_names_its_file(tmp_path, read, text, changes):
    (path := tmp_path / "mine.yaml").write_bytes(edited(text.encode(), changes))
    try:
        read(path)
    except InputError as error:
        assert "mine.yaml" in str(error)


def places(value):
    """List each container in a document with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    return [found for key in keys for found in [(value, key), *places(value[key])]]


FULL_PLAN = PLAN.replace("format: 1", "format: 2").replace("fp16", "dla-int8") + (
    "platform: {jetpack: '5.1', dla: orin}\nlayers: [{dtype: int8, device: dla, nodes: [a]}]\n"
    "gpu_nodes: [b]\nint8_ranges: {a: 2}\nchannel_exponents: {a: [1]}\n"
    "options: {check: {y: [top1]}, state: ['a:b']}\nverified: {verdict: failed}\n"
)


@pytest.mark.parametrize("text", [PLAN + "narrow_products: [a]", FULL_PLAN], ids=("1", "2"))
@settings(quick, max_examples=20)
@given(value=anything)
def test_a_plan_with_any_value_in_any_place_is_read_or_refused(tmp_path, text, value):
    document = yaml.load(text, yaml.BaseLoader)
    for container, key in places(document):
        container[key], before = value, container[key]
        (path := tmp_path / "mine.yaml").write_text(yaml.dump(document, Dumper=yaml.CSafeDumper))
        container[key] = before
        try:
            read_plan(path)
        except InputError as error:
            assert "mine.yaml, line " in str(error)


def stored(kind):
    array, archive, values = io.BytesIO(), io.BytesIO(), np.ones((1, 4), np.float32)
    if kind == "a.json":
        return json.dumps([{"x": values.tolist()}]).encode()
    if kind == "input_0.pb":
        return numpy_helper.from_array(values, "x").SerializeToString()
    np.save(array, values)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_LZMA if kind == "lzma.npz" else 8) as members:
        members.writestr(zipfile.ZipInfo("x.npy"), array.getvalue(), members.compression)
    return {"a.bin": values.tobytes(), "a.npy": array.getvalue()}.get(kind, archive.getvalue())


@pytest.mark.parametrize("kind", ["a.bin", "a.npy", "a.npz", "lzma.npz", "a.json", "input_0.pb"])
def test_a_damaged_sample_is_refused_or_fits_the_model(tmp_path, kind):
    model, data = loaded(MODEL), stored(kind)

    @quick
    @given(edits)
    def read(changes):
        (tmp_path / kind).write_bytes(edited(data, changes))
        with suppress(InputError):
            sample = gather(model, options(inputs=tmp_path / kind), tmp_path / "scratch").get(0)
            assert (sample["x"].dtype, sample["x"].shape[1:]) == (np.float32, (4,))

    read()


def test_arrays_serve_as_numbers():
    assert parse_option("image_mean", np.array([1.0, 2.0]))[1] == (1, 2)
    assert parse_option("shapes", {"x": np.array([1, 2])})[1] == {"x": (1, 2)}
