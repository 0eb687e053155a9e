"""What only a real GPU can show. `make test-gpu` runs these."""

import os

import pytest
import torch

from launching import JOBS, run
from lbsummary._backends import measure, shards_of
from lbsummary._stats import Need
from reading import Log

pytestmark = pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "0", reason="needs a GPU: make test-gpu")


def proven(tensor):
    """The tensor, once its variant has passed its trial, so that the Triton kernel takes it."""
    for _ in range(2):
        measure(tensor[: 2**14], Need.HISTOGRAM)
    return tensor


def start(tensor):
    return shards_of(tensor)[0].measure(Need.HISTOGRAM)


def keep_busy():
    """An event that passes after about a second of work on the current stream."""
    torch.cuda._sleep(2 * 10**9)
    return torch.cuda.current_stream().record_event()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_more_than_2_to_the_31_elements(dtype):
    size = 2**31 + 12345
    if torch.cuda.mem_get_info()[0] < 1.2 * size * dtype.itemsize:
        pytest.skip("needs more GPU memory")
    tensor = proven(torch.full((size,), 1.5, dtype=dtype, device="cuda"))
    tensor[-1] = -3
    moments, histogram = measure(tensor, Need.HISTOGRAM)
    assert (moments.finite, moments.least, histogram.counts.tolist()) == (size, -3, [1, size - 1])


def test_neither_recording_nor_fetching_waits_for_later_work():
    tensor = proven(torch.ones(2**20, device="cuda"))
    [later.fetch() for later in (start(tensor), start(tensor))]  # Allocating memory for the first time may wait.
    before = keep_busy()
    later = start(tensor)
    assert not before.query()
    after = keep_busy()
    assert later.fetch().moments.center == 1 and not after.query()


def test_each_stream_measures_what_it_has_written():
    tensors, results = [proven(torch.zeros(2**22, device="cuda")) for _ in range(3)], []
    torch.cuda.synchronize()
    for number, tensor in enumerate(tensors, 1):
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()
            results.append(start(tensor.fill_(number)))
            tensor.zero_()
    assert [later.fetch().moments.center for later in results] == [1, 2, 3]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device():
    tensor = proven(torch.arange(2.0**20, device="cuda:1"))
    assert measure(tensor, Need.HISTOGRAM).moments.greatest == 2**20 - 1 and torch.cuda.current_device() == 0


def test_a_refusal_leaves_the_capture_whole(summary):
    tensor, graph = torch.zeros(2**20, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor += 1
        with pytest.raises(ValueError, match="graph capture"):
            summary.reduce_stats("x", tensor, 0)
    graph.replay()
    assert measure(tensor, Need.MOMENTS).moments.center == 1


def test_beside_nccl(tmp_path):
    ranks = min(torch.cuda.device_count(), 2)
    finished = run(tmp_path, JOBS / "beside_collectives.py", launcher="torchrun", ranks=ranks)
    assert "SummaryWarning" not in finished.err
    assert Log(tmp_path / "log").series("summed/mean") == [(step, (step + 1) * ranks) for step in range(3)]
