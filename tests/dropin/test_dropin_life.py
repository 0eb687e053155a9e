"""SummaryWriter in one process: folders, flushing, closing, exit, fork, and bad input."""

import copy
import gc
import os
import pickle
import re
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import torch
from tensorboard.plugins.projector.projector_plugin import ProjectorConfig, text_format

from launching import run
from lbsummary import DummySummary, SummaryWarning, SummaryWriter
from lbsummary._dropin import handle
from reading import Log, assert_histogram, read_runs, tensorboard
from waiting import until


def test_flush_writes_everything_and_the_clock_does_too(tmp_path):
    with SummaryWriter(tmp_path / "called", flush_secs=1000) as writer:
        writer.add_scalar("a", 1.0, 1)
        writer.add_scalars("b", {"line": 2.0}, 1)
        writer.add_text("c", "text")
        writer.summary.reduce_max("d", [3, 4], 1)
        writer.flush()
        assert Log(writer.logdir).tags == {"a", "c/text_summary", "d"}
        assert Log(tmp_path / "called/b/line").series("b") == [(1, 2.0)]
    with SummaryWriter(tmp_path / "clock", flush_secs=0) as writer:
        for value in range(3):
            writer.add_scalar("a", value, 0)
            deadline = time.monotonic() + 60
            while not (log := Log(writer.logdir)).tags or len(log.series("a")) <= value:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    assert Log(writer.logdir).series("a") == [(0, 0), (0, 1), (0, 2)]


def test_values_are_taken_at_once_and_keep_their_order(tmp_path, anywhere):
    value, values = torch.zeros(()), torch.randn(20_000, generator=torch.Generator().manual_seed(0))
    expected = values.numpy().copy()
    with SummaryWriter(tmp_path) as writer:
        for number in range(6):
            writer.add_scalar("mixed", value.fill_(number) if number % 2 else float(number))
        writer.add_histogram("values", values)
        values.zero_()
    assert Log(tmp_path).series("mixed") == [(0, number) for number in range(6)]
    assert_histogram(Log(tmp_path).histogram("values"), expected)


def test_a_tag_of_two_kinds_is_not_renamed(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("both", 1)
        writer.add_histogram("both", [1, 2])
    assert Log(tmp_path).scalar("both") == 1 and Log(tmp_path).histogram("both").num == 2


def test_the_default_folder_the_suffix_and_a_changed_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = SummaryWriter(comment="-lr3", filename_suffix=".mine")
    assert re.fullmatch(rf"runs/[A-Z]..\d\d_\d\d-\d\d-\d\d_{re.escape(socket.gethostname())}-lr3", writer.logdir)
    monkeypatch.chdir(tmp_path / "runs")
    writer.close()
    writer.add_scalars("a", {"b": 1})
    writer.close()
    files = list(tmp_path.rglob("*tfevents*"))
    assert len(files) == 3 and all(file.name.endswith(".mine") for file in files)
    assert Log(tmp_path / writer.logdir / "a/b").scalar("a") == 1


@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_purge_step_forgets_later_points_once(tmp_path, load_fast):
    for purge_step, steps, value in [(0, range(6), 1.0), (3, [3], 2.0)]:
        with SummaryWriter(log_dir=tmp_path, purge_step=purge_step) as writer:
            for step in steps:
                writer.add_scalar("loss", value, step)
                writer.add_scalars("lines", {"a": value}, step)
                writer.add_scalar("gone" if value == 1 else "new", value, step)
    writer.add_scalar("loss", 3.0, 4)
    writer.close()
    with tensorboard(tmp_path, load_fast) as get:
        for run_name, tag, values in [
            (".", "loss", [1, 1, 1, 2, 3]),
            (".", "gone", [1] * 3),
            ("lines/a", "lines", [1, 1, 1, 2]),
        ]:
            get("scalars/scalars", lambda points, v=values: [point[2] for point in points] == v, run=run_name, tag=tag)


def test_a_url_and_closed_files_take_every_kind_of_call(tmp_path):
    url = f"memory://{uuid.uuid4()}"
    for logdir, append in [(url, True), (tmp_path / "closed", False)]:
        with SummaryWriter(logdir, append=append) as writer:
            for step in range(2):
                writer.add_scalar("a", step, step)
                writer.add_scalars("b", {"c": step}, step)
                writer.add_embedding(np.eye(2), ["x", "y"], global_step=step)
                writer.flush()
            writer.add_hparams({"lr": 1}, {"score": 2}, name="trial")
    fsspec.filesystem("memory").get(url, str(tmp_path / "url"), recursive=True)
    assert len(list((tmp_path / "closed").glob("*tfevents*"))) == 3
    for folder in (tmp_path / "url", tmp_path / "closed"):
        assert Log(folder).series("a") == Log(folder / "b/c").series("b") == [(0, 0), (1, 1)]
        assert Log(folder / "trial").scalar("score") == 2
        assert (folder / "projector_config.pbtxt").read_text().count("tensor_path") == 2
        assert (folder / "00001/default/metadata.tsv").read_text() == "x\ny\n"


def test_tags_stay_inside_the_folder_and_stay_text(tmp_path):
    tag = '../"x"\n\\'
    with SummaryWriter(tmp_path / "a/b") as writer:
        writer.add_scalars(str(tmp_path / "outside"), {"line": 1})
        writer.add_scalars("..", {"..": 1, "nul\0": 2})
        writer.add_embedding(np.eye(2), tag=tag)
        writer.add_embedding(np.eye(2), tag="..")
    assert [path.name for path in [*tmp_path.iterdir(), *(tmp_path / "a").iterdir()]] == ["a", "b"]
    assert len(read_runs(tmp_path)) == 4
    config = text_format.Parse((tmp_path / "a/b/projector_config.pbtxt").read_text(), ProjectorConfig())
    assert [embedding.tensor_name for embedding in config.embeddings] == [f"{tag}:00000", "..:00000"]
    assert all((tmp_path / "a/b" / embedding.tensor_path).is_file() for embedding in config.embeddings)


def test_hyperparameters_in_the_own_run_and_in_a_long_sweep(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_hparams({"layers": [1, 2], "rate": np.float32(0.5)}, {"score": 1}, run_name=".")
        writer.flush()
        descriptors = len(os.listdir("/dev/fd"))
        for trial in range(30):
            writer.add_hparams({"trial": trial}, {"score": trial}, name=f"trial{trial}")
        writer.flush()
        assert len(os.listdir("/dev/fd")) < descriptors + 10
    assert len(list(tmp_path.glob("*tfevents*"))) == 1 and Log(tmp_path / "trial29").scalar("score") == 29
    start = read_runs(tmp_path)["."]["_hparams_/session_start_info"].metadata.plugin_data.content
    assert b"[1, 2]" in start and np.float64(0.5).tobytes() in start


def test_bad_input_costs_nothing_else(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("good", 1)
        for message, call in {
            "tag 'a': expected one element": lambda: writer.add_scalar("a", [1, 2]),
            "a tag must be a string": lambda: writer.add_scalar(3, 1.0),
            "surrogate": lambda: writer.add_scalar("\ud800", 1.0),
            "64 bits": lambda: writer.add_scalar("a", 1.0, 2**63),
            "tag 'a': expected real numbers": lambda: writer.add_histogram("a", ["x"]),
            "dataformats": lambda: writer.add_image("a", np.zeros((8, 8, 3))),
            "metadata has 1 entries for 2": lambda: writer.add_embedding(np.eye(2), ["x"]),
            "comet_config": lambda: SummaryWriter(tmp_path, comet_config={"disabled": False}),
            "filename_suffix": lambda: SummaryWriter(tmp_path, filename_suffix="/x"),
        }.items():
            with pytest.raises((TypeError, ValueError), match=message):
                call()
        with pytest.warns(SummaryWarning) as caught:
            writer.add_scalars("x" * 300, {"line": 1})
            writer.add_histogram("some_nan", [1.0, np.nan])
            writer.flush()
        assert ["cannot create a log" in str(caught[0].message), "1 NaN" in str(caught[1].message)] == [True, True]
    assert Log(tmp_path).tags == {"good", "some_nan"} and len(list(tmp_path.iterdir())) == 1


def test_a_script_that_outruns_the_disk_waits_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(handle, "_UNAWAITED_BYTES", 2**16)
    monkeypatch.setattr("lbsummary._flushing.pending.MOST_BYTES", 2**17)
    with SummaryWriter(tmp_path, flush_secs=1000) as writer:
        for step in range(1000):
            writer.add_scalar("a", 1.0, step)
    assert len(Log(tmp_path).series("a")) == 1000


def test_without_a_disk_and_as_a_copy(tmp_path):
    with SummaryWriter(tmp_path / "none", write_to_disk=False, comet_config={"disabled": True}) as writer:
        writer.add_scalars("a", {"b": 1}, 2)
        writer.add_embedding(np.eye(2))
    assert isinstance(writer.summary, DummySummary) and not list(tmp_path.iterdir()) and writer.scalar_dict
    with SummaryWriter(tmp_path) as writer:
        copy.deepcopy(writer)
        assert len(list(tmp_path.iterdir())) == 1
        with pickle.loads(pickle.dumps(writer)) as other:
            other.add_scalar("copy", 1)
    assert Log(tmp_path).tags == {"copy"}


def test_a_summary_names_the_class_that_has_add_calls(summary):
    for name in [name for name in dir(SummaryWriter) if name.startswith("add_")]:
        with pytest.raises(AttributeError, match=rf"'{name}'.*lbsummary\.SummaryWriter"):
            getattr(summary, name)
    assert not hasattr(summary, "add_scalar") and not hasattr(summary, "other")


ENDINGS = """
import atexit, multiprocessing, sys
sys.modules["torch"] = None
atexit.register(lambda: writer.add_scalar("at_exit", 1))
from lbsummary import SummaryWriter
writer = SummaryWriter("log", flush_secs=1000)
writer.add_scalar("before", 1)
def work(step):
    writer.add_scalar("child", 1, step)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(work, [0, 1])
writer.add_scalars("after", {"line": 1})
"""


@pytest.mark.parametrize("ending", ["", "1 / 0"])
def test_nothing_is_lost_without_close(tmp_path, ending):
    finished = run(tmp_path, "-c", ENDINGS + ending, check=False, env={"WORLD_SIZE": "4", "RANK": "2"})
    assert finished.status == bool(ending) and "Summary" not in finished.err
    log = Log(tmp_path / "log")
    assert [len(log.series(tag)) for tag in ("before", "child", "at_exit")] == [1, 2, 1]
    assert Log(tmp_path / "log/after/line").scalar("after") == 1


def threads_end(before):
    gc.collect()
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("closes", [0, 5], ids=["after close", "while another closes"])
def test_threads_lose_nothing_and_leave_no_thread(tmp_path, closes):
    before, writer, start = set(threading.enumerate()), SummaryWriter(tmp_path), threading.Barrier(5, timeout=30)
    writer.close()

    def work(number):
        start.wait()
        for step in range(100 if number else closes):
            if number:
                writer.add_scalar(f"thread{number}", step, step)
            else:
                writer.close()
            if step % 25 == 0:
                writer.flush()

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(work, range(5)))
    writer.close()
    log = Log(tmp_path)
    assert [log.series(f"thread{number}") for number in range(1, 5)] == [[(step, step) for step in range(100)]] * 4
    assert closes or len(list(tmp_path.iterdir())) == 2
    threads_end(before)


def test_no_thread_is_left_when_close_returns(tmp_path):
    before = set(threading.enumerate())
    for number in range(20):
        with SummaryWriter(tmp_path / str(number)) as writer:
            writer.add_scalar("a", 1.0)
        assert set(threading.enumerate()) <= before


def test_a_dropped_writer_writes_its_points_and_stops_unless_its_summary_is_kept(tmp_path):
    before = set(threading.enumerate())
    for number in range(20):
        SummaryWriter(tmp_path / str(number), flush_secs=1000).add_scalar("a", number)
    threads_end(before)
    assert [Log(tmp_path / str(number)).scalar("a") for number in range(20)] == list(range(20))
    with SummaryWriter(tmp_path / "kept").summary as summary:
        gc.collect()
        summary.reduce_scalar("a", 1, 0)
    assert Log(tmp_path / "kept").scalar("a") == 1


WORKERS = """
import multiprocessing, os, sys
sys.modules["torch"] = None
from lbsummary import SummaryWriter
def work(writer, tag, step):
    writer.add_scalar(tag, 1, step)
if __name__ == "__main__":
    writer = SummaryWriter("log", flush_secs=1000)
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.starmap(work, [(writer, method, step) for step in range(6)], chunksize=1)
    writer.close()
    if os.fork() == 0:
        work(writer, "closed", 0)
        os._exit(0)
    os.wait()
    import atexit
    atexit.register(work, writer, "at_exit", 0)
"""


def test_a_worker_that_is_killed_without_closing_has_written_its_points_to_one_file(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    run(tmp_path, "workers.py")
    log = Log(tmp_path / "log")
    assert [len(log.series(tag)) for tag in ("spawn", "fork", "closed", "at_exit")] == [6, 6, 1, 1]
    assert len(list((tmp_path / "log").iterdir())) == 5


LIMITS = """
import resource, sys
sys.modules["torch"] = None
import numpy as np
from matplotlib.figure import Figure
from lbsummary import SummaryWriter
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with SummaryWriter("log") as writer:
    for step in range(2):
        writer.add_scalars("lines", {str(key): key + step for key in range(100)}, step)
        writer.flush()
        files = [open("mine", "w") for _ in range(20)]
        del files
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    huge, small = np.broadcast_to(np.float32(0), (3, 20_000, 20_000)), np.zeros((3, 8, 8))
    for call in [
        lambda: writer.add_image("a", huge),
        lambda: writer.add_images("a", huge[None]),
        lambda: writer.add_images("a", [huge[:, :5000, :5000]] * 40, dataformats="CHW"),
        lambda: writer.add_image_with_boxes("a", huge, np.zeros((1, 4))),
        lambda: writer.add_image_with_boxes("a", small, np.zeros((1, 4)), rescale=5000),
        lambda: writer.add_video("a", huge[None, None]),
        lambda: writer.add_figure("a", Figure((400, 400), 100)),
        lambda: writer.add_embedding(np.eye(1), label_img=huge[None]),
    ]:
        try:
            call()
        except ValueError as error:
            print(error)
"""


def test_limits_on_descriptors_and_memory(tmp_path):
    finished = run(tmp_path, "-W", "error::UserWarning", "-c", LIMITS)
    assert ["(64 Mi)" in line for line in finished.out.splitlines()] == [True] * 8
    for key in range(100):
        assert Log(tmp_path / f"log/lines/{key}").series("lines") == [(0, key), (1, key + 1)]
    assert len(list(tmp_path.rglob("*tfevents*"))) == 101


def test_a_run_without_a_descriptor_notices_that_its_file_is_gone(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalars("lines", dict.fromkeys("abcdefghijkl", 0), 0)
        writer.flush()
        next((tmp_path / "lines/l").iterdir()).unlink()
        with pytest.warns(SummaryWarning, match="was deleted"):
            writer.add_scalars("lines", {"l": 1}, 1)
            writer.flush()
    assert Log(tmp_path / "lines/l").series("lines") == [(1, 1)]


def test_each_label_of_an_embedding_stays_on_its_own_line_and_threads_lose_no_embedding(tmp_path):
    with SummaryWriter(tmp_path) as writer, ThreadPoolExecutor(4) as pool:
        writer.add_embedding(np.eye(4), ["a\nb", "\t", " ", "c"], tag="plain")
        writer.add_embedding(np.eye(1), [("a\tb", 1)], tag="table", metadata_header=["x\n", "y"])
        list(pool.map(lambda step: writer.add_embedding(np.eye(2), global_step=step), range(20)))
    assert (tmp_path / "00000/plain/metadata.tsv").read_text().split("\n") == [r"a\nb", r"\t", "' '", "c", ""]
    assert (tmp_path / "00000/table/metadata.tsv").read_text() == "x\\n\ty\na\\tb\t1\n"
    assert (tmp_path / "projector_config.pbtxt").read_text().count("tensor_path") == 22


def test_masked_pixels_are_black(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for tag, white in [("float", 1.0), ("uint8", np.uint8(255))]:
            writer.add_image(tag, np.ma.array([[white, white]], mask=[[0, 1]]), dataformats="HW")
    assert [Log(tmp_path).pixels(tag)[0, :, 0].tolist() for tag in ("float", "uint8")] == [[255, 0]] * 2


def test_an_earlier_file_that_cannot_be_read_draws_a_warning(tmp_path):
    (tmp_path / "events.out.tfevents.1").symlink_to("missing")
    with pytest.warns(SummaryWarning, match=r"cannot read .*tfevents\.1 .* from step 3 on"):
        SummaryWriter(tmp_path, purge_step=3).close()
