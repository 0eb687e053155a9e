"""The private names of torch and JAX are as we take them to be, and one that is gone costs only its feature."""

import math
import sys
from types import SimpleNamespace

import jax
import pytest
import torch
import torch.distributed._functional_collectives as collectives
from jax._src import distributed
from torch.distributed.tensor import DTensor

from lbsummary import Summary, SummaryWarning
from lbsummary._backends import as_array
from lbsummary._base import internals, launcher
from lbsummary._kernels.torch import Flaw, TorchKernel

TENSORS = [torch.tensor([1.0, value]) for value in (-2, -math.inf, math.inf, math.nan)]
FLAWS = [Flaw.NONE, Flaw.NEGATIVE_INF, Flaw.NAN_OR_INF, Flaw.NAN_OR_INF]


@pytest.fixture(autouse=True)
def no_warning_given_yet():
    internals._warn_once.cache_clear()


def test_the_multi_tensor_operations(monkeypatch):
    assert TorchKernel().screen(TENSORS).fetch() == FLAWS  # With no warning, which would be an error here.
    assert internals._warn_once.cache_info().currsize == 0
    monkeypatch.delattr(torch, "_foreach_max")
    with pytest.warns(SummaryWarning, match="_foreach_max") as caught:
        assert [TorchKernel().screen(TENSORS).fetch() for _ in range(2)] == [FLAWS] * 2
    assert len(caught) == 1


def test_the_result_of_a_collective(monkeypatch):
    pending = collectives.AsyncCollectiveTensor(torch.ones(2))
    pending.completed = True
    assert type(internals.awaited(pending)) is torch.Tensor and as_array(pending).data.tolist() == [1, 1]
    monkeypatch.setitem(sys.modules, collectives.__name__, SimpleNamespace())
    assert as_array(torch.ones(2)).data.tolist() == [1, 1]
    with pytest.raises(TypeError, match="does not give its values"):
        as_array(pending)


@pytest.mark.parametrize(("home", "other"), [("tensor", "_tensor"), ("_tensor", "tensor")])
def test_either_home_of_dtensor_is_enough(monkeypatch, home, other):
    monkeypatch.setitem(sys.modules, f"torch.distributed.{home}", SimpleNamespace(DTensor=DTensor))
    monkeypatch.setitem(sys.modules, f"torch.distributed.{other}", SimpleNamespace())
    assert internals.is_dtensor(torch.Tensor._make_wrapper_subclass(DTensor, (2,)))
    assert not internals.is_dtensor(torch.ones(2))


def test_the_local_part_of_a_dtensor():
    assert "_local_tensor" in DTensor.__slots__
    assert internals.local_part(SimpleNamespace(to_local=lambda: TENSORS[0])) is TENSORS[0]


def test_the_state_of_a_jax_job(monkeypatch):
    assert internals.jax_place() is None
    for name, value in (("client", object()), ("process_id", 2), ("num_processes", 3)):
        monkeypatch.setattr(distributed.global_state, name, value)  # Raises if there is no such field.
    assert jax.distributed.is_initialized() and launcher.place_in_job() == (2, 3)


def test_without_that_state_only_a_jax_job_is_warned(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, distributed.__name__, SimpleNamespace(global_state=object()))
    assert launcher.place_in_job() == (0, 1) and internals._warn_once.cache_info().currsize == 0
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    with pytest.warns(SummaryWarning, match="JAX") as caught:
        Summary(tmp_path).close()
        assert launcher.place_in_job() == (0, 1)
    assert len(caught) == 1
