"""What waits for what on a GPU, with CPU tensors and a stand-in for CUDA's streams and events."""

import contextlib
import gc
import math
import threading
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch

from lbsummary import SummaryWarning
from lbsummary._kernels import backlog, choice, resolved, streams, together
from lbsummary._kernels.norms import fetched, norms_of
from lbsummary._kernels.screen import Screen
from lbsummary._kernels.torch import TorchKernel, hold
from lbsummary._stats import Need
from lbsummary.torch import watch


class FakeCuda:
    """Streams are names. No event passes until it is waited for, or until `is_idle` is set."""

    def __init__(self):
        self.log, self.events = [], []
        self.is_capturing = self.is_idle = self.has_failed = False
        self._thread = threading.local()

    def current_stream(self, _device=None):
        return getattr(self._thread, "stream", "default")

    @contextlib.contextmanager
    def stream(self, name):
        before, self._thread.stream = self.current_stream(), name
        try:
            yield
        finally:
            self._thread.stream = before

    def device(self, _device):
        return contextlib.nullcontext()

    def is_current_stream_capturing(self):
        return self.is_capturing

    def wait(self, place):
        if self.has_failed:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self.log.append(("wait", *place))

    def Stream(self, _device, priority):
        return "side"

    def Event(self, blocking):
        event = SimpleNamespace(query=lambda: self.is_idle)

        def record(stream):
            place = (stream, self.events.count(stream))
            self.events.append(stream)
            event.synchronize = lambda: self.wait(place)

        event.record = record
        return event


@pytest.fixture
def cuda(monkeypatch, accelerator):
    fake = FakeCuda()
    monkeypatch.setattr(streams, "has_streams", lambda _: True)
    monkeypatch.setattr(streams, "_side_queue", streams._side_queue.__wrapped__)
    monkeypatch.setattr(streams, "_waiting_on", {})
    monkeypatch.setattr(backlog, "_generations", deque([[]]))
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)

    def cat(parts):
        fake.log.append(("join", fake.current_stream(), len(parts)))
        return torch.cat(parts)

    def empty(*shape, pin_memory, **options):
        return torch.empty(*shape, **options)

    known = {"uint8": torch.uint8, "strided": torch.strided}
    monkeypatch.setattr(streams, "torch", SimpleNamespace(cuda=fake, cat=cat, empty=empty, **known))
    return fake


@pytest.fixture
def interpreted():
    launch = pytest.importorskip("lbsummary._kernels.triton.launch")
    if not launch.INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")
    return choice._load.__wrapped__("triton")


def test_the_first_fetch_waits_for_each_streams_last_event_and_copies_once(cuda):
    tensors = [torch.tensor([True, False, True]), torch.tensor(2.5).double(), torch.arange(6).view(2, 3).T.bfloat16()]
    held = [hold(tensor) for tensor in tensors[:2]]
    with cuda.stream("other"):
        held.append(hold(tensors[2]))
    assert cuda.log == []
    thread = threading.Thread(target=held[0].fetch)
    thread.start()
    thread.join()
    for later, tensor in zip(held * 2, tensors * 2, strict=True):
        assert torch.equal(later.fetch(), tensor) and later.fetch().data_ptr() % tensor.element_size() == 0
    assert cuda.log == [("wait", "default", 1), ("wait", "other", 0), ("join", "side", 3), ("wait", "side", 0)]


def test_each_step_makes_one_copy_and_no_call_waits(cuda, summary, written):
    for step in range(5):
        summary.reduce_stats("weights", torch.arange(9.0) * step, step)
        summary.reduce_scalar("loss", torch.tensor(step / 2), step)
    assert [entry[:2] for entry in cuda.log] == [("join", "default")] * 5
    assert [value for _, value in written().series("weights/max")] == [0, 8, 16, 24, 32]


@pytest.mark.guarded
def test_an_error_of_the_device_costs_only_what_had_not_arrived(cuda, summary, written):
    for step, value in enumerate([1, 2, math.inf, 4]):
        summary.reduce_scalar("loss", torch.tensor(float(value)), step)
    summary.reduce_scalar("late", torch.tensor(5.0), 3)
    cuda.has_failed = True
    with pytest.warns(SummaryWarning) as caught:
        log = written()
    assert log.series("loss")[:3] == [(0, 1), (1, 2), (2, math.inf)] and "late" not in log.tags
    assert any("'late' could not be fetched" in str(warning.message) for warning in caught)


def test_a_result_that_is_dropped_frees_its_memory(cuda):
    kept, dropped = hold(torch.ones(3)), hold(torch.ones(3))
    content = weakref.ref(streams._waiting_on[torch.device("cpu")].results[1]().content)
    gc.disable()
    try:
        del dropped
        assert content() is None
    finally:
        gc.enable()
    assert kept.fetch().tolist() == [1, 1, 1] and ("join", "side", 1) in cuda.log


def test_an_interrupted_copy_loses_nothing(cuda, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    held = [hold(torch.tensor(number)) for number in range(3)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(streams, "joined_on_host", interrupt)
        held[0].fetch()
    assert [later.fetch().item() for later in held] == [0, 1, 2]


def test_recording_goes_on_while_a_fetch_waits(cuda, monkeypatch):
    first, meanwhile, join = hold(torch.tensor(1)), [], streams.joined_on_host

    def record_and_join(*given):
        thread = threading.Thread(target=lambda: meanwhile.append(hold(torch.tensor(2))), daemon=True)
        thread.start()
        thread.join(30)
        return join(*given)

    monkeypatch.setattr(streams, "joined_on_host", record_and_join)
    assert first.fetch().item() == 1 and meanwhile[0].fetch().item() == 2


def test_graph_capture_is_refused(cuda, summary):
    cuda.is_capturing = True
    for call in (summary.reduce_stats, summary.reduce_scalar):
        with pytest.raises(ValueError, match=r"tag 'x': .* during CUDA graph capture"):
            call("x", torch.ones(1), 0)
    for count in (1, 2):
        with pytest.raises(ValueError, match="graph capture"):
            Screen().add([torch.ones(3)] * count, 0)
    assert cuda.events == []


def test_norms_queue_nothing_during_a_graph_capture(cuda, monkeypatch):
    earlier, cuda.is_capturing = norms_of([torch.ones(3)]), True
    for name in ("_foreach_norm", "stack"):
        monkeypatch.setattr(torch, name, lambda *_, **__: pytest.fail("it would be captured"))
    with pytest.raises(ValueError, match="graph capture"):
        norms_of([torch.ones(3)])
    with pytest.raises(ValueError, match="graph capture"):
        fetched(earlier)


def test_only_the_calling_thread_touches_apples_gpu():
    threads = []

    class OnMps(torch.Tensor):
        is_mps, is_cpu, device = True, False, torch.device("mps")

        def cpu(self):
            threads.append(threading.current_thread())
            return self.as_subclass(torch.Tensor).clone()

    held, found = hold(torch.ones(2).as_subclass(OnMps)), []
    thread = threading.Thread(target=lambda: found.extend(held.fetch().tolist()))
    thread.start()
    thread.join()
    assert found == [1, 1] and threads == [threading.current_thread()]


def test_old_histograms_leave_the_device_with_no_wait_for_recent_work(cuda, monkeypatch):
    monkeypatch.setattr(backlog, "_GENERATION", 2)
    measured = [TorchKernel().measure(torch.full((3,), float(value)), Need.HISTOGRAM) for value in range(7)]
    first_two, each = together(measured[:2]), measured[0].size
    assert first_two.size == 2 * each and not any(entry[0] == "wait" for entry in cuda.log)
    measured.append(TorchKernel().measure(torch.full((3,), 7.0), Need.HISTOGRAM))
    assert first_two.size == 0 and together(measured).size == 6 * each
    assert [entry for entry in cuda.log if entry[0] == "wait"] == [("wait", "default", 2)]  # The first copy's event.
    assert [later.fetch().moments.total() for later in measured] == [3 * value for value in range(8)]
    assert measured[0].fetch().histogram.counts.tolist() == [3]


@pytest.mark.parametrize(("layers", "micro_batches"), [(1, 60), (40, 1)])
def test_a_step_may_have_more_histograms_than_fit_the_limit(cuda, monkeypatch, summary, written, layers, micro_batches):
    monkeypatch.setattr(backlog, "_GENERATION", 2)
    monkeypatch.setattr("lbsummary._flushing.pending.MOST_BYTES", 2**20)  # 31 of them.
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layers)))
    with watch(model, summary, every=1) as watcher, watcher.step(0):
        for _ in range(micro_batches):
            model(torch.ones(2)).sum().backward()
    log = written()
    assert log.histogram("activations/0/histogram").num == 2 * micro_batches
    assert log.histogram(f"gradients/{layers - 1}.weight/histogram").num == 4


def test_a_refusal_is_no_fault_of_the_triton_kernel(cuda, interpreted):
    cuda.is_capturing = True
    with pytest.raises(ValueError, match="graph capture"):
        interpreted.measure(torch.ones(9000), Need.MOMENTS)
    assert cuda.events == [] and not interpreted._verdicts


def test_a_screen_gathers_on_the_streams_that_computed(cuda):
    screen = Screen()
    screen.add([torch.tensor([-math.inf])], 0)
    with cuda.stream("backward"):
        screen.add([torch.tensor([math.nan])], 1)
    with cuda.stream("third"):
        flagged = screen.take()
    assert cuda.events == ["default", "backward"] and resolved(flagged) == {0: True, 1: False}


def test_the_portable_kernel_measures_until_the_trial_has_passed(cuda, interpreted, monkeypatch):
    def unlogged(expected):
        """The sample's expected result is computed on the CPU, which here passes for the GPU."""
        with monkeypatch.context() as patch:
            patch.setattr(cuda, "log", [])
            return resolved(expected)

    portable, tensor = [], torch.arange(9000.0).half()
    monkeypatch.setattr(interpreted._portable, "measure", lambda *given: portable.append(given))
    monkeypatch.setattr("lbsummary._kernels.triton.kernel.resolved", unlogged)
    for _ in range(2):
        interpreted.measure(tensor, Need.MOMENTS)
    assert len(portable) == 2
    cuda.is_idle = True
    later = interpreted.measure(tensor, Need.MOMENTS)
    assert len(portable) == 2 and cuda.log == []
    assert later.fetch().moments.center == pytest.approx(
        resolved(TorchKernel().measure(tensor, Need.MOMENTS)).moments.center
    )


@pytest.mark.parametrize("need", [Need.MOMENTS, Need.HISTOGRAM])
def test_tensors_that_are_measured_together_share_one_event(cuda, interpreted, need):
    tensors, cuda.is_idle = [torch.full((size,), 2.0).half() for size in (9000, 3, 9001)], True
    interpreted.measure_each(tensors, need)
    cuda.events.clear()
    found = interpreted.measure_each(tensors, need)
    assert cuda.events == ["default"] and [later.fetch().moments.total() for later in found] == [18000, 6, 18002]


def test_two_streams_never_share_scratch_memory(cuda, interpreted):
    cuda.is_idle, used = True, []
    for name in ("default", "default", "other", "default"):
        with cuda.stream(name):
            interpreted.measure(torch.ones(9000).half(), Need.MOMENTS)
        used.append(interpreted._idle_scratch[torch.device("cpu")][1])
    assert used[0] is used[1] and used[2] is not used[1] and used[3] is not used[2]


def test_a_gpu_gets_triton_or_else_a_warning(monkeypatch):
    best_for = choice._best_for.__wrapped__
    monkeypatch.setattr(choice, "_load", lambda _: SimpleNamespace(device_type="cuda"))
    assert (best_for("cuda"), best_for("xpu")) == ("triton", "torch")
    monkeypatch.setattr(choice, "_load", lambda _: "ModuleNotFoundError: No module named 'triton'")
    with pytest.warns(SummaryWarning, match="No module named 'triton'"):
        assert best_for("cuda") == "torch"
