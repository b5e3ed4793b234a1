"""Options that say what counts as correct."""

from dataclasses import dataclass

from precfix.options import values
from precfix.options.spec import ALL, SEARCHING, option


# fmt: off
@dataclass(frozen=True)
class CheckOptions:
    tolerance: float = option(
        1e-2, "The largest relative L2 error of any output on any sample.",
        values.number(above=0), "ERROR", "Check", ALL)
    headroom: float = option(
        4.0, "How many times its observed peak each narrow tensor must be able to hold.",
        values.number(least=1, most=4096), "FACTOR", "Check", SEARCHING)
# fmt: on
