"""Plans and configs read the same however they were saved, and unusable ones are rejected."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from precfix.errors import InputError
from precfix.options import parse_option
from precfix.options.config import read_config
from precfix.storage.plan_file import read_plan

CONFIG = """\
tolerance: 0.01
inputs:
  - a.npz
  - more/b.npz
load-inputs: "input:0:x.bin"
data-loader-script: loader.py:batches
metric: task.py
check:
  logits: top5
  boxes: [abs:0.5, mine.py:fit]
input-range: 0:59
shapes:
  image: [1, 3, 8, 8]
keep-fp32: [1e3, größe]
strict: true
"""
PLAN = """\
format: 1
model:
  sha256: 1234e5
target: fp16
fp32_nodes:
  - {name: größe, reason: overflow}
scales:
  - exponent: 3
    tensors: [a, 007]
constants:
  - {node: add, input: 1, reason: epsilon, value: 0.01}
shapes:
  max: {image: [1, 3, 8, 8]}
"""
SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "no dot": lambda text: text.replace("0.01", "1e-2").encode(),
    "quoted": lambda text: text.replace("0.01", '"0.01"').encode(),
    "comments": lambda text: ("# mine\n" + text.replace("\n", "  # why\n\n")).encode(),
    "markers": lambda text: f"---\n{text}...\n---\n".encode(),
    "no last newline": lambda text: text.strip().encode(),
    "empty key": lambda text: (text + ("rescales:" if "format" in text else "seed:")).encode(),
    "empty entry": lambda text: text.replace(":\n  - ", ":\n  -\n  - ").encode(),
}


@pytest.fixture
def saved(tmp_path):
    def write(data):
        (tmp_path / "file.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / "file.yaml"

    return write


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize(
    ("read", "text"), [(read_config, CONFIG), (read_plan, PLAN)], ids=("config", "plan")
)
def test_it_reads_as_the_clean_file_does(saved, way, read, text):
    assert read(saved(text)) == read(saved(SAVED[way](text)))


@pytest.mark.parametrize(
    "gap", ["shapes: {max: {image: [1, ~, 8]}}", "options: {image_mean: [1, ~, 3]}"]
)
def test_a_gap_in_a_plans_numbers_is_refused(saved, gap):
    with pytest.raises(InputError, match=r"line 4: .* cannot be"):
        read_plan(saved(f"format: 2\nmodel: {{sha256: a}}\ntarget: fp16\n{gap}"))


def test_yaml_guesses_no_types(saved):
    config = read_config(saved(CONFIG))
    assert (config["input_range"], config["keep_fp32"]) == ((0, 59), ("1e3", "größe"))


def test_every_path_is_relative_to_the_file(saved, tmp_path):
    config = read_config(saved(CONFIG))
    assert config["inputs"] == (tmp_path / "a.npz", tmp_path / "more" / "b.npz")
    assert [(f.name, f.path) for f in config["load_inputs"]] == [("input:0", tmp_path / "x.bin")]
    assert str(config["data_loader_script"]) == f"{tmp_path / 'loader.py'}:batches"
    assert config["metric"].path == tmp_path / "task.py"
    assert config["check"][-1].function.path == tmp_path / "mine.py"
    assert read_config(saved("inputs: /data"))["inputs"] == Path("/data")


def test_what_was_read_pickles_and_parses_again(saved):
    config = read_config(saved(CONFIG))
    again = pickle.loads(pickle.dumps(config))
    assert dict(parse_option(key, value) for key, value in again.items()) == config


def test_parsing_imports_no_numpy():
    code = "import sys, precfix.options.config; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def laughs(first, width, count):
    lines = (f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * width)}]" for i in range(count))
    return "\n".join([f"a0: &a0 {first}", *lines])


REFUSED = {
    "line 2: There is no option 'tolerence'": "seed: 1\ntolerence: 1",
    "line 1: --tolerance cannot be '0,01'": "tolerance: 0,01",
    "line 2: 'seed' is given twice": "seed: 1\nseed: 2",
    "in two spellings": "max-samples: 1\nmax_samples: 2",
    "indent with spaces": "shapes:\n\tx: 1",
    "remove the lines of backticks": "```yaml\nseed: 1\n```",
    "no-break spaces": "seed:\N{NO-BREAK SPACE}1\nstrict: true",
    "use `load-inputs`": "inputs: {x: x.npy}",
    "refers to nothing. Quote it": "keep-fp32: *norm",
    "is not text": "keep-fp32: größe".encode("latin-1"),
    "several YAML documents": "seed: 1\n---\nseed: 2",
    "over 8 MiB, too large": "#" * (8 * 2**20 + 1),
    "over 65,536 characters": "shapes: a:" + "1x" * 2**15,
    "over 1,000,000 items": laughs("x", 9, 9),
    "expands to over 8 MiB": laughs("x" * 2**16, 20, 3),
    "line 1: the file nests deeper than 32": "check: " + "[" * 99,
    "line 1: .*nest": "check: " + "[" * 10**5,
    "the file nests deeper than 32 levels": laughs("x", 1, 1200),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unusable_config_is_refused_with_its_cause(saved, message):
    with pytest.raises(InputError, match=message):
        read_config(saved(REFUSED[message]))
