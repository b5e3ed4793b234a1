"""Find the model's number for each class of the labels."""

import textwrap
from collections import Counter
from collections.abc import Collection, Sequence

from precfix.checks.labels.truth import Classes, Dataset
from precfix.errors import InputError

# COCO has 80 classes, with ids up to 90. Detectors predict either the index or the id.
_COCO_IDS = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))
_COCO_FIRST_IDS = {90: 1, 91: 0, 92: 0}  # the id of class 0, by a detector's number of classes
_Numbers = dict[int, int]


def model_numbers(
    dataset: Dataset, count: int | None, names: Sequence[str], seen: Collection[int] = ()
) -> _Numbers:
    """Map the labels' classes to the model's, which has `count` of them if that is known.

    `names` are those in the model's metadata, and `seen` the classes that it is known to predict.
    """
    classes, times = dataset.classes, Counter(map(_plain, names))
    places = {_plain(name): n for n, name in enumerate(names) if times[_plain(name)] == 1}
    named = {own: places[_plain(n)] for own, n in classes.names.items() if _plain(n) in places}
    if classes.used <= named.keys():
        return named
    if classes.numbering == "ids":
        numbers = _of_ids(dataset, count) if count else _of_ids_seen(dataset, set(seen))
    elif classes.numbering == "sorted":
        numbers = _of_sorted(dataset, count)
    else:
        numbers = _of_numbers(dataset, count)
    if any(named[own] != numbers[own] for own in classes.used & named.keys()):
        unknown = min(classes.used - named.keys())
        raise InputError(
            f"{dataset.source} has the class '{classes.names.get(unknown, unknown)}', which the "
            "model's metadata lacks, and its other classes are in a different order than the "
            f"model's. Use the model's names: {_some(names)}."
        )
    return numbers


def class_names(classes: Classes, numbers: _Numbers, names: Sequence[str]) -> dict[int, str]:
    """Name the model's classes as its metadata does, or else as the labels do."""
    own = {numbers[number]: name for number, name in classes.names.items() if number in numbers}
    return own | dict(enumerate(names))


def beyond_the_model(source: object, number: int, count: int) -> InputError:
    """Return the error for a class number that the model does not have."""
    return InputError(
        f"{source} has the class {number}, but the model's {count} classes are 0 to {count - 1}. "
        "Give the labels that go with this model, with its classes counted from 0."
    )


def _plain(name: str) -> str:
    return name.casefold().replace("_", " ").strip()


def _some(names: Collection[str]) -> str:
    return textwrap.shorten(", ".join(names), 200, placeholder=" ...")


def _places(numbers: Collection[int]) -> _Numbers:
    return {number: place for place, number in enumerate(sorted(numbers))}


def _of_numbers(dataset: Dataset, count: int | None) -> _Numbers:
    used, names = dataset.classes.used, dataset.classes.names
    may_be_coco = dataset.task == "detection" and max(used) < len(_COCO_IDS)
    if may_be_coco and count in _COCO_FIRST_IDS and len(names) != count:
        if len(names) == len(_COCO_IDS):
            return {place: own - _COCO_FIRST_IDS[count] for place, own in enumerate(_COCO_IDS)}
        raise InputError(
            f"The model has {count} classes, which suggests COCO's category ids, but the classes "
            f"in {dataset.source} end at {max(used)}, which suggests COCO's 80 class indices. To "
            "resolve this, give --labels a dataset YAML whose `names` list all of the classes."
        )
    if count is None or max(used) < count:
        return {number: number for number in used | names.keys()}
    # Classes 1 to 5, or 01 to 12, have the same order as numbers and as names.
    by_name = sorted(names, key=names.__getitem__)
    if dataset.task == "classification" and by_name == list(range(1, count + 1)):
        return _places(names)
    raise beyond_the_model(dataset.source, max(used), count)


def _of_sorted(dataset: Dataset, count: int | None) -> _Numbers:
    names = dataset.classes.names
    if count not in (None, len(names)):
        raise InputError(
            f"{dataset.source} names {len(names)} classes ({_some(names.values())}), and the model "
            f"has {count}, so their sorted order does not give their numbers. Correct any misspelt "
            "name, or give a `file,label` table with the model's class numbers."
        )
    return _places(names)


def _of_ids(dataset: Dataset, count: int) -> _Numbers:
    ids = dataset.classes.names.keys()
    if count == len(ids):
        return _places(ids)
    if count == len(ids) - 1 and 0 in ids - dataset.classes.used:
        return _places(ids - {0})  # Roboflow lists a parent of all classes first
    if ids <= set(_COCO_IDS) and count == len(_COCO_IDS):
        return _places(_COCO_IDS)
    if ids <= set(_COCO_IDS) and count in _COCO_FIRST_IDS:
        return {own: own - _COCO_FIRST_IDS[count] for own in ids}
    if count == max(ids) + 1 or (0 in ids and count > max(ids)):
        return {own: own for own in ids}
    raise _unclear_ids(dataset, f"the model has {count} classes")


def _of_ids_seen(dataset: Dataset, seen: set[int]) -> _Numbers:
    """Infer from the classes of finished detections whether they are ids or indices."""
    ids = dataset.classes.names.keys()
    own, places = {number: number for number in ids}, _places(ids)
    fitting = [numbers for numbers in (own, places) if seen <= set(numbers.values())]
    if own == places or len(fitting) == 1:
        return (fitting or [own])[0]
    raise _unclear_ids(dataset, "the model's detections do not show how it numbers its classes")


def _unclear_ids(dataset: Dataset, cause: str) -> InputError:
    ids = dataset.classes.names
    return InputError(
        f"{dataset.source} has {len(ids)} categories with ids from {min(ids)} to {max(ids)}, and "
        f"{cause}. List all of the model's classes there, with its own numbers as their ids, or "
        "give YOLO's text files."
    )
