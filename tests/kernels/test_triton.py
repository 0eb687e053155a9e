"""The Triton kernel against the host's: under the interpreter, or with `make test-gpu` on a GPU."""

import contextlib
import math
import warnings

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lbsummary import SummaryError, SummaryWarning
from lbsummary._backends import measure
from lbsummary._kernels import choice, resolved
from lbsummary._kernels.screen import Screen
from lbsummary._kernels.torch import TorchKernel
from lbsummary._stats import Need
from lbsummary._stats.keys import bins_of
from lbsummary.torch import watch

pytest.importorskip("triton")

from lbsummary._kernels.triton import TritonKernel, launch, reading, tables
from lbsummary._kernels.triton import kernel as deciding

DEVICE = torch.device("cpu") if launch.INTERPRETED else torch.device("cuda", 0)
SIZE = 20_011 if launch.INTERPRETED else 5_000_011
NARROW = sorted(launch.TYPES - {torch.float32}, key=str)
scratch = launch.Scratch(DEVICE)


def neighbours(count, start=1.0, gap=1):
    """Distinct float32 values, `gap` bit patterns apart."""
    return (np.float32(start).view(np.int32) + gap * np.arange(count, dtype=np.int32)).view(np.float32)


# How to draw each kind of float32 data, and the most passes that it may take.
KINDS = {
    "bell": (lambda rng, n: rng.normal(0, 0.02, max(n, 50_000)), 1),
    "narrow": (lambda rng, n: rng.normal(1, 1e-3, n), 2),
    "relu": (lambda rng, n: np.maximum(rng.normal(0, 50, n), 0), 2),
    "far": (lambda rng, n: -(2.0**23) - rng.integers(0, 3, n), 2),
    "subnormal": (lambda rng, n: rng.normal(0, 1e-40, n), 2),
    "huge": (lambda rng, n: rng.uniform(-1, 1, n) * 3.4e38, 2),
    "odd": (lambda rng, n: rng.choice([0.37, -0.0, 0.0, 1e-45, np.nan, np.inf, -np.inf], n), 2),
    "no finite": (lambda rng, n: rng.choice([np.nan, -np.inf], n), 1),
    "zeros": (lambda rng, n: np.zeros(n), 1),
    "clusters": (lambda rng, n: rng.choice((neighbours(900, gap=2**16)[:, None] * neighbours(9)).ravel(), n), 3),
    "2048 values": (lambda rng, n: np.resize(neighbours(2048, gap=2**16 + 1), n), 3),
    "2048 and zero": (lambda rng, n: np.resize([0, *neighbours(2048, gap=2**16 + 1)], n), 1),
    "2049 neighbours": (lambda rng, n: np.resize(neighbours(2049, -3), n), 2),
}


def bell(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype).to(DEVICE)


def launched(tensor, counting=True):
    with np.errstate(all="ignore"):
        result = launch.start_measuring(tensor, counting, scratch)
    return launch.measurement_of(result.cpu().numpy(), tensor.dtype, tensor.numel())


def passes():
    """Over the last tensor. A pass that runs leaves counts in its level."""
    fine = scratch.counts[-2 * tables.FINE_SLOTS.value :].view(2, -1)
    return 1 + int(fine.any(1).sum())


def assert_as_on_the_host(found, tensor, need=Need.HISTOGRAM):
    values = tensor.cpu().float().numpy()
    (mine, histogram), (theirs, expected) = found, measure(values, need)
    for field in ("finite", "least", "greatest", "nans", "positive_infs", "negative_infs", "zeros"):
        assert getattr(mine, field) == getattr(theirs, field), field
    assert abs(mine.center - theirs.center) <= 1e-10 * theirs.root_mean_square
    assert mine.spread == pytest.approx(theirs.spread, rel=1e-9, abs=0)
    if need == Need.HISTOGRAM:
        assert histogram.shift == expected.shift
        assert np.array_equal(histogram.bins, expected.bins) and np.array_equal(histogram.counts, expected.counts)


@pytest.mark.parametrize("kind", KINDS)
def test_float32(kind):
    draw, most_passes = KINDS[kind]
    tensor = torch.from_numpy(draw(np.random.default_rng(0), SIZE).astype(np.float32)).to(DEVICE)
    assert_as_on_the_host(launched(tensor), tensor)
    assert passes() <= most_passes


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_bit_pattern_of_a_narrow_type(dtype):
    patterns = torch.arange(256**dtype.itemsize + 77).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    tensor = patterns.to(DEVICE).view(dtype)
    assert_as_on_the_host(launched(tensor), tensor)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_subnormals_of_a_16_bit_type_keep_their_own_bins(dtype):
    tensor = torch.arange(1500, dtype=torch.int16, device=DEVICE).view(dtype)
    assert_as_on_the_host(found := launched(tensor), tensor)
    assert found.histogram.shift == 0


def test_the_tiles_and_chunks_of_a_gpu(monkeypatch):
    monkeypatch.setattr(launch, "GEOMETRY", launch.ON_GPU)
    tensor = bell(9001, dtype=torch.float16)
    assert_as_on_the_host(launched(tensor), tensor)


VIEWS = {
    "transposed": lambda base: base.permute(2, 0, 1),
    "unaligned": lambda base: base.view(-1)[1:],
    "every other": lambda base: base[:, :, ::2],
    "three axes": lambda base: base[1::2, :19, 3:].transpose(0, 1),
    "one column": lambda base: base[:, 5:6, 7],
    "expanded": lambda base: base[0, :, :1].expand(3, 32, 50),
    "one element": lambda base: base[0, 0, 0].expand(70, 70),
    "overlapping": lambda base: base.view(-1)[:900].unfold(0, 8, 2),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_strides(dtype, view):
    tensor = VIEWS[view](bell(10, 32, 48, dtype=dtype))
    need = Need.HISTOGRAM if view == "three axes" else Need.MOMENTS
    assert_as_on_the_host(launched(tensor, need == Need.HISTOGRAM), tensor, need)


def test_places_past_32_bits():
    """Memory that is never touched costs the host nothing."""
    base = torch.empty(2**32 + 8192, dtype=torch.float16, device=DEVICE)
    tensor = base.as_strided((3, 8192), (2**31, 1)).copy_(bell(3, 8192))
    assert_as_on_the_host(launched(tensor, False), tensor, Need.MOMENTS)
    # The same three tiles, as a single program's share of the whole.
    options = {"STORED": "float16", "GAPS": False, "SUMMING": True, "COUNTING": False, "TILE": 8192, "GROUP": 8}
    source = (base.data_ptr(), 0, len(base), 1, 1, 0, 0, 0, 2**31 // 8192)
    places = (None, scratch.state, scratch.counts, scratch.partials)
    reading.sweep[(1,)](*source, *places, MANTISSA=0, LEAST_EXPONENT=0, **options, **launch.OPTIONS)
    share = launch.measurement_of(scratch.partials[:10].cpu().numpy(), base.dtype, tensor.numel())
    assert_as_on_the_host(share, tensor, Need.MOMENTS)


def test_counts_pass_32_bits_and_a_wrong_total_is_an_error(monkeypatch):
    monkeypatch.setattr(scratch, "first_level", scratch.state)  # So the counts that are planted here stay.
    tensor = torch.tensor([1.5, -2.0, 1.5], dtype=torch.bfloat16, device=DEVICE)
    scratch.counts.zero_()[: 2 * tables.COARSE_SLOTS.value].view(2, -1)[:, 5] = 2**32
    with pytest.raises(SummaryError, match=f"counted {2**33 + 3} of a tensor's 3 elements"):
        launched(tensor)


@pytest.mark.parametrize(("kind", "passes_before"), [("narrow", 1), ("clusters", 1), ("clusters", 2)])
@pytest.mark.parametrize("later", [0.0, math.nan, 1e30])
def test_a_tensor_that_changes_between_passes_keeps_coarser_bins(monkeypatch, kind, passes_before, later):
    values = KINDS[kind][0](np.random.default_rng(0), SIZE).astype(np.float32)
    tensor, run, seen = torch.tensor(values, device=DEVICE), type(reading.sweep).run, []

    def change_and_run(program, *arguments, **options):
        if seen.count("survey") == passes_before:
            tensor[::3] = later
        seen.append(program.fn.__name__)
        run(program, *arguments, **options)

    monkeypatch.setattr(type(reading.sweep), "run", change_and_run)
    moments, histogram = launched(tensor)
    bins, counts = np.unique(bins_of(values, histogram.shift), return_counts=True)
    assert moments.finite == SIZE and np.array_equal(histogram.bins, bins) and np.array_equal(histogram.counts, counts)


def test_the_trial_for_float32_ends_at_each_level():
    reached = []
    for sample in deciding._samples(torch.float32):
        launched(sample.to(DEVICE))
        reached.append(passes())
    assert sorted(reached) == [1, 2, 3]


class Launches(TorchDispatchMode):
    """The names of the Triton programs that run, and of torch's operations that would launch something."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names, self._in_program = [], False
        run = type(reading.sweep).run

        def counted(program, *arguments, **options):
            self.names.append(program.fn.__name__)
            self._in_program = True
            run(program, *arguments, **options)
            self._in_program = False

        monkeypatch.setattr(type(reading.sweep), "run", counted)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        if not (self._in_program or operation.is_view or name in ("empty", "_pin_memory", "is_pinned")):
            self.names.append(name)
        return operation(*arguments, **options or {})


@contextlib.contextmanager
def no_waiting():
    with contextlib.ExitStack() as stack:
        if DEVICE.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def twice(work):
    """The first call starts a variant's trial, and the second finds its outcome."""
    with no_waiting():
        first = work()
    resolved(first)
    with no_waiting():
        return work()


@pytest.fixture
def fresh(monkeypatch):
    """The kernel that all tensors get, before its first trial."""
    kernel, load = TritonKernel(), choice._load
    monkeypatch.setenv("LBSUMMARY_KERNEL", "triton")
    monkeypatch.setattr(choice, "_load", lambda name: kernel if name == "triton" else load(name))
    return kernel


@pytest.mark.parametrize(
    ("dtype", "size", "need", "count"),
    [
        (torch.float32, SIZE, Need.HISTOGRAM, 8),
        (torch.float32, SIZE, Need.MOMENTS, 2),
        (torch.bfloat16, SIZE, Need.HISTOGRAM, 4),
        (torch.float8_e5m2, SIZE, Need.HISTOGRAM, 4),
        (torch.bfloat16, deciding.SMALL, Need.HISTOGRAM, 1),
        (torch.int32, 5, Need.HISTOGRAM, 1),
    ],
    ids=str,
)
def test_few_launches_and_one_scratch(fresh, monkeypatch, dtype, size, need, count):
    tensor = bell(size, 2, dtype=dtype)[:, 0]
    expected = tensor.clone()
    with torch.inference_mode():
        twice(lambda: fresh.measure(tensor, need))
    monkeypatch.setattr(deciding, "Scratch", None)
    with no_waiting(), Launches(monkeypatch) as launches:
        later = fresh.measure(tensor, need)
    tensor.zero_()
    assert len(launches.names) == count and later.size < 34_000
    assert_as_on_the_host(later.fetch(), expected, need)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_many_tensors_take_two_launches(fresh, monkeypatch, dtype):
    sizes = [1, 3, SIZE * 4, 5, 8192, 8193, *range(1, 9)]
    values = bell(sum(sizes)) * 3 + 1
    values[4], values[-1], values[-9] = math.nan, math.inf, 0
    tensors = list(values.to(dtype).split(sizes))
    tensors[4] = tensors[4].view(64, 128).T
    twice(lambda: fresh.measure_each(tensors[:2], Need.MOMENTS)[0])
    with no_waiting(), Launches(monkeypatch) as launches:
        found = fresh.measure_each(tensors, Need.MOMENTS)
    assert [name for name in launches.names if name != "_to_copy"] == ["sweep_each", "finish_each"]
    for later, tensor in zip(found, tensors, strict=True):
        assert_as_on_the_host(later.fetch(), tensor, Need.MOMENTS)


@pytest.mark.parametrize("need", [Need.MOMENTS, Need.HISTOGRAM])
def test_tensors_of_any_layout_are_measured_together(fresh, need):
    base = bell(12, 12, 12, 12, dtype=torch.bfloat16)
    tensors = [base[1:, 1:, 1:, 1:], base[0], base[:0], base[:, 1:], base[:, 0, 0, 0], base]
    for later, tensor in zip(fresh.measure_each(tensors, need), tensors, strict=True):
        assert_as_on_the_host(resolved(later), tensor, need)


def test_the_scratch_memory_is_bounded():
    parts = [part.untyped_storage() for part in vars(scratch).values() if isinstance(part, torch.Tensor)]
    storages = {part.data_ptr(): part.nbytes() for part in parts}
    assert sum(storages.values()) < 16 * 2**20


def test_through_a_summary(fresh, summary, written):
    tensors = {"large": bell(SIZE, dtype=torch.float16), "small": bell(9), "wide": bell(9001, dtype=torch.float64)}
    with no_waiting():
        for name, tensor in (*tensors.items(), ("empty", tensors["small"][:0])):
            summary.reduce_stats(name, tensor, 0)
        summary.flush()
    log = written()
    for name, tensor in tensors.items():
        assert log.series(f"{name}/stdev")[0][1] == pytest.approx(tensor.double().std().item(), rel=1e-6)
        assert log.histogram(f"{name}/histogram").num == len(tensor)


def test_the_launches_for_weights_and_gradients_do_not_grow_with_the_layers(fresh, monkeypatch, summary, written):
    def launches_for(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(layers))).to(DEVICE, torch.bfloat16)
        options = {"every": 1, "stats": "rms", "activations": False, "spikes": False, "prefix": f"{layers}/"}
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        with watch(model, summary, **options) as watcher, monkeypatch.context() as patch:
            for step in range(2):  # The first has the trial.
                launches = Launches(patch)  # Not entered, so it sees only the Triton programs.
                with watcher.step(step):
                    model(bell(2, 3, dtype=torch.bfloat16)).sum().backward()
                optimizer.step()
                summary.flush()
        return launches.names, model[-1].weight.grad.double().square().mean().sqrt().item()

    (few, _), (many, rms) = launches_for(1), launches_for(3)
    assert few == many == ["sweep_each", "finish_each"] * 2
    assert written().series("3/gradients/2.weight/rms")[-1][1] == pytest.approx(rms)


def miscode(monkeypatch):
    monkeypatch.setattr(tables.Coding, "values", lambda self, codes: codes.astype(np.float64))


def fail_to_compile(monkeypatch):
    def run(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(type(reading.sweep), "run", run)


@pytest.mark.parametrize(("fault", "cause"), [(miscode, "sample is wrong"), (fail_to_compile, "C compiler")])
def test_a_fault_falls_back_with_one_warning(fresh, monkeypatch, fault, cause):
    fault(monkeypatch)
    tensor = bell(SIZE, dtype=torch.bfloat16)
    with pytest.warns(SummaryWarning, match=cause) as caught:
        found = [resolved(fresh.measure(tensor, Need.HISTOGRAM)) for _ in range(3)]
        assert fresh.screen([tensor, tensor / 0]).fetch() == [0, 2]
    assert len(caught) == 1
    for measured in found:
        assert_as_on_the_host(measured, tensor)


def test_a_variant_that_fails_leaves_the_others_in_use(fresh, monkeypatch):
    tensors, tries = [bell(SIZE, dtype=torch.float16)] * 2, []
    monkeypatch.setattr(deciding, "start_measuring_each", lambda *_: tries.append(1) or 1 / 0)
    with pytest.warns(SummaryWarning, match="on many tensors of torch.float16, ZeroDivisionError"):
        twice(lambda: fresh.measure_each(tensors, Need.MOMENTS)[0])
    with Launches(monkeypatch) as launches:
        found = fresh.measure_each(tensors, Need.MOMENTS)
    assert launches.names == ["sweep", "finish"] * 2 and len(tries) == 1
    assert_as_on_the_host(found[1].fetch(), tensors[1], Need.MOMENTS)


def test_warnings_as_errors_lose_no_record(fresh, monkeypatch, capsys):
    fail_to_compile(monkeypatch)
    tensor = bell(SIZE)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_as_on_the_host(measure(tensor, Need.HISTOGRAM), tensor)
    assert "SummaryWarning: the Triton kernel cannot be used" in capsys.readouterr().err


def test_forcing_it_on_the_cpu_needs_the_interpreter(fresh):
    fresh.device_type = "cuda"
    with pytest.raises(SummaryError, match="TRITON_INTERPRET=1"):
        measure(torch.ones(3), Need.RANGE)


@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_many_tensors_are_screened_in_a_few_launches(fresh, monkeypatch, dtype, name):
    monkeypatch.setenv("LBSUMMARY_KERNEL", name)
    # Views of one buffer start at any address, and have NaN on both sides.
    sizes = [1, 3, 70_000, 5, 2**16, 2**16 + 1, 7, 140_001, 2]
    buffer = torch.full((sum(sizes) + len(sizes),), math.nan, dtype=dtype, device=DEVICE)
    tensors = [part[1:].fill_(-torch.finfo(dtype).max) for part in buffer.split([size + 1 for size in sizes])]
    tensors[0][0], tensors[2][-1], tensors[4][0], tensors[5][-1] = -math.inf, math.nan, math.inf, -math.inf
    tensors[7][3], tensors[7][2**16 + 9], tensors[7][-1] = -math.inf, -math.nan, -math.inf
    tensors[2] = tensors[2].view(700, 100).T
    screen = Screen()
    twice(lambda: screen.add(tensors[:2], 0) or screen.take())
    with no_waiting(), Launches(monkeypatch) as launches:
        screen.add(tensors, 10)
        flagged = screen.take()
    assert resolved(flagged) == {10: True, 12: False, 14: False, 15: True, 17: False}
    assert len(launches.names) <= 4 and ("sweep_each" in launches.names) == (name == "triton" and dtype.itemsize < 8)


def test_a_screen_takes_mixed_types_and_strides(fresh):
    tensors = [bell(9, 9, dtype=dtype) for dtype in (torch.float16, torch.float8_e5m2, torch.float32, torch.float16)]
    tensors[1][0, 0], tensors[2][0, 1], tensors[3][2, 2] = -math.inf, math.nan, math.inf
    screen = Screen()
    screen.add([*tensors, tensors[2][:, ::2], tensors[2][:, 1::2]], 0)
    assert resolved(screen.take()) == {1: True, 2: False, 3: False, 5: False}
    assert resolved(screen.take()) == {}


def test_a_screen_copies_no_tensor_and_stacks_each_type_apart(fresh):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            name = operation.overloadpacket.__name__
            assert name != "aminmax" or (arguments[0].is_contiguous() and arguments[0].numel() <= 9)
            assert name != "stack" or len({part.dtype for part in arguments[0]}) == 1
            return operation(*arguments, **options or {})

    row, screen = torch.tensor([1, -math.inf, 2, math.nan], device=DEVICE), Screen()
    with Sizes():
        for number, tensor in enumerate([row[1:3].expand(10**6, 2), row.half()[1::2], row[3].expand(99), row[::2]]):
            screen.add([tensor], number)
        assert resolved(screen.take()) == {0: True, 1: False, 2: False}


@pytest.mark.parametrize("base", [2**63 - 3, 2**64 - 9])
def test_the_portable_kernel_keeps_the_spread_of_uint64(base):
    steps = np.arange(700, dtype=np.uint64) % 7
    tensor = torch.from_numpy(steps + np.uint64(base)).to(DEVICE)
    moments = resolved(TorchKernel().measure(tensor, Need.MOMENTS)).moments
    assert moments.stdev() == pytest.approx(steps.std(ddof=1), rel=1e-9) and moments.center == pytest.approx(base)
