"""Small images, label files and models for the tests of labels."""

import json

import numpy as np
from PIL import Image

from precfix.model.normalize.load import normalized, read_model
from precfix.samples.placement import Placement
from tests.models import parse


def pictures(folder, *names, size=(20, 10)):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size).save(folder / name)
    return [folder / name for name in names]


def written(path, content):
    """Write text as it is, a dictionary as JSON, or an array as a mask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content.astype(np.uint8)).save(path)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def coco(files, objects, categories, size=(20, 10)):
    """`objects` hold an image's index, a category, a box and perhaps 1 for a crowd."""
    return {
        "info": {},
        "images": [
            {"id": n, "file_name": str(file), "width": size[0], "height": size[1]}
            for n, file in enumerate(files)
        ],
        "annotations": [
            {"id": n, "image_id": image, "category_id": category, "bbox": list(box)}
            | {"area": box[2] * box[3], "iscrowd": sum(crowd)}
            for n, (image, category, box, *crowd) in enumerate(objects, 1)
        ],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }


def model_of(outputs, picture="1,3,64,64", **metadata):
    """A model that declares these outputs. Scorers get their values from the test."""
    ends = ", ".join(f"float{list(np.shape(values))} {name}" for name, values in outputs.items())
    body = " ".join(f"{name} = Reshape(x, {name}_shape)" for name in outputs)
    shapes = {f"{name}_shape": np.array(np.shape(values)) for name, values in outputs.items()}
    model = parse(f"(float[{picture}] x) => ({ends}) {{ {body} }}", **shapes)
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=str(value))
    return normalized(read_model(model).model)


def unchanged(width, height):
    return Placement((width, height), (width, height))


def by_class(scorer, records):
    """Return each class's points, and its number of objects, images or pixels."""
    names, tally = scorer.tally(records)
    found = zip(names, tally.points[:, 0], tally.amounts[:, 0], strict=True)
    return {name: (float(points), int(amount)) for name, points, amount in found}
