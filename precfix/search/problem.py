"""What is being searched for, and the form that answers take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property

from precfix.analysis.reference import Observations
from precfix.backends.base import Candidate
from precfix.errors import InputError
from precfix.formats import plain_label
from precfix.graph.model import Model
from precfix.graph.plugins import plugin_nodes
from precfix.options import Options, nearest
from precfix.plan import Placement, Plan
from precfix.repairs.planner import Planner
from precfix.repairs.products import sum_in
from precfix.repairs.solver import Care, Solution, solve
from precfix.search.cost import Cost, cost_of
from precfix.search.minimise import minimise


@dataclass(frozen=True)
class Proposal:
    """`minimal_on` names the back end on which no pin could go."""

    label: str
    planner: Planner
    pins: Mapping[str, str]
    minimal_on: str | None = None
    moved: Mapping[str, str] = field(default_factory=dict)  # from DLA to the GPU
    splits: bool = False  # whether pinned products are made proof against TF32
    narrow: frozenset[str] = frozenset()  # pinned Convs that read FP16 operands
    whole: frozenset[str] = frozenset()  # those of them that are not split

    @cached_property
    def candidate(self) -> Candidate:
        seen = self.planner.seen
        moved = (
            Placement(name, self.moved[name]) for name in seen.model.nodes if name in self.moved
        )
        plan = self.planner.plan(self.pins)
        pinned = (seen.model.nodes[pin.name] for pin in plan.fp32_nodes if self.splits)
        split = (n.name for n in pinned if n.name not in self.whole and sum_in(seen.model, n))
        narrow = (pin.name for pin in plan.fp32_nodes if pin.name in self.narrow)
        plan = replace(
            plan, gpu_nodes=tuple(moved), split_products=tuple(split), narrow_products=tuple(narrow)
        )
        return Candidate(seen.structure, plan)

    @cached_property
    def cost(self) -> Cost:
        plain = replace(self, splits=False, narrow=frozenset()) if self.splits else self
        return cost_of(plain.candidate, self.planner.seen.ranges, self.candidate.plan)

    @property
    def pinned(self) -> list[str]:
        """The pins in the graph's order."""
        return [placement.name for placement in self.candidate.plan.fp32_nodes]

    def pinning(self, names: Iterable[str], kept: Mapping[str, str]) -> Proposal:
        """Pin `names` for rounding, beside the `kept` pins with their own reasons."""
        return self.with_pins({**dict.fromkeys(names, "rounding"), **kept})

    def with_pins(self, pins: Mapping[str, str], minimal_on: str | None = None) -> Proposal:
        return replace(self, pins=pins, minimal_on=minimal_on)


@dataclass(frozen=True)
class Problem:
    """One form of the model, under the user's options. `rewrites` led to that form."""

    seen: Observations
    options: Options
    rewrites: tuple[str, ...] = ()
    moved: Mapping[str, str] = field(default_factory=dict)  # off DLA, in every proposal

    def allows(self, strategy: str) -> bool:
        return strategy in self.options.strategies

    @cached_property
    def kept_wide(self) -> frozenset[str]:
        return self._free(matching(self.seen.model, self.options.keep_fp32))

    @cached_property
    def unpinnable(self) -> frozenset[str]:
        free = self.seen.structure.rules
        kept = matching(self.seen.model, self.options.keep_fp16) if self.allows("pin") else free
        return self._free(kept) - self.kept_wide

    @cached_property
    def pinnable(self) -> list[str]:
        """In the graph's order."""
        return [name for name in self.seen.structure.rules if name not in self.unpinnable]

    def _free(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(names).intersection(self.seen.structure.rules)

    def planner(self, care: Care | None, pinned: Iterable[str] = ()) -> Planner:
        """With no `care`, nothing is scaled."""
        key = care, frozenset(pinned)
        if key not in self._planners:
            self._planners[key] = self._planner(*key)
        return self._planners[key]

    @cached_property
    def _planners(self) -> dict[object, Planner]:
        return {}

    def _planner(self, care: Care | None, pinned: frozenset[str]) -> Planner:
        headroom, solution = self.options.headroom, Solution()
        if care:
            solution = solve(
                self.seen, care, headroom, self.kept_wide | self.plugins | pinned, self.unpinnable
            )
        return Planner(self.seen, self._base, solution, headroom)

    @property
    def _base(self) -> Plan:
        return Plan(self.options.target, self.rewrites, io_dtype=self.options.io_dtype)

    @cached_property
    def plugins(self) -> frozenset[str]:
        """Plugin nodes stay in FP32 until an engine has shown that they need not."""
        return self._free(node.name for node in plugin_nodes(self.seen.model)) - self.kept_wide

    def required_pins(self, planner: Planner) -> dict[str, str]:
        """The pins that no measurement can take away."""
        pins = {
            name: "accumulator" if load.hidden else "overflow"
            for name, load in planner.crowded.items()
            if name not in self.unpinnable
        }
        plugins = dict.fromkeys(
            self.plugins - matching(self.seen.model, self.options.keep_fp16), "plugin"
        )
        return plugins | pins | dict.fromkeys(self.kept_wide, "user")

    def propose(self, label: str, planner: Planner) -> Proposal:
        wanted = dict.fromkeys(planner.solution.pins - self.unpinnable, "underflow")
        label = " + ".join((*self.rewrites, label))
        return Proposal(label, planner, wanted | self.required_pins(planner), moved=self.moved)

    def baseline(self, wide: bool) -> Proposal:
        """Every node in FP32, or every node narrow and nothing repaired."""
        return self._baselines[wide]

    @cached_property
    def _baselines(self) -> tuple[Proposal, Proposal]:
        structure = self.seen.structure
        plain = Planner(
            Observations(structure, self.seen.ranges), self._base, Solution(), self.options.headroom
        )
        on_gpu = replace(plain, base=replace(self._base, target=structure.target.name))
        return (
            Proposal(plain_label(self.options.target), plain, {}),
            Proposal("FP32", on_gpu, dict.fromkeys(structure.rules, "baseline")),
        )

    def shrink(
        self,
        proposal: Proposal,
        suspects: Sequence[str],
        passes: Callable[[Proposal], bool],
        backend: str,
        reason: str,
        *,
        ranked: bool = True,
    ) -> Proposal:
        """Keep a minimal part of `suspects`, which pass together, beside the required pins."""
        required = self.required_pins(proposal.planner)
        open_ = self._free(suspects) - self.unpinnable - required.keys()

        def pins(names: frozenset[str]) -> dict[str, str]:
            return {name: proposal.pins.get(name, reason) for name in names} | required

        found = minimise(
            [name for name in suspects if name in open_],
            lambda names: passes(proposal.with_pins(pins(names))),
            ranked=ranked,
        )
        return proposal.with_pins(pins(found.items), backend if found.minimal else None)


def matching(model: Model, patterns: Iterable[str]) -> set[str]:
    """Nodes by name, glob or operator type."""
    return {
        node.name
        for pattern in patterns
        for node in model.nodes.values()
        if pattern in (node.name, node.op) or fnmatchcase(node.name, pattern)
    }


def check_patterns(model: Model, options: Options) -> None:
    for flag, patterns in (("--keep-fp32", options.keep_fp32), ("--keep-fp16", options.keep_fp16)):
        for pattern in patterns:
            if not matching(model, [pattern]):
                known = sorted({node.op for node in model.nodes.values()})
                close = nearest(pattern, [*known, *model.nodes])
                hint = (
                    close
                    if close.startswith("Did")
                    else "Give a node's name, a glob or an operator."
                )
                raise InputError(f"{flag} '{pattern}' matches no node. {hint}")
    if both := matching(model, options.keep_fp32) & matching(model, options.keep_fp16):
        raise InputError(
            f"Both --keep-fp32 and --keep-fp16 match the node '{min(both)}'. Narrow one of them."
        )
