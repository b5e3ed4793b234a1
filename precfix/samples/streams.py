"""Build sequences of samples for stateful models, whose outputs are fed back as inputs."""

import posixpath
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from precfix.errors import InputError
from precfix.model.graph.model import Model, Sample
from precfix.model.graph.plugins import plugin_nodes
from precfix.model.graph.weights import Array, numpy_type, type_name
from precfix.model.runtime.session import CpuSession, RuntimeFailure
from precfix.options import Options, values
from precfix.samples.shapes import fits, show, with_flags
from precfix.samples.stacks import Labelled
from precfix.samples.store import SampleSet

_MIN_NAME_SIMILARITY = 0.6


def state_pairs(model: Model, options: Options) -> dict[str, str]:
    """Parse --state into a map from each output to the input that it feeds.

    Tensor names may contain colons, so every colon is tried as the separator.
    """
    graph, pairs = model.graph, dict[str, str]()
    for text in options.state:
        cuts = (place for place, letter in enumerate(text) if letter == ":")
        splits = ((values.unquoted(text[:at]), values.unquoted(text[at + 1 :])) for at in cuts)
        found = next((s for s in splits if s[0] in graph.outputs and s[1] in graph.inputs), None)
        if found is None:
            raise InputError(
                f"--state {text} is not OUTPUT:INPUT for this model. Use one of its outputs "
                f"({', '.join(graph.outputs)}) and one of its inputs ({', '.join(graph.inputs)})."
            )
        output, name = found
        if pairs.get(output, name) != name or name in {v for k, v in pairs.items() if k != output}:
            raise InputError(f"--state names '{output}' or '{name}' twice. Keep one pair for each.")
        if not model.dtype(name) or model.dtype(output) != model.dtype(name):
            raise InputError(
                f"--state {text} needs two tensors of the same type, but these are "
                f"{type_name(model.dtype(output))} and {type_name(model.dtype(name))}. Name "
                "another pair."
            )
        pairs[output] = name
    if pairs and (plugins := plugin_nodes(model)):
        raise InputError(
            "--state runs the model on the CPU, which cannot compute the plugin layer "
            f"'{plugins[0].name}' ({plugins[0].kind}). Save the state in each sample, and leave "
            "--state out."
        )
    return pairs


def with_folders_as_steps(labelled: Labelled) -> Labelled:
    """Label a sample that is alone in its folder with the folder's name.

    The folder then counts as one step of its parent folder's sequence, and not as a sequence.
    """
    for folder, steps in groupby(labelled, lambda step: posixpath.dirname(step[0])):
        first = list(islice(steps, 2))
        if folder and len(first) == 1:
            yield folder, first[0][1]
        else:
            yield from chain(first, steps)  # noqa: B031


def add_sequences(
    samples: SampleSet, labelled: Iterator[tuple[str, Sample]], model: Model, options: Options
) -> None:
    """Add the samples, each with the FP32 model's state at that step. Each folder is a sequence."""
    session, folder, fed = CpuSession(model), None, dict[str, Array]()
    for label, sample in labelled:
        continues, folder = posixpath.dirname(label) == folder, posixpath.dirname(label)
        if not continues:
            absent = [name for name in samples.state.values() if name not in sample]
            fed = {name: _zeros(model, options, name, sample) for name in absent}
        whole = {**sample, **fed}
        samples.append(label, {name: whole[name] for name in model.graph.inputs}, continues)
        try:
            outputs = session.run(whole)
        except RuntimeFailure as error:
            raise InputError(
                f"ONNX Runtime cannot run the FP32 model on sample {label} with its state: "
                f"{error}. Check --state, and set the initial state's shape with --shapes."
            ) from error
        fed = {name: outputs[output] for output, name in samples.state.items()}
        for output, name in samples.state.items():
            if not fits(fed[name].shape, declared := model.interface[name].shape):
                raise InputError(
                    f"The output '{output}' has shape {show(fed[name].shape)}, but the input "
                    f"'{name}' takes {show(declared)}. Correct --state."
                )


def _zeros(model: Model, options: Options, name: str, sample: Sample) -> Array:
    """Return an initial state of zeros. A dynamic size that no flag or other input sets is 1."""
    declared = model.interface[name]
    least = {name: tuple(d if isinstance(d, int) else 1 for d in declared.shape or ())}
    shapes = {other: np.shape(given) for other, given in sample.items()}
    shape = with_flags(model, least, options.opt_shapes or options.shapes or shapes)[name]
    return np.zeros(shape, numpy_type(declared.dtype))


class Feedback:
    """Tracks one run over the samples, and feeds each step the state that this run computed."""

    def __init__(self, samples: SampleSet) -> None:
        self._samples, self._index = samples, -1
        self._state: dict[str, Array] = {}
        self._outputs: Mapping[str, Any] = {}

    def state_for(self, index: int) -> dict[str, Array]:
        """Return the state for a step. A step that is run again gets the same state again."""
        if index != self._index:
            pairs = self._samples.state if self._samples.follows(index, self._index) else {}
            self._state = {name: self._outputs[output] for output, name in pairs.items()}
        self._index = index
        return self._state

    def note(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Remember a step's outputs for the next step, and return them."""
        self._outputs = outputs
        return outputs


def likely_state(model: Model, sample: Sample, outputs: Mapping[str, Any]) -> dict[str, str]:
    """Guess the state pairs: outputs that depend on an input and have its type and shape.

    The first input is usually the data, so a pair with that input's shape also needs similar names.
    """
    if len(sample) < 2 or len(outputs) < 2:
        return {}
    kinds = {k: (v.shape, v.dtype) for k, v in sample.items() if isinstance(v, np.ndarray)}
    data, matches = kinds.get(first := model.graph.inputs[0]), []
    for name, kind in ((name, kind) for name, kind in kinds.items() if model.is_float(name)):
        for output in model.downstream([name]).intersection(outputs):
            made = outputs[output]
            likeness = SequenceMatcher(None, name.lower(), output.lower()).ratio()
            named = likeness >= _MIN_NAME_SIMILARITY and (name != first or "state" in name.lower())
            if model.dtype(output) and (made.shape, made.dtype) == kind and (kind != data or named):
                matches.append((-likeness, output, name))
    pairs: dict[str, str] = {}
    for _, output, name in sorted(matches):
        if output not in pairs and name not in pairs.values():
            pairs[output] = name
    return pairs
