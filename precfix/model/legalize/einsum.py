"""The Einsum equations that TensorRT's parsers reject, and a rule that simplifies them."""

import re
import string
from collections.abc import Iterator, Mapping

from precfix.model.graph.edit import Steps, require
from precfix.model.graph.model import Model, Node
from precfix.model.legalize.refusals import NEVER, Refusal
from precfix.model.legalize.rounds import LegalizationRule


def einsum_refusals(_model: Model, node: Node) -> Iterator[Refusal]:
    if node.op != "Einsum":
        return
    equation, remedy = _equation(node), "Write it with MatMul, Transpose and ReduceSum"
    if equation != equation.lower():
        yield Refusal(node, "letters", NEVER, "it does not support capital letters", remedy)
    if "..." in equation:
        yield Refusal(node, "letters", (10, 0), "it does not support an ellipsis", remedy)
    if len(node.inputs) > 2:
        yield Refusal(node, "operands", (10, 0), "it supports at most two operands", remedy)
    terms = equation.replace(".", "").partition("->")[0].split(",")
    if any(len(set(term)) < len(term) for term in terms):
        yield Refusal(
            node, "diagonal", (10, 12), "it supports no diagonal (repeated index)", remedy
        )


def _equation(node: Node) -> str:
    return str(node.attribute("equation").decode().replace(" ", ""))


def _in_plain_letters(steps: Steps) -> list[Node]:
    """Make the output explicit, and replace capitals and `...` with unused lowercase letters."""
    equation = _equation(steps.node)
    operands, arrow, result = equation.partition("->")
    if not arrow:
        once = sorted(c for c in operands if c.isalpha() and operands.count(c) == 1)
        result = "..." * ("..." in operands) + "".join(once)
    terms, hidden = operands.split(","), []
    for term, name in zip(terms, steps.inputs, strict=True):
        shape = steps.model.value(name).shape
        require(shape is not None or "..." not in term, "the rank of an operand is unknown")
        start, count = term.find("..."), len(shape or ()) - len(term) + 3
        hidden.append((shape or ())[start : start + count] if start >= 0 else ())
    widest = max(hidden, key=len)
    ones = (
        (a == 1, b == 1) for each in hidden for a, b in zip(each[::-1], widest[::-1], strict=False)
    )
    require(all(a == b for a, b in ones), "it broadcasts")
    free = [letter for letter in string.ascii_lowercase if letter not in equation]
    capitals = sorted(set(re.findall("[A-Z]", equation)))
    require(len(capitals) + len(widest) <= len(free), "it has too many axes")
    letters = "".join(free[len(capitals) :][: len(widest)])
    *terms, result = (
        term.replace("...", letters[len(widest) - len(axes) :])
        for term, axes in zip((*terms, result), (*hidden, widest), strict=True)
    )
    lower = str.maketrans(dict(zip(capitals, free, strict=False)))
    return steps.end_alike(equation=f"{','.join(terms)}->{result}".translate(lower))


EINSUMS: Mapping[str, LegalizationRule] = {"letters": _in_plain_letters}
