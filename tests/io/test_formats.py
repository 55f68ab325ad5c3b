"""Readers and writers by themselves: numbering, limits, stored blocks and round trips."""

import csv
import enum
import gzip
import io
import json
import random
import subprocess
import sys
import tempfile
import tracemalloc
import uuid
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import minimr
from minimr import InvalidJob, JobFailed
from minimr.cli import main
from minimr.data.batch import BadRecord, Rows
from minimr.io.fs.storage import File
from minimr.io.read import streams as lines
from minimr.io.read.inspection import inspected, reconciled
from minimr.io.read.layout import ReadOptions
from minimr.io.read.splits import crossings, goals_of, pieces_of, plan_splits
from minimr.io.write.writers import PartWriter, Writing
from minimr.store import description
from minimr.store.blocks import cut, stamp_of


def splits(paths, size=1 << 40, **keys):
    options, pieces = ReadOptions.of().replace(**keys), []
    found = list(inspected([File.local(str(path)) for path in paths], options))
    for (file, _), layout in zip(found, reconciled(found, options)):
        # In two shares, as two workers would take them.
        goals = goals_of(file, layout, size)
        shares = goals[: len(goals) // 2], goals[len(goals) // 2 :]
        pieces += pieces_of(file, layout, size, [c for own in shares for c in crossings(file, layout, own)])
    return plan_splits(pieces, options, size)


def numbered(items, by_column=False):
    """(block, ordinal, record) for every record; a bad one is its line."""
    found = []
    for item in items:
        bad = isinstance(item, BadRecord)
        records = (
            [item.line_of()] if bad else zip(*item.batch.columns()) if by_column else item.batch.records()
        )
        assert item.place.block < item.place.blocks
        found += [(item.place.block, at, record) for at, record in enumerate(records, item.place.first)]
    return found


def records(paths, size=1 << 40, columns=None, **options):
    found = (numbered(split.read(0, columns), bool(columns)) for split in splits(paths, size, **options))
    return [record for part in found for _, _, record in part]


def written(format, *batches):
    with tempfile.TemporaryDirectory() as folder:
        with closing(PartWriter(Writing(format), f"{folder}/part", None)) as writer:
            for batch in batches:
                writer.write(Rows(batch))
            (part,) = writer.finish()
        return Path(part.path).read_bytes()


@pytest.mark.parametrize("format", ["csv", "tsv", "tbl", "jsonl", "text", "parquet"])
def test_what_is_written_reads_back_at_any_split_size(tmp_path, format):
    pieces = ["a", "é", " ", "\t", '"', '""', ",", ";", "\ufeff", "\0", "\\", "\x85", "sep=", "|", "\n", "\r"]
    pieces = pieces[: {"tbl": -3, "text": -2}.get(format)]
    for seed in range(16):
        rng, folder = random.Random(seed), tmp_path / str(seed)

        def text(rng=rng):
            return "".join(rng.choices(pieces, k=rng.choice([0, 0, 1, 2, 5])))

        def value(rng=rng):
            return None if rng.random() < 0.2 else text()

        names, count = list({text(): 0 for _ in range(rng.randint(1, 4))}), rng.randint(1, 12)
        absent = None if format == "parquet" else ""
        if format == "text":
            expected = rows = [text() for _ in range(count)]
        elif seed % 2:
            rows = [{n: value() for n in rng.sample(names, rng.randint(1, len(names)))} for _ in range(count)]
            used = {name for row in rows for name in row}
            expected = [{n: absent if row.get(n) is None else row[n] for n in used} for row in rows]
        else:
            widths = [len(names) if format == "parquet" else rng.randint(0, 2) for _ in range(count)]
            rows = [tuple(value() for _ in range(width)) for width in widths]
            expected = [tuple(absent if field is None else field for field in row) for row in rows]
        if format == "jsonl":
            expected = json.loads(json.dumps(rows))

        whole = tmp_path / f"{seed}{Writing(format).suffix}{'.gz' * (seed % 3 == 0 and format != 'parquet')}"
        settings = {"workers": 0, "split_size": rng.choice([1, 100, 10_000])}
        result = minimr.records(rows).write(folder, format=format, **settings)
        minimr.records(rows).write(whole, **settings)
        for size in (1, rng.randint(2, 30)):
            assert records(sorted(folder.glob("part-*")), size) == records([whole], size) == expected, seed
        assert list(result) == expected


@pytest.mark.parametrize("header", ["a,b\n", "a, b\n"])
def test_any_bytes_read_alike_at_any_split_size(tmp_path, header):
    path, rng = tmp_path / "a.csv", random.Random(1)
    pieces = ["x", ",", ",", '"', '"', " ", "\n", "\r\n", "\r", "1,2\n", '"p\nq",r\n']

    def task_result(size):
        try:
            return records([path], size, delimiter=",")
        except JobFailed as error:
            return str(error)

    compared = 0
    for _ in range(400):
        text = "1,2\n" * 3 + "".join(rng.choices(pieces, k=rng.randint(1, 14)))
        path.write_bytes((header + text).encode())
        whole = task_result(1000)
        assert whole == task_result(1) == task_result(7), text
        if header == "a,b\n" and all(isinstance(row, dict) for row in whole) and '" ' not in text:
            rows = [row for row in csv.reader(io.StringIO(text, newline="")) if "".join(row).strip()]
            assert [list(row.values()) for row in whole if "".join(row.values()).strip()] == rows, text
            compared += 1
    assert compared > 20 or header != "a,b\n"


@pytest.mark.parametrize("end", ["", "|"])
def test_a_few_columns_are_those_of_the_whole_rows(tmp_path, end):
    path, names, rng = tmp_path / "a.tbl", tuple("abcdefghijkl"), random.Random(2)
    for _ in range(150):
        rows = ["|".join(rng.choices(["", " ", "x", "yz"], k=12)) + end for _ in range(4)]
        rows[rng.randrange(4)] += rng.choice(["", "", "|", "w", "\n", "\n" + "|" * 11 + end, "\nshort"])
        path.write_text("\n".join(["|".join("123456789012") + end, *rows]))
        wanted = rng.sample(names, rng.randint(1, 3))
        (split,) = splits([path], 1000, columns=names)
        whole = [
            (b, n, r if isinstance(r, int) else tuple(map(r.get, wanted)))
            for b, n, r in numbered(split.read(0, None))
        ]
        assert numbered(split.read(0, wanted), True) == whole


def test_numbering_is_the_same_from_any_block_and_for_any_columns(tmp_path):
    pad = "p" * 150
    table = "".join(
        f"{n},{'x' if n % 500 == 7 else n},{pad}\r\n" + "\r\n" * (n % 300 == 0) for n in range(1200)
    )
    (tmp_path / "a.csv").write_text(
        "k,v,w\n" + table.replace(pad, f'"{pad}\n"') + f"1,2,{'y' * 150_000}\n3,4,z"
    )
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(f"k,v,w\n{table}".encode()))
    (tmp_path / "c.jsonl").write_text("".join(f'{{"k":"{n}","v":{n},"w":"{pad}"}}\r\n' for n in range(1200)))
    columns = {"k": list(map(str, range(5000))), "v": ["x", *map(str, range(4999))], "w": [""] * 5000}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "d.parquet", row_group_size=3000)
    (split,) = splits(sorted(tmp_path.iterdir()), types={"v": "int"})
    whole = numbered(split.read(0, None))
    assert len(whole) == 8602
    assert [place[:2] for place in whole] == sorted({place[:2] for place in whole})
    assert [r for _, _, r in whole if not isinstance(r, dict)] == [17, 1018, 2020, 10, 511, 1013, None]
    keys = [(block, at, (r["k"],) if isinstance(r, dict) else r) for block, at, r in whole]
    for first in range(whole[-1][0] + 2):
        assert numbered(split.read(first, ["k"]), True) == [key for key in keys if key[0] >= first]


def test_blocks_of_a_compressed_file_are_estimated(tmp_path):
    rng, path = random.Random(3), tmp_path / "a.txt.gz"
    path.write_bytes(
        gzip.compress("".join(f"{rng.random()} {'x' * 80}\n" for _ in range(30_000)).encode(), 1)
    )
    places = [batch.place for batch in splits([path])[0].read(0, None)]
    assert all(len(places) / 3 < place.blocks < len(places) * 2 for place in places)
    assert places[-1].blocks == len(places)


def test_lines_are_counted_once_for_many_bad_records(tmp_path, monkeypatch):
    path, counted, count = tmp_path / "a.jsonl", [], lines.count_lines
    path.write_text(("?" * 99 + "\n") * 3000)
    monkeypatch.setattr(lines, "count_lines", lambda data: counted.append(len(data)) or count(data))
    assert records([path], 5000) == list(range(1, 3001))
    assert sum(counted) <= 300_000


@pytest.mark.parametrize(("name", "start", "filler"), [("a.txt.gz", b"", b"x"), ("a.csv", b'k\n"', b'x""\n')])
def test_an_endless_record_is_refused_in_bounded_memory(tmp_path, name, start, filler):
    data = start + filler * (12_000_000 // len(filler))
    (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith("gz") else data)
    tracemalloc.start()
    try:
        with pytest.raises(JobFailed, match=r"line \d: .*max_record_size"):
            records([tmp_path / name], max_record_size=300_000)
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def test_a_file_that_shrinks_is_not_read_short(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    (split,) = splits([tmp_path / "a.txt"])
    (tmp_path / "a.txt").write_text("a\n")
    with pytest.raises(JobFailed, match="shorter"):
        list(split.read(0, None))


def read_in_blocks(path, size, **options):
    layout = description.layout_to_store(str(path), ReadOptions.of())
    original = cut(str(path), stamp_of(str(path)), layout, size)
    stored = description.layout_described(json.loads(json.dumps(description.description_of(layout))))
    assert stored == layout
    original = original._replace(
        layout=description.with_options(stored, ReadOptions.of().replace(**options), "stored")
    )
    found = (numbered(original.records(number, None)) for number in range(len(original.extents)))
    return [record for block in found for _, _, record in block]


@pytest.mark.parametrize("size", [1, 9, 1000])
def test_stored_blocks_parse_alone(tmp_path, size):
    table, bars = tmp_path / "a.csv", tmp_path / "a.tbl"
    table.write_bytes(b'\xef\xbb\xbfk;v\r\n"a\r\nb";1,5\r\nbad\r\nc;1.000\r\n')
    assert read_in_blocks(table, size, types={"V": "float"}) == [
        {"k": "a\r\nb", "v": 1.5},
        4,
        {"k": "c", "v": 1000},
    ]
    assert read_in_blocks(table, size, columns=("x", "y"))[0] == {"x": "k", "y": "v"}
    bars.write_text("1|-|\n2|x|\n")
    rows = read_in_blocks(bars, size, columns=("k", "v"), types={"k": "int"}, missing=("-",))
    assert rows == [{"k": 1, "v": None}, {"k": 2, "v": "x"}]
    for wrong in ({"types": {"z": "int"}}, {"delimiter": ","}, {"format": "jsonl"}):
        with pytest.raises(InvalidJob, match=next(iter(wrong))):
            read_in_blocks(table, size, **wrong)


def test_compressed_bytes_cannot_be_cut_into_blocks(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"k\n1\n"))
    with pytest.raises(InvalidJob, match="compressed"):
        read_in_blocks(tmp_path / "a.csv.gz", 1)


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Point:
    x: int
    y: int


def test_values_as_fields():
    row = (("a", (1, None)), Point(2, 3), [4, "b"], Colour.RED, Decimal("0.10"), date(2024, 1, 2), {10, 9})
    assert written("tsv", [row]) == b'a\t1\t\t2\t3\t[4,"b"]\tred\t0.10\t2024-01-02\t[9,10]\n'
    assert written("csv", [{"a": 'x"y', "b": 1.5}], [{"b": None, "a": "\n"}]) == b'a,b\n"x""y",1.5\n"\n",\n'
    assert written("csv", ["", None, "a"]) == b'""\n""\na\n'
    assert written("tbl", [("a", None)]) == b"a||\n"
    assert written("text", ["a\tb", ("c", 1)]) == b"a\tb\nc\t1\n"


def test_values_as_json():
    rows = [(datetime(2024, 1, 2, 3), Decimal("0.10"), uuid.UUID(int=0), Point(1, 2)), "\0", "\udc80é"]
    first = ["2024-01-02T03:00:00", "0.10", str(uuid.UUID(int=0)), {"x": 1, "y": 2}]
    assert list(map(json.loads, written("jsonl", rows).splitlines())) == [first, *rows[1:]]


@pytest.mark.parametrize(
    ("format", "batches"),
    [
        ("tbl", [[("a|b", 1)]]),
        ("tbl", [[("a\rb", 1)]]),
        ("text", [["a\nb"]]),
        ("text", [[("a\tb", 1)]]),
        ("tsv", [[b"bytes"]]),
        ("tsv", [[object()]]),
        ("tsv", [["\udc80"]]),
        ("csv", [[{"a": 1}], [(1,)]]),
        ("csv", [[(1,)], [{"a": 1}]]),
        ("csv", [[{1: 1, "1": 2}]]),
        ("jsonl", [[float("nan")]]),
        ("jsonl", [[{(1, 2): 3}]]),
        ("parquet", [[1], ["a"]]),
        ("parquet", [[date(2024, 1, 2), datetime(2024, 1, 2, 3)]]),
        ("parquet", [[2**60 + 1], [0.5]]),
        ("parquet", [[2**70]]),
        ("parquet", [[(1,)], [(1, 2)]]),
    ],
)
def test_a_format_that_cannot_hold_a_value_says_so(format, batches):
    with pytest.raises(JobFailed, match=f"The {format} output cannot hold"):
        written(format, *batches)


def test_a_late_column_is_printed(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n{"a": 2, "b": 3}\n')
    (tmp_path / "late.py").write_text("def keep(record):\n    yield record\n")
    (tmp_path / "job.yaml").write_text("input: a.jsonl\nmap: late:keep\nsplit_size: 1\nworkers: 0\n")
    assert not main(["run", str(tmp_path / "job.yaml"), "--quiet"])
    assert capsys.readouterr().out == "a\tb\n1\t\n2\t3\n"


def test_parquet_types_widen_across_batches():
    rows = [
        {"n": None, "x": 1, "d": Decimal("0.5"), "list": [], "day": date(2024, 1, 2)},
        {"n": b"\xff", "x": 0.5, "d": Decimal("1000.125"), "list": [1, None], "day": None},
        {"n": None, "x": None, "d": 7, "list": None, "day": None},
    ]
    data = written("parquet", *([row] for row in rows))
    assert pyarrow.parquet.ParquetFile(io.BytesIO(data)).read().to_pylist() == rows


def test_parquet_splits_by_row_group(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"K": range(10)}), path, row_group_size=4)
    assert len(splits([path], 1)) == 3
    assert records([path], 1, ["k"], types={"k": "str"}) == [(str(number),) for number in range(10)]
    with pytest.raises(JobFailed, match=r"a\.parquet has no column 'v'"):
        records([path], 1, ["v"])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(JobFailed, match=r"a\.parquet as Parquet"):
        records([path])


def test_parquet_without_pyarrow(tmp_path, monkeypatch):
    (tmp_path / "a.parquet").write_text("PAR1")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InvalidJob, match="pip install pyarrow"):
        records([tmp_path / "a.parquet"])


def test_workers_import_no_format_library_before_they_need_it():
    code = "import sys, minimr.io.read.files, minimr.io.write.writers; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"csv", "json", "gzip", "pyarrow"}.isdisjoint(loaded.split())
