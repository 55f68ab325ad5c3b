"""A large JSON Lines file is read into columns where a job needs only some keys. That must change no result."""

import json
from collections import Counter

import pytest

import minimr

ODD_LINES = {
    "none": "",
    "a blank line": " \t",
    "a key more": '{"k": 1, "n": 2, "note": "", "more": 1}',
    "a needed key less": '{"n": 2, "note": ""}',
    "another key less": '{"k": 1, "n": 2}',
    "another order": '{"note": [{}], "n": 2, "k": 1}',
    "another case": '{"K": 1, "N": 2, "note": ""}',
    "a key twice": '{"k": 1, "n": 2, "note": "", "k": 3}',
    "other types": '{"k": "one", "n": 123456789012345678901234567890, "note": NaN}',
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("minimr.io.read.layout.BLOCK", 100)


def written(path, odd):
    lines = [json.dumps({"k": n % 3, "n": n, "note": "é" * (n % 4)}) for n in range(200)]
    lines[100:100] = [odd]
    path.write_text("\r\n".join(lines))
    return lines


@pytest.mark.parametrize("odd", ODD_LINES)
@pytest.mark.parametrize("types", [None, {"n": int}])
def test_sums_are_those_of_the_standard_library(inline, tmp_path, odd, types):
    expected = Counter()
    for line in filter(str.strip, written(tmp_path / "in.jsonl", ODD_LINES[odd])):
        record = {name.lower(): value for name, value in json.loads(line).items()}
        expected[record.get("k")] += record["n"]
    chain = minimr.read(tmp_path / "in.jsonl", types=types).group_by("k", "n").sum()
    assert dict(inline.run(chain, kernels="arrow")) == expected


@pytest.mark.parametrize("note", ["[" * 201 + "]" * 201, '"\\q"', "1} {", "1" * 5000])
def test_a_fault_in_a_key_that_is_not_needed_still_counts(inline, tmp_path, note):
    written(tmp_path / "in.jsonl", f'{{"k": 1, "n": 2, "note": {note}}}')
    with pytest.raises(minimr.JobFailed, match="line 101"):
        inline.run(minimr.read(tmp_path / "in.jsonl").group_by("k").count(), kernels="arrow")


def test_a_misspelt_key_gets_its_suggestion(inline, tmp_path):
    written(tmp_path / "in.jsonl", "")
    with pytest.raises(minimr.MinimrError, match="'note'"):
        inline.run(minimr.read(tmp_path / "in.jsonl").group_by("nots", "n").sum(), kernels="arrow")
