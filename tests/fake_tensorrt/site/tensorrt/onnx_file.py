"""Read an ONNX file with no library, since the Python of an old board has none."""

import collections
import os
import struct

import numpy as np

Node = collections.namedtuple("Node", "name op inputs outputs attributes")
Value = collections.namedtuple("Value", "name code shape")
TYPES = {1: "f4", 2: "u1", 3: "i1", 6: "i4", 7: "i8", 9: "?", 10: "f2"}


def _number(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value - (value >> 63 << 64), at


def _fields(data):
    """A protocol buffer's values, by field number."""
    found, at = collections.defaultdict(list), 0
    while at < len(data):
        key, at = _number(data, at)
        if key & 7 == 0:
            value, at = _number(data, at)
        elif key & 7 == 5:
            value, at = struct.unpack_from("<f", data, at)[0], at + 4
        else:
            size, at = _number(data, at)
            value, at = data[at : at + size], at + size
        found[key >> 3].append(value)
    return found


def _text(fields, number):
    return b"".join(fields[number]).decode()


def _weight(data, folder):
    fields = _fields(data)
    raw = b"".join(fields[9])
    place = {_text(entry, 1): _text(entry, 2) for entry in map(_fields, fields[13])}
    if place:
        with open(os.path.join(folder, place["location"]), "rb") as stream:
            stream.seek(int(place["offset"]))
            raw = stream.read(int(place["length"]))
    return _text(fields, 8), np.frombuffer(raw, TYPES[fields[2][0]]).reshape(fields[1])


def _value(data):
    fields = _fields(data)
    tensor = _fields(_fields(fields[2][0])[1][0])
    sizes = [(_fields(size)[1] or [-1])[0] for size in _fields(b"".join(tensor[2]))[1]]
    return Value(_text(fields, 1), tensor[1][0], tuple(sizes))


def _node(data):
    fields, attributes = _fields(data), {}
    for attribute in map(_fields, fields[5]):
        single = attribute[2] or attribute[3] or attribute[4]
        attributes[_text(attribute, 1)] = single[0] if single else attribute[7] or attribute[8]
    inputs, outputs = ([name.decode() for name in fields[number]] for number in (1, 2))
    return Node(_text(fields, 3), _text(fields, 4), inputs, outputs, attributes)


def read(path):
    """Return the inputs, the weights, the nodes and the outputs."""
    with open(path, "rb") as stream:
        graph = _fields(_fields(stream.read())[7][0])
    weights = dict(_weight(data, os.path.dirname(path)) for data in graph[5])
    inputs, outputs = ([_value(data) for data in graph[number]] for number in (11, 12))
    return inputs, weights, [_node(data) for data in graph[1]], outputs
