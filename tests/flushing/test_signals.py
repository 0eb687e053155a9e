"""Signal handlers that run in the middle of lbsummary's own work."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading

import pytest

from lbsummary import Summary, SummaryError
from lbsummary._kernels import Later
from lbsummary._records.scalars import Scalar
from lbsummary._summary import recorder_of
from reading import Log


class Alarm(Exception):
    pass


def raise_alarm():
    raise Alarm


@contextlib.contextmanager
def at_instruction(number, handler):
    """Runs `handler` before that instruction of lbsummary's on this thread, as a signal would. Yields if it ran."""
    counter, ran = itertools.count(), []

    def trace(frame, event, _argument):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == number:
            ran.append(True)
            handler()
        return trace if f"{os.sep}lbsummary{os.sep}" in frame.f_code.co_filename else None

    earlier = sys.gettrace()
    gc.disable()  # The finalizer of an earlier Summary would swallow the handler's exception.
    sys.settrace(trace)
    try:
        yield ran
    finally:
        sys.settrace(earlier)
        gc.enable()


@pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")
@pytest.mark.parametrize("action", ["raise", "record", "flush", "close"])
def test_a_handler_at_every_instruction_of_a_call_and_a_flush(tmp_path, action):
    for number in itertools.count():
        with Summary(tmp_path / str(number)) as summary:
            handler = {
                "raise": raise_alarm,
                "record": lambda summary=summary: summary.sum_reduce_scalar("sum", 100, 0),
                "flush": summary.flush,
                "close": lambda summary=summary: (summary.close(), raise_alarm()),
            }[action]
            summary.sum_reduce_scalar("sum", 1, 0)
            returned = False
            with contextlib.suppress(Alarm), at_instruction(number, handler) as ran:
                summary.sum_reduce_scalar("sum", 10, 0)
                returned = True
                summary.flush()
        if not ran:
            break
        total = Log(summary.logdir).series("sum")[-1][1] - 100 * (action == "record")
        assert total == 11 or (total == 1 and not returned), number
    assert number > 100


@pytest.mark.parametrize("error", [Alarm(), SystemExit(0), SystemExit(1)], ids=repr)
@pytest.mark.parametrize("place", ["writing", "fetching"])
def test_a_handlers_exception_reaches_the_caller_and_loses_nothing(tmp_path, monkeypatch, place, error):
    handled, pwrite = threading.Event(), os.pwrite

    def handler(*_):
        handled.set()
        raise error

    def interrupt():
        if not handled.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return handled.wait(30)

    earlier = signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(type(error)), Summary(tmp_path) as summary:
        recorder = recorder_of(summary)
        for step in range(9):
            record = Scalar(0.0, (0, 0), step)
            later = Later(lambda record=record: interrupt() and record, 0)
            recorder.add(recorder.key("scalar", "s", step), later if place == "fetching" else record)
        monkeypatch.setattr(os, "pwrite", lambda *arguments: interrupt() and pwrite(*arguments))
        summary.flush()
    signal.signal(signal.SIGUSR1, earlier)
    assert Log(tmp_path).series("s") == [(step, step) for step in range(9)]


def test_a_stalled_device_does_not_hold_up_an_exception(tmp_path, monkeypatch):
    monkeypatch.setattr("lbsummary._exchange.limits.PATIENCE", 0.3)
    thaw = threading.Event()
    with pytest.warns(UserWarning, match="stalled device"), pytest.raises(Alarm), Summary(tmp_path) as summary:
        recorder = recorder_of(summary)
        recorder.add(recorder.key("scalar", "stuck", 0), Later(lambda: thaw.wait(60) and None, 0))
        summary.reduce_scalar("s", 1, 0)
        raise Alarm
    thaw.set()
    assert Log(tmp_path).tags == {"s", "_overview/anomalies", "!verdict"}


def test_without_threads_a_waiting_flush_still_works(tmp_path, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with Summary(tmp_path) as summary:
        summary.reduce_scalar("s", 1, 0)
        assert summary.flush(read=["s"]) == {"s": 1}
        with pytest.raises(SummaryError, match="no thread can be started"):
            summary.flush(wait=False)
    assert Log(tmp_path).series("s") == [(0, 1)]
