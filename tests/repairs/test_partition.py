"""The cut of a graph into segments, on seeded random graphs."""

import random
from itertools import combinations

import pytest

from precfix.repairs.partition import Partition
from precfix.repairs.placement import with_inserted
from tests.graphs import structure_of
from tests.models import parse


def model_of(*lines):
    return structure_of(parse(f"(float[2] x) => (float[2] y) {{ {' '.join(lines)} }}")).model


def residual_network(rng, count=9):
    """Each node reads the one before it, and one of the last three."""
    tensors = ["x", *(f"t{i}" for i in range(count - 1)), "y"]
    model = model_of(
        *(
            f"[n{i}] {tensors[i + 1]} = Add({tensors[i]}, {rng.choice(tensors[: i + 1][-3:])})"
            for i in range(count)
        )
    )
    return Partition(model, {name: rng.random() for name in model.nodes})


@pytest.mark.parametrize("seed", range(12))
def test_no_other_cut_within_the_limit_has_more_work_on_dla(seed):
    rng, limit = random.Random(seed), 1 + seed % 2
    graph = residual_network(rng)
    refused = set(rng.sample([*graph.sources], 3))
    free = graph.sources.keys() - refused
    others = (refused.union(moved) for n in range(len(free)) for moved in combinations(free, n))
    best = max(sum(p.share for p in cut) for cut in map(graph.on_dla, others) if len(cut) <= limit)
    found = graph.on_dla(refused | graph.surplus(refused, limit))
    assert len(found) <= limit and sum(part.share for part in found) == pytest.approx(best)


def test_no_segment_has_more_than_all_the_work():
    shares = [residual_network(random.Random(seed)).on_dla(())[0].share for seed in range(40)]
    assert shares == pytest.approx([1] * 40) and max(shares) <= 1


def test_heads_that_no_tensor_joins_count_apart():
    model = model_of(
        "[body] b = Relu(x)  [off] o = Exp(b)",
        *(f"[head{i}] h{i} = Relu(o)" for i in range(3)),
        "[join] y = Mean(h0, h1, h2)",
    )
    graph = Partition(model, {"body": 3, "head0": 2, "head1": 2.5, "head2": 2})
    assert len(graph.on_dla({"off", "join"})) == 4
    assert graph.surplus({"off", "join"}, 2) == {"head0", "head2"}
    assert graph.surplus({"off", "join"}, 1) == {"head0", "head1", "head2"}


def test_a_side_branch_waits_for_the_segment_that_reads_it():
    model = model_of("[side] s = Relu(x)  [a] a = Relu(x)  [off] o = Exp(a)  [join] y = Add(s, o)")
    assert [p.nodes for p in Partition(model, {}).segments({"off"})] == [
        ("a",),
        ("off",),
        ("side", "join"),
    ]


def test_an_inserted_node_starts_no_segment():
    chain = ["a", "near", "b", "far", "c", "before", "d"]
    tensors = ["x", *(f"{name}_out" for name in chain[:-1]), "y"]
    model = model_of(*(f"[{n}] {tensors[i + 1]} = Relu({tensors[i]})" for i, n in enumerate(chain)))
    assert with_inserted(model, set("abcd"), {"b", "c"}) == {"b", "far", "c"}
