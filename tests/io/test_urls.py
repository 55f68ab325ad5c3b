"""Inputs and outputs at URLs: moto's S3 server and a plain web server, both on loopback."""

import http.server
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from support import tasks_of
from test_files import save

import minimr
from minimr import InvalidJob, JobFailed
from minimr.io.fs import remote, transfers
from minimr.io.fs.compression import decompressor

SECRET = "dummy-secret-that-must-not-show"


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class Bucket:
    """The test's own view goes straight to moto's memory, which is far quicker than its server."""

    def __init__(self, name, options):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self.name, self.url, self.options = name, f"s3://{name}", options
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._objects = self._backend.create_bucket(name, "us-east-1").keys

    def put(self, key, data):
        self._backend.put_object(self.name, key, data.encode() if isinstance(data, str) else data)

    def objects(self, prefix=""):
        return {key: self._objects[key].value for key in sorted(self._objects) if key.startswith(prefix)}

    def read(self, path, **keys):
        return minimr.read(f"{self.url}/{path}", storage_options=self.options, **keys)

    def output(self, path, **keys):
        return {"path": f"{self.url}/{path}", "storage_options": self.options, **keys}


@pytest.fixture(scope="module")
def s3_options():
    moto = pytest.importorskip("moto.server")
    with pytest.MonkeyPatch.context() as patch:
        # For each request, moto would otherwise list its own folder to find out which service is meant.
        patch.setattr(moto.DomainDispatcherApplication, "get_backend_for_host", lambda *_: "s3")
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        yield {
            "key": "dummy",
            "secret": SECRET,
            "endpoint_url": endpoint,
            "client_kwargs": {"region_name": "us-east-1"},
        }
        server.stop()


@pytest.fixture
def bucket(s3_options):
    return Bucket(f"bucket-{os.urandom(4).hex()}", s3_options)


def test_many_objects_and_a_large_one_become_partitioned_shards(bucket, processes, monkeypatch):
    # The small objects are more than one page of a listing has, and more than one split takes.
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "100")
    monkeypatch.setattr("minimr.io.read.splits._MOST_FILES", 100)
    documents = [{"id": n, "text": "x" * (n >= 110) * 900, "lang": "ab"[n % 2]} for n in range(2610)]
    for document in documents[:110]:
        bucket.put(f"in/small/{document['id']:04}.jsonl", json.dumps(document))
    bucket.put("in/large.jsonl", "\n".join(map(json.dumps, documents[110:])) + "\nprivate-bad-record\n")
    output = bucket.output("out", format="jsonl", compression="zstd", partition_by="lang")
    result = processes.run(bucket.read("in"), output=output, split_size=1_000_000, max_bad_records=1)
    assert sum("large.jsonl, bytes" in task["input"] for task in tasks_of(result, "map")) >= 2
    objects = bucket.objects("out/")
    found = [
        json.loads(line) | {"lang": key[9]}
        for key, data in objects.items()
        if key.endswith(".jsonl.zst")
        for line in decompressor("zstd").decompress(data).splitlines()
    ]
    assert sorted(found, key=lambda document: document["id"]) == documents
    assert {key for key in objects if "/part-" not in key} == {"out/_SUCCESS", "out/_manifest.json"}
    assert len(list(result)) == len(documents)
    kept = {path.name: path.read_text() for path in Path(result.record["report"]).parent.iterdir()}
    assert "private-bad-record" in kept["_bad_records.jsonl"] and "_report.html" in kept
    assert (
        SECRET not in repr((kept, objects, result.record)) and b"private" not in objects["out/_manifest.json"]
    )
    assert os.listdir() == ["cache"]


def test_tables_at_urls(bucket, engine):
    pyarrow.parquet.write_table(pyarrow.table({"k": ["a"], "v": ["1"]}), "a.parquet")
    bucket.put("in/day=1/a.parquet", Path("a.parquet").read_bytes())
    bucket.put("in/day=2/b.csv", "k,v,w\nb,2,x\n")
    bucket.put("in/day=2/.hidden.csv", "no")
    rows = [{"k": "a", "v": "1", "day": "1", "w": ""}, {"k": "b", "v": "2", "day": "2", "w": "x"}]
    assert list(engine.run(bucket.read("in/day=*"), output=bucket.output("o.csv"), split_size=1)) == rows
    assert bucket.objects("o") == {"o.csv": b"k,v,day,w\na,1,1,\nb,2,2,x\n"} and not bucket.objects("_")


def test_a_glob_of_many_folders(bucket, inline):
    for day in range(18):
        bucket.put(f"in/day={day:02}/x/a.jsonl", "{}")
    bucket.put("in/other/a.jsonl", "{}")
    assert list(inline.run(bucket.read("in/day=*"))) == [{"day": f"{day:02}"} for day in range(18)]


def test_what_is_refused_at_a_url(bucket, inline, monkeypatch):
    bucket.put("theirs/data.csv", "k\n1\n")
    one = minimr.records([{"k": 1}])
    for dataset, path, overwrite, cause in (
        (one, "theirs", True, "holds data.csv"),
        (one, "theirs/data.csv", False, "`overwrite`"),
        (bucket.read("theirs/data.csv"), "theirs/data.csv", True, "holds an input"),
        (bucket.read("none/*.csv"), "out", False, "No file matches"),
    ):
        with pytest.raises(InvalidJob, match=cause):
            inline.run(dataset, output=bucket.output(path), overwrite=overwrite)
    with pytest.raises(InvalidJob, match=r"s3://no-such-bucket.*does not exist"):
        inline.run(one, output=bucket.output("") | {"path": "s3://no-such-bucket/x.csv"})
    assert list(bucket.objects()) == ["theirs/data.csv"]
    script = (
        "import sys; sys.modules['s3fs'] = None; import minimr; minimr.read('s3://b/x').collect(workers=0)"
    )
    assert (
        "`s3` extra" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("old", [None, "old"])
def test_a_run_killed_at_any_step_leaves_one_whole_output(bucket, inline, old, monkeypatch):
    """After each request that changes anything, the objects are as a run killed there would leave them."""

    def write(value, days="12", **settings):
        rows = [{"v": value, "day": day} for day in days]
        inline.run(minimr.records(rows), output=bucket.output("out", partition_by="day"), **settings)

    def visible(folder):
        try:
            return [row["v"] for row in inline.run(bucket.read(folder))]
        except InvalidJob:
            return [None, None]

    if old:
        write(old)
    states, call = [], remote.Url.call

    def noting(url, doing, action):
        result = call(url, doing, action)
        if (state := bucket.objects("out/")) not in states:
            states.append(state)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(transfers, "REQUESTS_AT_ONCE", 1)
        patch.setattr(remote.Url, "call", noting)
        write("new", overwrite=True)
    seen = []
    for number, state in enumerate(states):
        for key, data in state.items():
            bucket.put(f"{number}/{key}", data)
        seen.append(visible(f"{number}/out"))
    turn = seen.index(["new", "new"])
    assert turn > 4 and seen == [[old, old]] * turn + [["new", "new"]] * (len(seen) - turn)
    assert visible(f"{turn - 1}/out/*/*.tsv") == [old, old]
    # The next run clears away what the dead one left.
    inline.run(minimr.records([(1,)]), output=bucket.output(f"{turn - 1}/out"), overwrite=bool(old))
    assert len(bucket.objects(f"{turn - 1}/")) == 3
    write("newer", "23", overwrite="partitions")
    assert visible("out") == ["new", "newer", "newer"] and len(bucket.objects("out/")) == 5


def test_a_failed_run_and_a_rival_leave_the_output_alone(bucket, inline):
    def rival(record):
        minimr.records([("rival",)]).write(**bucket.output("out"), overwrite=True, workers=0)
        return record

    for function, cause in ((rival, "Another run"), (lambda record: 1 / 0, "ZeroDivision")):
        with pytest.raises(JobFailed, match=cause):
            inline.run(minimr.records([("own",)]).map(function), output=bucket.output("out"), overwrite=True)
        assert list(inline.run(bucket.read("out"))) == [("rival",)] and len(bucket.objects()) == 3


def test_an_object_that_is_replaced_meanwhile(bucket, inline):
    bucket.put("a.txt", ("x" * 999 + "\n") * 1100)
    replaced = []

    def replace(line):
        replaced or bucket.put("a.txt", ("y" * 999 + "\n") * 1100) or replaced.append(1)

    with pytest.raises(JobFailed, match=r"a\.txt has been replaced"):
        inline.run(bucket.read("a.txt").map(replace))


@contextmanager
def web_server(failures):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(failures.pop()) if failures else super().do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=os.getcwd())) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://user:{SECRET}@127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_web_server_without_ranges_and_with_passing_errors(inline, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.001)
    save("small.csv", "k\n1\n")
    save("large.txt", ("x" * 999 + "\n") * 1100)
    with web_server(failures := [503, 500]) as url:
        dataset = minimr.read(f"{url}/small.csv?signature={SECRET}")
        result = inline.run(dataset)
        assert list(result) == [{"k": "1"}] and not failures
        assert SECRET not in repr((result.record, dataset, dataset.explain()))
        assert minimr.read(f"{url}/large.txt").count(workers=0, split_size=100_000) == 1100
        failures.append(403)
        with pytest.raises(JobFailed, match=r"small\.csv: 403") as error:
            inline.run(dataset)
        assert SECRET not in str(error.value) + repr(error.value.__cause__)
