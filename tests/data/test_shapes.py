"""What a function yields is kept as it was then, whatever shapes its records have and wherever those change."""

import copy
import math
import random
import subprocess
import sys
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import numpy
import pytest

import minimr
from minimr.data.columns import Row
from minimr.data.shapes import copied_batches
from minimr.task.sharing import only_reads

Point = namedtuple("Point", "x y")
LEAVES = [1, True, 1.0, None, "a", b"a", 2**900, date.min, Decimal("1.50"), frozenset([1]), (), Point(1, "b")]
MUTABLE = [[1], {}, {1: 2}, {3}, bytearray(b"x"), Point([1], 2)]


class Named(Point):
    """Unlike a named tuple, it can have further attributes."""


@dataclass
class Node:
    value: object
    child: object = None


def record(rng, depth=0):
    if depth > 3 or rng.random() < 0.2 + 0.3 * depth:
        return rng.choice(LEAVES + MUTABLE[: rng.choice([0, 0, 9])])
    fields = [record(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    kind = rng.choice([tuple, list, dict, Row, Point, Node, Named])
    if kind in (Point, Node, Named):
        made = kind(fields[0], fields[-1])
        if kind is not Point and rng.random() < 0.2:
            made.more = fields[0]
        return made
    return kind(fields) if kind in (tuple, list) else kind(zip(rng.sample(["a", "b", "'\n"], 3), fields))


def items(value):
    """The names and values of what it is made of."""
    found = [*vars(value).items()] if isinstance(value, (Node, Named)) else []
    if isinstance(value, dict):
        return found + list(value.items())
    return found + list(enumerate(value)) if isinstance(value, (tuple, list)) else found


def spoil(value):
    for _, field in items(value):
        spoil(field)
    if hasattr(value, "clear"):
        value.clear()
    elif isinstance(value, (Node, Named)):
        vars(value).clear()


def exactly(value):
    return type(value), [(name, exactly(field)) for name, field in items(value)] or repr(value)


@pytest.mark.parametrize("seed", range(300))
def test_records_that_are_changed_after_they_are_yielded(seed):
    rng = random.Random(seed)
    expected = [own for _ in range(rng.randint(1, 4)) for own in [record(rng)] * rng.choice([1, 1, 20])] * 2

    def yielded():
        for own in map(copy.deepcopy, expected):
            yield own
            spoil(own)

    batches = list(copied_batches(yielded(), rng.choice([1, 2000, 10**6])))
    found = [own for batch in batches for own in batch.records()]
    assert list(map(exactly, found)) == list(map(exactly, expected))


def test_a_record_that_its_own_field_refers_to():
    root = Node(1)
    root.child = Node(2, root)
    last = [own for batch in copied_batches([Node(0), root], 10**6) for own in batch.records()][-1]
    assert last is not root and last.child.child is last


@pytest.mark.parametrize("kind", [Point, Node, lambda *fields: list(fields)])
@pytest.mark.parametrize("kernels", ["python", "arrow"])
def test_objects_in_columns_are_written_grouped_and_sorted(inline, tmp_path, kind, kernels):
    pairs = [(f"k{n % 3}", -n if n % 50 else None) for n in range(200)]
    made = minimr.records(pairs).map(lambda pair: kind(*pair))
    inline.run(made, output=tmp_path / "out.csv", kernels=kernels)
    assert (tmp_path / "out.csv").read_text() == "".join(f"{key},{n or ''}\n" for key, n in pairs)
    first = {Point: "x", Node: "value"}.get(kind, 0)
    expected = [kind(*pair) for pair in sorted(pairs, key=lambda pair: pair[0])]
    assert exactly(list(inline.run(made.order_by(first), kernels=kernels))) == exactly(expected)
    groups = sorted(inline.run(made.group_by(first).list(), kernels=kernels))
    assert exactly([own for _, values in groups for own in values]) == exactly(expected)


def test_a_scripts_classes_keep_their_slots_in_a_worker(tmp_path):
    script = """
import collections, dataclasses, typing, minimr

Hit = collections.namedtuple("Hit", "url")

@dataclasses.dataclass(slots=True)
class Visit:
    url: str

class Typed(typing.NamedTuple):
    url: str

class Secret:
    __slots__ = ("__url",)

    def __init__(self, url):
        self.__url = url

made = minimr.records("ab").flat_map(lambda url: [Hit(url), Visit(url), Secret(url), Typed(url)])
found = made.map(lambda own: (own, hasattr(own, "__dict__"))).collect(workers=1)
assert found[:2] == [(Hit("a"), False), (Visit("a"), False)] and found[2][0]._Secret__url == "a"
assert found[3] == (Typed("a"), False)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "wrap", [str, lambda text: (1, text), lambda text: {"a": (text,)}, lambda text: [text]]
)
def test_a_batch_ends_as_soon_as_its_records_grow(wrap):
    records = [wrap("")] * 1000 + [wrap("x" * 100_000)] * 100
    sizes = [len(repr(batch.records())) for batch in copied_batches(records, 500_000)]
    assert max(sizes) < 750_000


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "change", ["row['n'] = 5", "row.update(n=5)", "row |= {'n': 5}", "row.pop('n')", "row.clear()"]
)
def test_what_a_key_function_changes_in_a_row_is_kept(inline, tmp_path, suffix, change):
    def key(row):
        if (name := row["name"]) == "c":
            exec(change, {"row": row})
        return name

    rows = [{"name": name, "n": 1} for name in "dcbaefghij"]
    inline.run(minimr.records(rows), output=tmp_path / f"in.{suffix}")
    chain = minimr.read(tmp_path / f"in.{suffix}", types={"n": int}).order_by(key)
    # A table keeps its columns, so a field that is taken out becomes None.
    expected = [{"name": None, "n": None} | row for row in sorted(rows, key=key)]
    assert list(inline.run(chain, kernels="arrow")) == expected


SEEN, LIMIT, NAMES = [], 3, {"a"}


def keep(hit):
    global last
    last = hit


def extend(hit):
    tags = hit["tags"]
    tags += [1]


def test_only_plain_readers_go_without_a_check():
    def len(hit):
        hit.clear()

    readers = [
        lambda hit: hit["n"] > LIMIT and hit.get("name", "").lower() in NAMES,
        lambda hit: (hit["a"], sum(int(n) for n in hit["b"].split())),
        lambda hit: (hit.url, hit.size > LIMIT),
    ]
    first = readers[0]
    readers.append(lambda hit: first(hit) and math.log(hit["n"]) < date.fromisoformat(hit["day"]).year)
    others = [
        keep, extend, lambda hit: len(hit), lambda hit: SEEN.append(hit), lambda hit: hit.update(n=1),
        lambda hit: [0 for hit["n"] in [1]], lambda hit: hit.__setitem__("n", 1), lambda hit, use=keep: use(hit),
        lambda hit: numpy.negative(hit, hit), lambda hit: [own.sort() for own in hit], dict.clear, defaultdict,
    ]  # fmt: skip
    assert [only_reads(own) for own in readers + others] == [True] * 4 + [False] * 12


def test_a_shared_record_is_copied_before_a_change_that_follows_a_reader(inline):
    def thrice(n):
        shared = {"n": n}
        for _ in range(3):
            yield shared

    def doubled(own):
        own["n"] *= 2
        return own["n"]

    chain = minimr.records([1]).flat_map(thrice).filter(lambda own: own["n"] > 0).map(lambda own: own)
    assert list(inline.run(chain.map(doubled))) == [2, 2, 2]
