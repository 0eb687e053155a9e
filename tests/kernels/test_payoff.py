"""When Numba is imported, and when a loop is compiled."""

import threading

import ml_dtypes
import numpy as np
import pytest

from launching import WITHOUT_TORCH, run
from lbsummary import SummaryWarning
from lbsummary._backends import as_array
from lbsummary._kernels import NumpyKernel, payoff
from lbsummary._kernels.gradual import GradualKernel
from lbsummary._kernels.numba import NumbaKernel
from lbsummary._kernels.payoff import HISTOGRAM, MOMENTS, SHORT_HISTOGRAM, Job, Ledger
from lbsummary._stats import Need
from reading import Log

COUNTING = Job(HISTOGRAM, "float32")


class FakeNumba:
    """Notes whether it was imported, and what it was asked to compile."""

    def __init__(self, cached=()):
        self.cached, self.prepared, self.is_loaded = cached, [], False

    def load(self):
        self.is_loaded = True
        return self

    def is_cached(self, job):
        return job in self.cached

    def prepare(self, job):
        self.prepared.append(job)


def seconds_until_compiled(ledger, job):
    return next(calls for calls in range(1, 999) if ledger.kernel_for(job, 0.25)) * 0.25


def test_each_job_is_compiled_once_it_has_lost_its_own_cost(capsys):
    numba = FakeNumba()
    ledger = Ledger(numba.load)
    assert seconds_until_compiled(ledger, Job(MOMENTS, "float32")) == MOMENTS.compiling
    assert capsys.readouterr().err == ""
    assert seconds_until_compiled(ledger, COUNTING) == HISTOGRAM.compiling
    assert seconds_until_compiled(ledger, Job(SHORT_HISTOGRAM)) == SHORT_HISTOGRAM.compiling
    assert ledger.kernel_for(COUNTING, 0) is numba and len(numba.prepared) == 3
    assert capsys.readouterr().err.count("lbsummary: compiling") == 1


def test_a_cached_job_costs_only_the_import_which_all_jobs_share(capsys):
    numba = FakeNumba(cached=[COUNTING])
    ledger = Ledger(numba.load)
    assert ledger.kernel_for(Job(SHORT_HISTOGRAM), payoff.IMPORTING - 0.5) is None and not numba.is_loaded
    assert seconds_until_compiled(ledger, COUNTING) == 0.5 and capsys.readouterr().err == ""


def test_a_background_thread_never_compiles():
    numba = FakeNumba()
    thread = threading.Thread(target=Ledger(numba.load).kernel_for, args=(COUNTING, 999), name="lbsummary writer")
    thread.start()
    thread.join()
    assert not numba.is_loaded


def test_a_loop_that_cannot_be_compiled_is_tried_once():
    numba = FakeNumba()
    numba.prepare = lambda _: 1 / 0
    ledger = Ledger(numba.load)
    with pytest.warns(SummaryWarning, match="cannot compile a loop") as caught:
        assert [ledger.kernel_for(COUNTING, 999) for _ in range(3)] == [None] * 3
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("size", [99, 9999, 99999, 600000])
@pytest.mark.parametrize("has_numba", [True, False])
def test_the_result_is_the_same_before_and_after(monkeypatch, dtype, size, has_numba):
    arrays = [as_array(np.random.default_rng(seed).normal(size=size).astype(dtype)) for seed in range(2)]
    numba, loops = NumbaKernel(), []
    monkeypatch.setattr(numba, "is_cached", lambda _: True)
    monkeypatch.setattr(numba, "prepare", loops.append)
    kernel = GradualKernel(Ledger(lambda: numba if has_numba else "it is not installed"))
    for importing in (999, 0):
        assert loops == []
        monkeypatch.setattr(payoff, "IMPORTING", importing)
        for need in (Need.MOMENTS, Need.HISTOGRAM):
            for found, array in zip(kernel.measure_each(arrays, need), arrays, strict=True):
                expected = NumpyKernel().measure(array, need)
                assert found.histogram.packed() == expected.histogram.packed()
                assert found.moments.norm() == pytest.approx(expected.moments.norm(), 1e-12)
    assert bool(loops) == has_numba


SHORT = """
import sys, ml_dtypes, numpy, lbsummary
with lbsummary.Summary("log") as summary:
    for step in range(30):
        for dtype in ("f4", ml_dtypes.bfloat16):
            for size in (99, 50000):
                summary.reduce_stats("x", numpy.arange(size).astype(dtype), step)
print("numba" in sys.modules)
"""


def test_a_short_program_never_imports_numba(tmp_path):
    assert run(tmp_path, "-c", SHORT, env=WITHOUT_TORCH).out.split() == ["False"]


LONG = """
import numpy, lbsummary
from lbsummary._kernels import payoff
from lbsummary._kernels.numba import compiler

payoff.IMPORTING, values, step = 0.1, numpy.arange(2**22, dtype="f4"), 0
with lbsummary.Summary("log") as summary:
    while not compiler._loops:
        summary.reduce_mean("mean", values, step := step + 1)
print(step)
"""


def test_a_cold_cache_puts_a_loop_off_for_longer_than_a_warm_one(tmp_path):
    env = WITHOUT_TORCH | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    cold, warm = (int(run(tmp_path, "-c", LONG, env=env).out) for _ in range(2))
    assert [cold, warm] == [np.ceil(seconds / MOMENTS.loss(2**22)) for seconds in (MOMENTS.compiling, 0.1)]
    assert {value for _, value in Log(tmp_path / "log").series("mean")} == {(2**22 - 1) / 2}


FLUSHES = """
import atexit, sys, numpy, lbsummary
from lbsummary._kernels import choice, payoff

values = numpy.random.default_rng(0).lognormal(size=(2, 300))
summary = lbsummary.Summary("log")

def log(tag):
    for shard in values:
        summary.reduce_histogram(tag, shard, 0)
    summary.flush()
    print("numba" in sys.modules, choice.compiled_batches() is not None)

log("before")
choice._ledger._lost[payoff.Job(payoff.FLUSHING)] = choice._ledger._all_lost = 999
atexit.register(log, "after") if sys.argv[1] == "exit" else log("after")
"""


@pytest.mark.parametrize(("ending", "loaded"), [("exit", "False False"), ("usual", "True True")])
def test_only_a_running_program_compiles_the_loops_of_a_flush(tmp_path, ending, loaded):
    assert run(tmp_path, "-c", FLUSHES, ending, env=WITHOUT_TORCH).out.splitlines() == ["False False", loaded]
    before, after = (Log(tmp_path / "log").histogram(tag) for tag in ("before", "after"))
    assert (before.bucket_limit, before.bucket) == (after.bucket_limit, after.bucket)
