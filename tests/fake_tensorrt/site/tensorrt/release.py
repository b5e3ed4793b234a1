"""The TensorRT release that is being faked, and helpers to hide the API that it lacks."""

import enum

import fake_gpu as gpu

TEXT = gpu.SETTINGS["version"]
VERSION = tuple(int(part) for part in TEXT.split(".")[:2])


def within(since=(0, 0), until=(99, 0)):
    return since <= VERSION < until


def only(since=(0, 0), until=(99, 0)):
    return lambda member: member if within(since, until) else NotImplemented


def names(title, always, **ranges):
    """An enum. Like pybind11's, its members convert to int but are not ints."""
    present = always.split() + [name for name, span in ranges.items() if within(*span)]
    kind = enum.Enum(title, {name: i for i, name in enumerate(present)}, module="tensorrt.names")
    kind.__int__ = lambda member: member.value
    return kind


class Strict:
    """A base class that rejects unknown attributes.

    `_writable` lists each public attribute that may be set, with the versions that have it.
    """

    _writable = {}  # noqa: RUF012

    def __init_subclass__(cls):
        for name, member in list(vars(cls).items()):
            if member is NotImplemented:
                delattr(cls, name)

    def __setattr__(self, name, value):
        known = name in self._writable and within(*self._writable[name])
        if not known and not name.startswith("_"):
            raise AttributeError(f"TensorRT {TEXT} cannot set {type(self).__name__}.{name}")
        object.__setattr__(self, name, value)

    def _offer(self, **values):
        """Give the attributes their first values, whether or not they may be set later."""
        vars(self).update(values)
