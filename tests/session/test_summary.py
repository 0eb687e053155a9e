"""The calls of a single process: what they take, what they refuse and what they write."""

import copy
import gc
import html
import inspect
import pickle
import re
import sys
import threading
import time
import weakref
from collections import deque
from fractions import Fraction

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tbparse
import torch
from tensorboard.plugin_util import markdown_to_safe_html

from lbsummary import DummySummary, Summary, SummaryError, SummaryWarning
from lbsummary._records.images import Picture
from lbsummary._summary import recorder_of
from reading import Log, assert_stats

NUMBERS = [[-2.0, 0.0], [1.0, 4.0]]


class OnlyDLPack:
    def __dlpack__(self, **options):
        return np.array(NUMBERS).__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return np.array(NUMBERS)


VALUES = {
    "list": lambda: NUMBERS,
    "fractions": lambda: [Fraction(n) for n in (-2, 0, 1, 4)],
    "dlpack": OnlyDLPack,
    "array protocol": OnlyArray,
    "masked": lambda: np.ma.masked_invalid([-2, 0, np.nan, 1, 4]),
    "masked in lists": lambda: [
        [np.ma.masked_invalid([-2, np.nan]), [0, 1]],
        [np.ma.masked_equal([4, 9], 9), np.ma.masked_all(2)],
    ],
    "deque with grad": lambda: deque(torch.tensor(NUMBERS, dtype=torch.float32, requires_grad=True)),
    "mkldnn": lambda: torch.tensor(NUMBERS).float().to_mkldnn(),
    "numpy bfloat16": lambda: np.array(NUMBERS, ml_dtypes.bfloat16),
    "jax": lambda: jnp.array(NUMBERS),
    "jax bfloat16": lambda: jnp.array(NUMBERS, jnp.bfloat16),
    "jax float8": lambda: jnp.array(NUMBERS, jnp.float8_e4m3fn),
    "needs grad": lambda: torch.tensor(NUMBERS, requires_grad=True) * 1,
    "list of tensors": lambda: [torch.tensor(row, requires_grad=True) for row in NUMBERS],
    "torch bfloat16": lambda: torch.tensor(NUMBERS).bfloat16().T,
    "torch float8": lambda: torch.tensor(NUMBERS).to(torch.float8_e5m2),
    "torch int8": lambda: torch.tensor(NUMBERS).to(torch.int8),
    "sparse": lambda: torch.tensor(NUMBERS).to_sparse(),
}


@pytest.mark.parametrize("name", VALUES)
def test_values(summary, written, name):
    summary.reduce_stats("v", VALUES[name](), 0)
    assert_stats(written(), "v", NUMBERS)


def test_a_memory_mapped_file(summary, written, tmp_path):
    np.save(tmp_path / "big.npy", values := np.arange(10**5, dtype=np.float32))
    summary.reduce_stats("v", np.load(tmp_path / "big.npy", mmap_mode="r"), 0)
    assert_stats(written(), "v", values)


def test_steps_and_scalars_of_any_type(summary, written):
    steps = [np.uint8(1), torch.tensor([2]), jnp.array(3), 4096.0, 2**40]
    for step, value in zip(steps, [True, np.float16(2), [[3]], torch.tensor(4.0).bfloat16(), 5], strict=True):
        summary.reduce_scalar("s", value, step)
    assert written().series("s") == [(1, 1), (2, 2), (3, 3), (4096, 4), (2**40, 5)]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda s: s.reduce_mean("bad", [1j], 0), TypeError, "complex"),
        (lambda s: s.reduce_mean("bad", torch.tensor(1j), 0), TypeError, "complex"),
        (lambda s: s.reduce_max("bad", "1.5", 0), TypeError, "strings"),
        (lambda s: s.reduce_max("bad", None, 0), TypeError, "NoneType"),
        (lambda s: s.reduce_max("bad", {"a": 1}, 0), TypeError, "dict"),
        (lambda s: s.reduce_stats("bad", [[1, 2], [3]], 0), ValueError, "ragged"),
        (lambda s: s.reduce_stats("bad", torch.empty(2, device="meta"), 0), ValueError, "meta"),
        (lambda s: s.reduce_mean("bad", 1, 0.5), ValueError, "step must be a whole number"),
        (lambda s: s.reduce_mean("bad", 1, np.nan), ValueError, "step must be a whole number"),
        (lambda s: s.reduce_mean("bad", 1, 2**63), ValueError, "64 bits"),
        (lambda s: s.reduce_mean("bad", 1, "3"), TypeError, "step"),
        (lambda s: s.reduce_mean("bad", 1, 0, weight=-1), ValueError, "weight"),
        (lambda s: s.reduce_scalar("bad", [1, 2], 0), ValueError, "one element"),
        (lambda s: s.sum_reduce_scalar("bad", 10**400, 0), ValueError, "too large"),
        (lambda s: s.reduce_scalar("bad\ud800", 1, 0), ValueError, "surrogate"),
        (lambda s: s.reduce_scalar(["bad"], 1, 0), TypeError, "string"),
        (lambda s: s.report_text("bad", b"x", 0), TypeError, "string"),
        (lambda s: s.report_image("bad", "gif", [1], (1, 1, 1), 0), ValueError, "png"),
        (lambda s: s.report_image("bad", "png", [1, 2], (1, 1, 1), 0), ValueError, "does not fit dims"),
        (lambda s: s.reduce_image("bad", np.zeros((3, 8, 3)), 0), ValueError, r"\(3, 8, 3\): pass layout="),
        (lambda s: s.reduce_image("bad", np.zeros((5, 8, 6)), 0, layout="CHW"), ValueError, "channels"),
        (lambda s: s.reduce_image("bad", np.zeros((2, 2)), 0, value_range=(1, 1)), ValueError, "lo < hi"),
    ],
)
def test_bad_input_names_the_tag_and_costs_no_record(summary, written, call, error, cause):
    summary.reduce_scalar("good", 1, 0)
    with pytest.raises(error, match=f"^tag '.*bad.*': .*{cause}"):
        call(summary)
    assert written().tags == {"good"}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"comm": "everyone"}, TypeError),
        ({"trainer": -1}, ValueError),
        ({"timeout": 0}, ValueError),
        ({"resume_step": 0.5}, ValueError),
    ],
)
def test_bad_options(tmp_path, options, error):
    with pytest.raises(error, match=next(iter(options))):
        Summary(tmp_path, **options)


def test_a_call_measures_at_once_and_keeps_nothing(summary, written):
    values = np.ones((4, 4))
    alive, before = weakref.ref(values), time.time()
    summary.reduce_stats("v", values, 0)
    summary.reduce_image("i", values, 0)
    after = time.time()
    assert (values == 1).all()
    values[:] = 0
    del values
    gc.collect()
    assert alive() is None
    log = written()
    assert log.scalar("v/mean") == 1 and (log.pixels("i") == 255).all()
    assert before <= log.events.Scalars("v/mean")[0].wall_time <= after


def test_what_is_on_an_accelerator_moves_at_the_flush(summary, written, accelerator, monkeypatch):
    values, number = torch.tensor(NUMBERS), torch.tensor(3.0)
    with monkeypatch.context() as patch:
        for name in ("cpu", "item", "tolist", "__bool__", "__float__", "__int__"):
            patch.setattr(torch.Tensor, name, lambda *_: pytest.fail("a recording call waited for the device"))
        summary.reduce_stats("v", values, 0)
        summary.reduce_mean("mean", number, 0, weight=number)
        summary.reduce_scalar("last", number, 0)
        summary.sum_reduce_scalar("sum", number, 0)
        summary.reduce_image("tiles", values, 0)
        summary.report_image("image", "png", values, (1, 1, 4), 0)
    summary.reduce_mean("mean", 7, 0)
    summary.reduce_scalar("last", 9, 0)
    values.zero_(), number.zero_()
    log = written()
    assert_stats(log, "v", NUMBERS)
    assert (log.scalar("mean"), log.scalar("last"), log.scalar("sum")) == (4, 9, 3)
    assert log.pixels("tiles").ravel().tolist() == log.pixels("image").ravel().tolist() == [0, 85, 128, 255]


@pytest.mark.parametrize("values", [[1, np.nan], [1, np.inf], [1, -np.inf], [np.inf, -np.inf], [np.inf], [-np.inf]])
def test_scalars_carry_nan_and_inf_as_numpy_does(summary, written, values):
    for value in values:
        summary.reduce_stats("v", value, 0)
        summary.sum_reduce_scalar("sum", value, 0)
    with pytest.warns(SummaryWarning, match="at step 0, first on rank 0") as caught:
        log = written()
    with np.errstate(all="ignore"):
        expected = [f(values) for f in (np.mean, np.std, np.min, np.max, np.linalg.norm, np.sum)]
    tags = ["v/mean", "v/stdev", "v/min", "v/max", "v/2norm", "sum", "v/nan_count", "v/inf_count"]
    np.testing.assert_equal(
        [log.scalar(tag) for tag in tags], [*expected, np.isnan(values).sum(), np.isinf(values).sum()]
    )
    assert [str(warning.message).count("first on rank 0") for warning in caught] == [2]


def test_small_print(summary, written):
    summary.reduce_stdev("one", [5], 0)
    summary.reduce_mean("no weight", np.nan, 0, weight=0)
    summary.reduce_mean("no weight", 2, 0, weight=0.5)
    summary.reduce_mean("far apart", [1.7e308, -1.7e308], 0)
    for term in (1e20, 1, -1e20):
        summary.sum_reduce_scalar("sum", term, 0)
    log = written()
    assert [log.scalar(tag) for tag in ("one", "no weight", "far apart", "sum")] == [0, 2, 0, 1]


@pytest.mark.parametrize(
    "call",
    [lambda s: s.reduce_scalar("big", 1e40, 3), lambda s: s.reduce_2norm("big", [1e200], 3, squared=True)],
)
def test_a_result_past_float32_warns(summary, written, call):
    call(summary)
    with pytest.warns(SummaryWarning, match="'big' reaches .* at step 3, .*float32 cannot hold") as caught:
        assert written().scalar("big") == np.inf
    assert len(caught) == 1 and caught[0].filename.endswith("conftest.py")


def test_tags_are_written_as_given(summary, written):
    tags = ["acc@1", "acc#1", "损失/é", " /a b/", "x" * 1024]
    for index, tag in enumerate(tags):
        summary.reduce_scalar(tag, index, 0)
    log = written()
    assert [log.scalar(tag) for tag in tags] == [0, 1, 2, 3, 4]


def test_calls_that_want_one_tag_each_get_their_own(summary, written):
    summary.reduce_mean("w", [1, 3], 0)
    summary.flush()
    summary.reduce_histogram("w", [1, 3], 0)
    summary.reduce_stats("w", [1, 3], 0)
    with pytest.warns(SummaryWarning, match="used by two calls") as caught:
        log = written()
    assert log.scalar("w") == 2 and log.histogram("w/histogram").num == log.histogram("w/histogram/stats").num == 2
    assert len(caught) == 2


def test_steps_are_sorted_within_a_flush_and_warn_across(summary, written):
    for step in (2, 1):
        summary.reduce_stats("s", step, step)
    summary.flush()
    with pytest.warns(SummaryWarning, match="goes back to step 2 after step 2. The log keeps both") as caught:
        for step in (2, 0):
            summary.reduce_stats("s", 9, step)
            summary.flush()
    assert len(caught) == 1 and written().series("s/max") == [(1, 1), (2, 2), (2, 9), (0, 9), (2, 9)]


@pytest.mark.parametrize(
    "text", ["__init__ <b> `a`\n\n  b & c", "```\n# x\n````\n~~~", "| a |\n|---|\n| 1 |", "é\ud800"]
)
def test_text_is_shown_as_typed(summary, written, text):
    summary.report_text("t", text, 0)
    page = markdown_to_safe_html(written().text("t"))
    shown = html.unescape(re.fullmatch("<pre><code>(.*)\n</code></pre>", page, re.DOTALL)[1])
    assert shown == text.encode(errors="backslashreplace").decode()


def test_calls_from_threads_are_all_recorded(summary, written):
    def record(index):
        for step in range(300):
            summary.sum_reduce_scalar(f"thread{index}", 1, step)
            if step % 50 == 0:
                summary.flush()

    threads = [threading.Thread(target=record, args=(index,)) for index in range(8)]
    [thread.start() for thread in threads]
    [thread.join(60) for thread in threads]
    log = written()
    assert all(log.series(f"thread{index}") == [(step, 1) for step in range(300)] for index in range(8))


def test_a_closed_summary_refuses(summary):
    summary.close()
    summary.close()
    for call in (summary.flush, lambda: summary.reduce_scalar("a", 1.0, 0), lambda: summary.reduce_stats("a", [1], 0)):
        with pytest.raises(SummaryError, match="closed"):
            call()
    with pytest.raises(AttributeError):
        summary.rank = 1


def test_tbparse_reads_it(summary):
    summary.reduce_stats("w", [1, 2, 6], 5)
    summary.close()
    reader = tbparse.SummaryReader(summary.logdir)
    assert reader.scalars.set_index("tag").value["w/mean"] == 3
    assert reader.histograms.counts[0].sum() == 3


def test_the_dummy_has_every_call_and_does_nothing(tmp_path):
    assert inspect.signature(DummySummary).parameters.keys() == inspect.signature(Summary).parameters.keys()
    with DummySummary(tmp_path / "log", trainer=1) as dummy:
        calls = [name for name, member in vars(Summary).items() if callable(member) and not name.startswith("_")]
        calls.remove("timer")
        with dummy.timer(object(), object()):
            assert dummy.anomalies == []
        for name in calls:
            required = [
                p for p in inspect.signature(getattr(Summary, name)).parameters.values() if p.default is p.empty
            ]
            assert getattr(dummy, name)(**{parameter.name: object() for parameter in required[1:]}) is None
    with pytest.raises(TypeError, match=r"reduce_mean.*wieght"):
        dummy.reduce_mean("loss", 1, 0, wieght=2)
    assert len(calls) == 19 and (dummy.enabled, dummy.rank, dummy.world_size) == (False, 0, 1)
    assert DummySummary().logdir is None and not list(tmp_path.iterdir())


class Mine(Summary):
    def reduce_scalar(self, tag, value, step):
        self.seen = tag
        super().reduce_scalar(tag, value, step)


def test_a_subclass_keeps_its_overrides_without_a_writer(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lbsummary._events", None)
    with pytest.warns(SummaryWarning, match="nothing is logged"), Mine(tmp_path / "log") as mine:
        mine.reduce_scalar("loss", 1.0, 0)
        mine.flush()
    assert (mine.seen, mine.enabled, isinstance(mine, DummySummary)) == ("loss", False, False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [Summary, Mine])
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, *(lambda s, n=n: pickle.loads(pickle.dumps(s, n)) for n in (2, 5))]
)
def test_a_copy_is_a_dummy(tmp_path, kind, duplicate):
    with kind(tmp_path) as summary:
        summary.reduce_scalar("s", 1, 1)
        with duplicate(summary) as twin:
            twin.reduce_scalar("s", 2, 2)
        summary.reduce_scalar("s", 3, 3)
    assert type(twin) is (DummySummary if kind is Summary else Mine)
    assert (twin.enabled, twin.rank, twin.world_size, twin.logdir) == (False, 0, 1, str(tmp_path))
    assert Log(tmp_path).series("s") == [(1, 1), (3, 3)]


@pytest.mark.guarded
def test_a_record_that_cannot_be_shown_costs_only_itself(summary, written):
    recorder = recorder_of(summary)
    for step in range(2):
        summary.reduce_scalar("before", 1, step)
        recorder.add(recorder.key("image", "broken", step), Picture(0.0, (0, 0), (9, 9, 3, b"short"), "PNG"))
        summary.reduce_scalar("after", 1, step)
    with pytest.warns(SummaryWarning, match="'broken' cannot be shown at step 0") as caught:
        log = written()
    assert len(caught) == 1 and log.tags == {"before", "after"} and len(log.series("after")) == 2


def test_a_tensor_without_values_is_refused_with_its_tag(summary):
    with pytest.raises(TypeError, match=r"tag 'inner'.*does not give its values"):
        torch.vmap(lambda row: summary.reduce_mean("inner", row, 0))(torch.ones(2, 3))
