"""Seeded tables of every Arrow type that Parquet holds, through each kind of step."""

import random
from decimal import Decimal
from uuid import UUID

import duckdb
import pandas
import polars
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import reads_missing_vectors

import minimr

pytest.importorskip("pyarrow", "21", reason="Older versions cannot write all of these types.")

INTEGERS = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLAT = [
    *INTEGERS,
    *map(pa.type_for_alias, ["null", "bool", "float16", "float32", "float64", "date32", "time32[ms]"]),
    *map(
        pa.type_for_alias, ["string", "large_string", "string_view", "binary", "large_binary", "binary_view"]
    ),
    *(pa.time64(unit) for unit in ("us", "ns")),
    *(pa.duration(unit) for unit in ("s", "ms", "us", "ns")),
    *(pa.timestamp(unit, zone) for unit in ("ms", "us", "ns") for zone in (None, "Europe/Berlin")),
    *(pa.binary(3), pa.decimal128(9, 2), pa.decimal128(38, 10), pa.decimal256(50, 5)),
]
INNER = [
    pa.int8(),
    pa.uint64(),
    pa.float32(),
    pa.string(),
    pa.timestamp("ns"),
    pa.decimal128(9, 2),
    pa.bool_(),
]
NESTINGS = [
    pa.list_,
    pa.large_list,
    (lambda kind: pa.list_(kind, 2)) if reads_missing_vectors() else pa.list_,
    lambda kind: pa.struct({"a": kind, "b": pa.int64()}),
    lambda kind: pa.map_(pa.string(), kind),
    lambda kind: pa.map_(pa.int16(), kind),
]
STEPS = {
    "copy": lambda data, size: data,
    "filter": lambda data, size: data.filter(lambda row: row["n"] >= 0),
    "join": lambda data, size: data.select("n", "part").join(data, ["n", "part"], how="left"),
    "sort": lambda data, size: data.order_by("n desc"),
    "partitions": lambda data, size: data,
    **{
        format: lambda data, size, format=format: data.map_batches(lambda batch: batch, size, format)
        for format in ("list", "pandas", "arrow", "numpy")
    },
}


def value(kind, rng, chance=0.25):
    types = pa.types
    if types.is_null(kind) or rng.random() < chance:
        return None
    if types.is_map(kind):
        keys = rng.sample(range(5), rng.randrange(3))
        return [(key if kind.key_type == "int16" else f"k{key}", value(kind.item_type, rng)) for key in keys]
    if types.is_struct(kind):
        return {field.name: value(field.type, rng) for field in kind}
    if kind.num_fields:
        return [value(kind.value_type, rng) for _ in range(getattr(kind, "list_size", rng.randrange(3)))]
    if types.is_integer(kind):
        low = -(2 ** (kind.bit_width - 1)) * types.is_signed_integer(kind)
        return rng.choice([low, low + 2**kind.bit_width - 1, 1])
    if types.is_floating(kind):
        return rng.choice([0.1, -2.5, float("inf")])
    if types.is_decimal(kind):
        return Decimal(f"{rng.randrange(10**kind.precision)}e-{kind.scale}")
    if types.is_temporal(kind):  # Python has no time of day with nanoseconds.
        return rng.randrange(80_000) * (1000 if kind == "time64[ns]" else 1)
    if types.is_boolean(kind):
        return rng.random() < 0.5
    return rng.choice(["abc", "é1"] + [""] * (kind != pa.binary(3)))


def random_table(rng, rows):
    kinds = FLAT + [nest(rng.choice(INNER)) for nest in NESTINGS]
    kinds += [rng.choice(NESTINGS)(nest(rng.choice(INNER))) for nest in NESTINGS]
    columns = {"n": pa.array(range(rows), "int32"), "part": pa.array([n % 2 for n in range(rows)], "int16")}
    columns |= {
        f"c{at}": pa.array([value(kind, rng) for _ in range(rows)], kind) for at, kind in enumerate(kinds)
    }
    words = pa.array([value(pa.string(), rng) for _ in range(rows)], "string")
    columns["category"] = words.cast(pa.dictionary(pa.int32(), pa.string()))
    columns["uuid"] = pa.array([UUID(int=rng.getrandbits(128)).bytes for _ in range(rows)], pa.uuid())
    return pa.table(columns)


def values(table):
    """By column, in the order of the rows' numbers."""
    order = sorted(range(len(table)), key=table["n"].to_pylist().__getitem__)
    columns = {name: table[name].to_pylist(maps_as_pydicts="strict") for name in table.schema.names}
    # Without a type to say otherwise, a UUID is written as text.
    columns["uuid"] = list(map(str, columns["uuid"]))
    return {name: [column[at] for at in order] for name, column in columns.items()}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("seed", "rows"), [(0, 12), (1, 7), (2, 0)])
def test_values_and_types_survive(step, seed, rows, processes, tmp_path):
    rng = random.Random(f"{step} {seed}")
    table, (source, out) = random_table(rng, rows), (tmp_path / "in", tmp_path / "out")
    source.mkdir()
    for number, part in enumerate([table[:5], table[:0], table[5:]]):
        parquet.write_table(part, source / f"{number}.parquet", row_group_size=3)
    table = parquet.read_table(source)
    output = {"path": out, "format": "parquet", "partition_by": ["part"] * (step == "partitions")}
    data = STEPS[step](minimr.read(source), rng.choice([1, 2, 100]))
    processes.run(
        data, output=output, split_size=rng.choice([1, 10**6]), kernels=rng.choice(["arrow", "python"])
    )
    makes_records = step in ("list", "pandas", "arrow", "numpy")
    if step == "partitions":
        if not rows:
            return  # There is no partition, and so no file.
        processes.run(minimr.read(out), output={"path": (out := tmp_path / "back"), "format": "parquet"})
    found = parquet.read_table(out)
    if rows:
        assert values(found) == values(table)
    if not makes_records:
        assert {field.name: field.type for field in found.schema} == {f.name: f.type for f in table.schema}
    check_other_readers(out, found)


def check_other_readers(folder, table):
    """All see the same columns and rows, and the same values wherever each has the type."""
    # Polars has no decimal of over 38 digits.
    names = [field.name for field in table.schema if not pa.types.is_decimal256(field.type)]
    relation = duckdb.sql(f"FROM '{folder}/*.parquet'")
    frame = pandas.read_parquet(folder, dtype_backend="pyarrow")
    assert relation.columns == list(frame) == table.schema.names
    others = [
        relation.to_arrow_table(),
        pa.Table.from_pandas(frame),
        polars.read_parquet(f"{folder}/*.parquet", columns=names).to_arrow(),
    ]
    for name in names:
        kind = table[name].type
        if not kind.num_fields and not pa.types.is_duration(kind) and name != "uuid":
            # Before version 2, DuckDB has no nanoseconds with a zone.
            lacks_it = kind == pa.timestamp("ns", "Europe/Berlin") and duckdb.__version__.startswith("1.")
            assert all(own[name].to_pylist() == table[name].to_pylist() for own in others[lacks_it:]), kind
        assert all(
            other[name].is_null().to_pylist() == table[name].is_null().to_pylist() for other in others
        ), kind


def test_a_list_view_becomes_a_list(tmp_path):
    table = pa.table({"n": [2, 1], "v": pa.array([["a"], None], pa.list_view(pa.string()))})
    minimr.records(table).order_by("n").write(tmp_path / "out.parquet", workers=0)
    assert polars.read_parquet(tmp_path / "out.parquet")["v"].to_list() == [None, ["a"]]
