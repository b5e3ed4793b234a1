"""A classifier's labels, as tables and as folders."""

import os

import pytest

from precfix.checks.labels.dataset import read_dataset
from precfix.errors import InputError
from tests.checks.labels.making import pictures, written


def labels_of(dataset):
    return {path.name: dataset.label(n) for n, path in enumerate(dataset.pictures)}


@pytest.fixture
def two(tmp_path):
    return pictures(tmp_path / "photos", "a.jpg", "b c.png")


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.jpg,3\nb c.png,10\n",
        "b c.png,10\na.jpg,3",
        "\ufefffile;label\r\na.jpg;3,0\r\n\r\nb c.png;10,0\r\n;\r\n",
        "a.jpg\t3\nb c.png\t10\n",
        "a.jpg 3\nb c.png   10\n",
        'Validation set\n\n"Label", "File"\n"3", "a.jpg"\n"1.0e+01", "b c.png"\nTotal,2\n',
        ",name,species\n0,a.jpg,3\n1,b c.png,10\n",
        "id,width,Class ID\na,20,3\nb c,20,10\n",
        "C:\\data\\val\\a.jpg,3\n/elsewhere/b c.JPEG,10\n",
        "a.jpg,3\na.jpg,3\nb c.png,10\n",
    ],
)
def test_a_table_is_read_as_people_save_it(text, two, tmp_path):
    dataset = read_dataset(written(tmp_path / "labels.csv", text), two)
    assert (dataset.task, dataset.warnings) == ("classification", [])
    assert labels_of(dataset) == {"a.jpg": 3, "b c.png": 10}


def test_names_stay_names_and_their_order_is_pointed_out(two, tmp_path):
    dataset = read_dataset(written(tmp_path / "l.txt", "a.jpg sea lion\nb c.png cat\n"), two)
    assert labels_of(dataset) == {"a.jpg": "sea lion", "b c.png": "cat"}
    assert "sorted order" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names none of the images"),
        ("a.jpg\nb c.png\n", "has no classes"),
        ("a.jpg,1,2\nb c.png,3,4\n", "2 columns that may contain the classes"),
        ("a.jpg,1\nb c.png,\n", "line 2: b c.png has no class"),
        ("a.jpg,1\na.jpg,2\n", "line 2: a.jpg is '2' here and '1' above"),
        ("a.jpg,1\nb c.png,2\nd.jpg,-1\n", "the class of d.jpg is '-1'"),
        ("x.jpg,1\ny.jpg,2\n", "match no image: they have names such as x.jpg, .* such as a.jpg"),
        ("day/a.jpg,1\nnight/a.jpg,2\n", "day/a.jpg and of night/a.jpg both fit"),
    ],
)
def test_an_unclear_table_is_refused(text, message, two, tmp_path):
    with pytest.raises(InputError, match=message):
        read_dataset(written(tmp_path / "labels.csv", text), two)


def test_what_cannot_be_read_is_refused(two, tmp_path):
    (tmp_path / "wide.csv").write_text("a.jpg,1", "utf-16")
    written(tmp_path / "book.xlsx", "")
    written(tmp_path / "voc/a.xml", "")
    causes = {"wide.csv": "UTF-8", "book.xlsx": "from a .xlsx", "voc": "no labels", "x": "No such"}
    for name, message in causes.items():
        with pytest.raises(InputError, match=message):
            read_dataset(tmp_path / name, two)
    with pytest.raises(InputError, match="--inputs has none"):
        read_dataset(tmp_path / "voc", [])


def test_what_has_no_partner_is_counted(two, tmp_path):
    dataset = read_dataset(written(tmp_path / "l.csv", "a.jpg,1\nx.jpg,2\ny.jpg,2\n"), two)
    assert labels_of(dataset) == {"a.jpg": 1}
    assert "not scored: 1, such as b c.png" in dataset.warnings[0]
    assert "not used: 2, such as the label of x.jpg" in dataset.warnings[1]


def test_folders_tell_namesakes_apart(tmp_path):
    files = pictures(tmp_path, "day/0.jpg", "night/0.jpg")
    dataset = read_dataset(written(tmp_path / "l.csv", "night/0.jpg,1\nday/0.jpg,2\n"), files)
    assert (dataset.pictures, dataset.label(0), dataset.label(1)) == (files, 2, 1)
    with pytest.raises(InputError, match=r"the label of 0\.jpg fits both"):
        read_dataset(written(tmp_path / "l.csv", "0.jpg,1\n"), files)


def test_a_table_finds_the_images_beside_it(two, tmp_path):
    table = written(tmp_path / "labels.csv", "a.jpg,1\nb c.png,2\n")
    assert read_dataset(table, None).pictures == two
    pictures(tmp_path / "more", "a.jpg", "b c.png")
    with pytest.raises(InputError, match=r"both in .* --inputs"):
        read_dataset(table, None)
    with pytest.raises(InputError, match=r"not beside it.* --inputs"):
        read_dataset(written(table, "x.jpg,1\n"), None)


@pytest.mark.parametrize("given", ["nothing", "themselves", "copies"])
def test_a_folder_for_each_class(given, tmp_path):
    files = pictures(tmp_path / "val", "cat/x.jpg", "dog/young/y.jpg")
    written(tmp_path / "val/notes.txt", "Taken in May.")
    copies = pictures(tmp_path / "flat", "x.jpg", "y.jpg")
    dataset = read_dataset(tmp_path / "val", {"themselves": files, "copies": copies}.get(given))
    assert (labels_of(dataset), dataset.warnings) == ({"x.jpg": "cat", "y.jpg": "dog"}, [])


def test_numbered_folders_are_numbers_with_a_warning_where_torchvision_differs(tmp_path):
    pictures(tmp_path, "2/x.png", "10/y.png")
    dataset = read_dataset(tmp_path, None)
    assert labels_of(dataset) == {"x.png": 2, "y.png": 10}
    assert "10 comes before 2" in dataset.warnings[0]


def test_splits_are_no_classes(tmp_path):
    pictures(tmp_path, "train/cat/x.jpg", "val/cat/y.jpg")
    with pytest.raises(InputError, match="are splits"):
        read_dataset(tmp_path, None)


def test_the_digest_follows_the_labels_and_the_images(two, tmp_path):
    def digest(text):
        return read_dataset(written(tmp_path / "l.csv", text), two).digest

    first = digest("a.jpg,1\nb c.png,2\n")
    assert digest("b c.png,2\na.jpg,1\n") == first != digest("a.jpg,2\nb c.png,1\n")
    os.utime(two[0], (0, 0))
    assert digest("a.jpg,1\nb c.png,2\n") != first
