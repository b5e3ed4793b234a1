"""Every sample that a path or a glob matches is read once, or else counted in a warning."""

from pathlib import Path

import numpy as np
import pytest

from tests.samples.test_inputs import ONE, PAIRS, TWO, X, assert_holds, read, write

SINGLES = [{"x": values} for values in X]
DEPTHS = ("data", "data/day", "data/night/" + "street/" * 10)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("pattern", ["data/**/*.npz", "data/**", "data/**/*", "**/**/*.npz"])
def test_two_stars_reach_every_depth_once(pattern):
    for folder, sample in zip(DEPTHS, SINGLES, strict=True):
        write(f"{folder}/0.npz", sample)
    samples = read(ONE, inputs=pattern)
    assert_holds(samples, SINGLES)
    assert not samples.warnings


@pytest.mark.parametrize("pattern", ["data/**/*.npz", "data/**"])
def test_a_link_that_leads_back_repeats_no_sample(pattern):
    write("data/day/0.npz", SINGLES[0])
    Path("data/day/up").symlink_to("..")
    assert_holds(read(ONE, inputs=pattern), SINGLES[:1])


@pytest.mark.parametrize("pattern", ["data/**/*.npy", "data/**"])
def test_two_stars_find_samples_with_a_file_for_each_input(pattern):
    for folder, sample in zip(DEPTHS, PAIRS, strict=True):
        for name, values in sample.items():
            write(f"{folder}/{name}.npy", values)
    assert_holds(read(TWO, inputs=pattern), PAIRS)


@pytest.mark.parametrize("path", ["data/**/*.bin", "data"])
def test_raw_files_are_found_at_every_depth(path):
    for folder, values in zip(DEPTHS, X, strict=True):
        write(f"{folder}/0.bin", values)
    assert_holds(read(ONE, load_inputs=f"x:{path}"), SINGLES)


def test_a_folder_is_searched_to_any_depth():
    write(f"{DEPTHS[2]}/0.npz", SINGLES[0])
    assert_holds(read(ONE, inputs="data"), SINGLES[:1])


def test_two_stars_skip_output_folders_and_their_backups():
    write("data/0.npz", SINGLES[0])
    for folder in ("data/out", "data/out/kept-1"):
        write(f"{folder}/plan.weights.npz", {"nodes": np.zeros(1)})
    Path("data/out/.precfix.json").write_text("{}")
    assert_holds(read(ONE, inputs="data/**/*.npz"), SINGLES[:1])


@pytest.mark.parametrize(
    ("taken", "left"),
    [
        ("0.npy", "1.bin"),
        ("0.npy", "more/1.npy"),
        ("test_data_set_0/input_0.pb", "1.npy"),
        ("day/0.npy", "out/1.npy"),
    ],
)
def test_a_sample_that_is_not_read_is_named(taken, left):
    write(f"data/{taken}", X[0])
    write(f"data/{left}", X[1])
    (warning,) = read(ONE, inputs="data", output="data/out").warnings
    assert f"not read, such as data/{left}" in warning
