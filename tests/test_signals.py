"""Signal handlers that run in the middle of lbsummary's own work."""

import contextlib
import signal
import sys

import numpy as np
import pytest
import torch

from lbsummary import Summary
from lbsummary._events import canvas
from lbsummary._kernels import torch as device
from lbsummary._session import pending
from reading import Log


@pytest.fixture
def interrupt(monkeypatch):
    """Has a real signal arrive during the third call of a function."""

    def arrange(module, name, handler):
        function, calls = getattr(module, name), []

        def interrupted(*arguments):
            calls.append(name)
            if len(calls) == 3:
                signal.raise_signal(signal.SIGUSR1)
            return function(*arguments)

        signal.signal(signal.SIGUSR1, lambda *_: handler())
        monkeypatch.setattr(module, name, interrupted)

    yield arrange
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize("place", [(canvas, "join_bins"), (device, "_wait_for")], ids=["writing", "fetching"])
def test_an_exit_during_a_flush_loses_nothing(tmp_path, interrupt, accelerator, place, status):
    interrupt(*place, lambda: sys.exit(status))
    with pytest.raises(SystemExit), Summary(tmp_path) as summary:
        for step in range(9):
            summary.reduce_stats("w", torch.full((5,), step), step)
        summary.flush()
    assert Log(tmp_path).series("w/mean") == [(step, step) for step in range(9)]


def test_a_handler_may_close_during_a_recording_call(tmp_path, interrupt):
    summary = Summary(tmp_path)
    interrupt(pending, "merge_records", lambda: (summary.close(), sys.exit(0)))
    with contextlib.suppress(SystemExit):
        for _ in range(9):
            summary.reduce_histogram("w", np.ones(5), 0)
    assert Log(tmp_path).histogram("w").num == 15


def test_a_handler_that_records_during_a_recording_call_is_counted(summary, written, interrupt):
    interrupt(pending, "merge_records", lambda: summary.sum_reduce_scalar("sum", 100, 0))
    for _ in range(9):
        summary.sum_reduce_scalar("sum", 1, 0)
    assert written().scalar("sum") == 109
