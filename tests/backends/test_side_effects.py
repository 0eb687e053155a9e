"""Recording changes nothing in a tensor, and torch's settings change nothing in a record."""

import contextlib
import warnings

import numpy as np
import pytest
import torch

from lbsummary import DummySummary, Summary, SummaryWarning
from lbsummary.debug import TensorInspector
from reading import Log, assert_histogram, assert_stats

USES = {
    "stats": lambda summary, t: summary.reduce_stats("t", t, 0),
    "list": lambda summary, t: summary.reduce_stats("t", [[t], [t]], 0),
    "scalar": lambda summary, t: summary.reduce_scalar("t", t[0], 0),
    "scalar in a list": lambda summary, t: summary.sum_reduce_scalar("t", [t[0]], 0),
    "step": lambda summary, t: summary.reduce_mean("t", 1.0, t[1].int() if t.dtype == torch.bool else t[1]),
    "weight": lambda summary, t: summary.reduce_mean("t", 1.0, 0, weight=t[1]),
    "image": lambda summary, t: summary.reduce_image("t", t.view(2, 2), 0, value_range=t[:2]),
    "images": lambda summary, t: summary.reduce_image("t", [t.view(2, 2)] * 2, 0, layout="NHW"),
    "planes": lambda summary, t: summary.report_image("t", "png", t, (1, 2, 2), 0),
    "inspector": lambda _, t: TensorInspector(t).to_string(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_a_tensor_can_still_be_resized(tmp_path, dtype, anywhere):
    for name, use in USES.items():
        tensor = torch.arange(4).to(dtype)
        with Summary(tmp_path / name) as summary:
            use(summary, tensor)
            assert len(tensor.resize_(100_000)) == 100_000 and tensor.untyped_storage().resizable(), name


def test_an_inspector_follows_a_tensor_that_moves_and_refuses_a_freed_one(summary):
    tensor = torch.zeros(3)
    inspector = TensorInspector(tensor)
    tensor.resize_(100_000).fill_(7)
    assert inspector.check_value(lambda values: values == 7).tolist() == [[0], [1], [2]]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="storage"):
        inspector.to_string()
    with pytest.raises(ValueError, match="freed"):
        summary.reduce_mean("freed", tensor, 0)


def test_a_list_of_tensors_is_measured_like_their_stack(summary, written):
    rows = [torch.arange(3.0, requires_grad=True), torch.ones(3, dtype=torch.bfloat16), [4, 5, 6]]
    summary.reduce_stats("rows", rows, 0)
    with pytest.raises(ValueError, match="ragged"):
        summary.reduce_stats("ragged", [torch.ones(2), torch.ones(3)], 0)
    assert_stats(written(), "rows", [0, 1, 2, 1, 1, 1, 4, 5, 6])


@contextlib.contextmanager
def flushing_subnormals():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor always keeps subnormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.filterwarnings("ignore:.*float32 cannot hold")
@pytest.mark.parametrize("size", [100, 100_000])
@pytest.mark.parametrize(("dtype", "tiny"), [(np.float64, 1e-310), (np.float32, 1e-40)])
def test_subnormals_count_where_torch_flushes_them(tmp_path, kernel, anywhere, size, dtype, tiny):
    values = np.random.default_rng(0).standard_normal(size).astype(dtype)
    values[::2] *= tiny
    values[::10] = 0
    with flushing_subnormals(), Summary(tmp_path) as summary:
        for part in torch.from_numpy(values).chunk(2):
            summary.reduce_stats("t", part, 0)
        summary.flush()
        assert torch.tensor(values[2]) * 1 == 0  # The user's setting stands.
    assert_histogram(Log(tmp_path).histogram("t/histogram"), values)
    assert_stats(Log(tmp_path), "t", values)


def test_a_value_too_small_for_float32_draws_the_warning_of_one_too_large(summary, written):
    summary.reduce_mean("small", [1e-50], 0)
    summary.reduce_mean("subnormal", [1e-44], 0)
    summary.reduce_mean("zero", [0.0], 0)
    with pytest.warns(
        SummaryWarning, match="^'small' reaches 1e-50 at step 0, which TensorBoard's float32 cannot hold$"
    ):
        assert written().scalar("small") == 0


def test_a_flush_warns_once_of_all_its_nonfinite_tags(summary):
    for index in range(68):
        summary.reduce_mean(f"t{index}", [np.nan], 0)
    with pytest.warns(SummaryWarning, match="(?s)'t0' holds 1 NaN.*64 more tags") as caught:
        summary.flush()
    assert len(caught) == 1


def test_a_call_in_compiled_code_breaks_the_graph_once(summary, written):
    torch.compiler.reset()
    graphs, dummy = [], DummySummary()

    def work(x, step, summary):
        summary.reduce_stats("a", x := x + 1, step)
        summary.reduce_scalar("b", (x := x * 2).sum(), step)
        summary.reduce_image("c", (x := x - 1).view(2, 2), step)
        summary.flush()
        return x.sin()

    compiled = torch.compile(work, backend=lambda graph, _: graphs.append(graph) or graph)
    counters = torch._dynamo.utils.counters
    counters.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for step in range(3):
            compiled(torch.arange(4.0), torch.tensor(step), summary)
    assert sum(counters["graph_break"].values()) <= 4 and len(graphs) == 4
    assert written().series("b") == [(step, 20) for step in range(3)]
    torch.compiler.reset()
    torch.compile(work, backend="eager", fullgraph=True)(torch.ones(4), 0, dummy)
