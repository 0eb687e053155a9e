"""Logs behind a URL, and logs whose files are never appended to."""

import json
import os
import re
import shutil
import sys
import time
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from events.test_file_faults import script
from launching import JOBS, ROOT, run
from lbsummary import Summary, SummaryError, SummaryWarning
from lbsummary._events import sinks
from reading import Log, tensorboard


def train(summary, steps, value=None):
    for step in steps:
        summary.reduce_scalar("s", step if value is None else value, step)
        summary.flush()


@pytest.fixture
def url(tmp_path):
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def copy_of(url, folder):
    memory = fsspec.filesystem("memory")
    folder.mkdir(exist_ok=True)
    for path in memory.ls(url, detail=False):
        (folder / path.rpartition("/")[2]).write_bytes(memory.cat_file(path))
    return Log(folder)


@pytest.mark.mpi
def test_s3_on_real_ranks(tmp_path):
    from bucket import Bucket  # Importing moto takes a second.

    with Bucket(tmp_path).running() as bucket:
        environment = bucket.environment("localhost")
        job = run(tmp_path, "-m", "mpi4py", JOBS / "to_a_bucket.py", launcher="mpirun", ranks=2, env=environment)
        assert "lbsummary:" not in job.err and "Traceback" not in job.err

        for name in ("outage-True", "outage-False"):
            facts = job.result(name, 0)
            assert facts["error"] is None and job.result(name, 1)["error"] is None
            assert len(facts["warnings"]) == 2 and all("events are held" in text for text in facts["warnings"])
            assert bucket.log(name, tmp_path / name).series("s") == [(step, 2) for step in range(11)]
            sizes = [path.stat().st_size for path in (tmp_path / name).iterdir()]
            assert sum(sizes) - facts["bytes"] in range(90, 150), "all but the note of the end is there before close()"
            assert len(sizes) == (1 if name == "outage-True" else 7)

        resumed = bucket.log("resumed", tmp_path / "resumed")
        assert resumed.series("s") == [(0, 2), (1, 2), (2, 2), (3, 20)] and resumed.series("rare") == []
        assert "bytes of events are lost: cannot write s3://logs/lost" in job.result("lost", 0)["message"]
        for rank in (0, 1):
            assert "cannot create a log in 's3://lgos/run'" in job.result("misspelt", rank)["message"]
        assert "lgos" not in [entry["Name"] for entry in bucket.client.list_buckets()["Buckets"]]

        expected = {"parent": [(0, 1), (1, 1)], "child": [(0, 1)], "left-open": [(0, 2)], "left-automatic": [(0, 2)]}
        assert {name: bucket.log(name, tmp_path / name).series("s") for name in expected} == expected


def test_a_driver_outlives_the_log_at_exit_and_in_a_forked_child(tmp_path):
    from bucket import Bucket

    text = """
        early = Summary("local")
        summary = Summary("s3://logs/exits")
        train(summary, [0])
        if os.fork() == 0:
            sys.exit()
        os.wait()
        train(summary, [1])
        summary.reduce_scalar("s", 2, 2)
        raise KeyError
        """
    with Bucket(tmp_path).running() as bucket:
        finished = script(tmp_path, text, env=bucket.environment(), check=False)
        assert finished.err.count("Traceback") == 1 and "Warning" not in finished.err.replace("DeprecationWarning", "")
        assert bucket.log("exits", tmp_path / "copy").series("s") == [(0, 0), (1, 1), (2, 2)]


def test_ten_thousand_flushes_stay_within_the_bounds(tmp_path, url, monkeypatch):
    uploads, pipe = [], MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda *given: (uploads.append(len(given[2])), pipe(*given)))
    with Summary(url) as summary:
        train(summary, range(10_000))
        summary.flush()
    assert copy_of(url, tmp_path / "copy").series("s") == [(step, step) for step in range(10_000)]
    sizes = [path.stat().st_size for path in (tmp_path / "copy").iterdir()]
    assert len(sizes) == 101 and len(uploads) == 10_002 and sum(uploads) < 52 * sum(sizes)


def test_no_object_on_gcs_is_written_twice_in_a_second(tmp_path, url, monkeypatch):
    now, uploads, pipe = [0.0], {}, MemoryFileSystem.pipe_file

    def put(system, path, data):
        uploads.setdefault(path, []).append(now[0])
        pipe(system, path, data)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", put)
    monkeypatch.setattr(MemoryFileSystem, "unstrip_protocol", lambda _, path: "gs:/" + path)
    monkeypatch.setattr(sinks, "time", SimpleNamespace(monotonic=lambda: now[0], time=time.time))
    with Summary(url) as summary:
        for step, now[0] in enumerate([0.5, 2, 3, 3.25, 3.5, 60]):
            train(summary, [step])
    assert [*uploads.values()] == [[0], [0.5, 2, 3], [3.25], [3.5, 60], [60]]
    assert copy_of(url, tmp_path / "copy").series("s") == [(step, step) for step in range(6)]


def test_tensorboard_follows_a_bucket_with_the_manuals_setup(tmp_path, monkeypatch):
    from bucket import Bucket

    (setting,) = re.findall(r"^FSSPEC_S3='(.*)' tensorboard", (ROOT / "docs/clusters.md").read_text(), re.MULTILINE)
    (tmp_path / "boto3.py").write_text("raise ImportError")  # TensorBoard would prefer it to s3fs.
    with Bucket(tmp_path).running() as bucket:
        environment = bucket.environment() | {"PYTHONPATH": str(tmp_path)}
        environment["FSSPEC_S3"] = json.dumps(json.loads(environment["FSSPEC_S3"]) | json.loads(setting))
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "s3", json.loads(environment["FSSPEC_S3"]))
        monkeypatch.setattr(sinks, "OBJECT_UPLOADS", 4)
        with Summary("s3://logs/live/run") as summary, tensorboard("s3://logs/live", "false") as get:
            for first, end in [(0, 1), (1, 3), (3, 9)]:  # The object grows, and then others follow it.
                train(summary, range(first, end))
                get("scalars/scalars", lambda points, end=end: len(points) == end, run="run", tag="s")


def test_an_object_ends_with_the_event_that_fills_it(tmp_path, url, monkeypatch):
    monkeypatch.setattr(sinks, "OBJECT_BYTES", 1000)
    with Summary(url) as summary:
        for step in range(300):
            summary.reduce_scalar("s", step, step)
            if step % 70 == 0:
                summary.flush()
    assert copy_of(url, tmp_path / "copy").series("s") == [(step, step) for step in range(300)]
    sizes = [path.stat().st_size for path in sorted((tmp_path / "copy").iterdir())]
    assert len(sizes) > 10 and all(1000 <= size < 1050 for size in sizes[:-1])


def test_a_file_url_is_a_local_folder(tmp_path):
    with Summary((tmp_path / "log").as_uri(), resume_step=0) as summary:
        train(summary, range(101))
    assert len(os.listdir(tmp_path / "log")) == 1 and len(Log(tmp_path / "log").series("s")) == 101


@pytest.mark.parametrize(
    ("logdir", "missing", "message"),
    [
        ("gs://bucket/run", "gcsfs", "gs:// needs a driver .* `pip install gcsfs`"),
        ("s3://bucket/run", "fsspec", "`pip install s3fs`"),
        ("memory://run", "fsspec", "`pip install fsspec`"),
        ("nonsense://run", "gcsfs", "not known: nonsense"),
    ],
)
def test_a_missing_driver_is_named(monkeypatch, tmp_path, logdir, missing, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(SummaryError, match=message):
        Summary(logdir)
    assert not os.listdir()


def test_without_append_every_file_is_closed_and_stays_as_it_is(tmp_path):
    seen = {}
    with Summary(tmp_path, append=False) as summary:
        for step in range(5):
            train(summary, [step])
            summary.flush()  # Nothing to write makes no file.
            now = {path: path.read_bytes() for path in tmp_path.iterdir()}
            assert len(now) == step + 2 and seen.items() <= now.items()
            assert not {os.path.realpath(f"/dev/fd/{fd}") for fd in os.listdir("/dev/fd")} & set(map(str, now))
            seen = now
    assert Log(tmp_path).series("s") == [(step, step) for step in range(5)]


def test_a_thousand_files_draw_one_warning(tmp_path):
    with Summary(tmp_path, append=False) as summary:
        train(summary, range(999))
        with pytest.warns(SummaryWarning, match="over 1,000 files .* flush_secs=") as caught:
            train(summary, range(999, 1005))
    assert len(caught) == 1


def test_without_append_a_deleted_folder_draws_one_warning(tmp_path):
    with Summary(tmp_path / "log", append=False) as summary, pytest.warns(SummaryWarning, match="deleted") as caught:
        train(summary, [0])
        shutil.rmtree(tmp_path / "log")
        train(summary, [1, 2])
    assert len(caught) == 1 and Log(tmp_path / "log").series("s") == [(1, 1), (2, 2)]


def test_without_append_a_failed_write_neither_loses_nor_doubles(tmp_path):
    text = """
    for limit in (0, 20, 60, 100, 333):
        with Summary(f"log{limit}", append=False) as summary:
            limit_files(limit)
            for first in range(0, 100, 10):
                for step in range(first, first + 10):
                    summary.reduce_scalar("s", step, step)
                summary.flush()
            limit_files(resource.RLIM_INFINITY)
    """
    assert "events are held" in script(tmp_path, text).err
    for folder in tmp_path.iterdir():
        assert Log(folder).series("s") == [(step, step) for step in range(100)], folder
    assert len(os.listdir(tmp_path / "log0")) == len(os.listdir(tmp_path / "log60")) == 2, "no empty file is left"


@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_tensorboard_follows_a_run_without_append_live(tmp_path, load_fast):
    def shows(get, values):
        get("scalars/scalars", lambda points: [point[2] for point in points] == values, run="run", tag="s")

    with tensorboard(tmp_path, load_fast) as get:
        with Summary(tmp_path / "run", append=False, flush_secs=0.05) as summary:
            summary.reduce_scalar("s", 0, 0)
            shows(get, [0])
            train(summary, range(1, 30))
            shows(get, [*range(30)])
        with Summary(tmp_path / "run", append=False, resume_step=20) as summary:
            train(summary, range(20, 23), value=-1)
            shows(get, [*range(20), -1, -1, -1])
