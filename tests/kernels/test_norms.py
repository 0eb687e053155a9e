"""Norms on the host, and the reads that the vital signs, `find_nan` and a full record share."""

import math

import pytest
import torch

from lbsummary._kernels import norms
from lbsummary._kernels.norms import norms_of, quick_norm, shared_reads
from lbsummary.torch import watch


@pytest.fixture
def reads(monkeypatch):
    """The addresses that the compiled loop has read."""
    monkeypatch.setenv("LBSUMMARY_KERNEL", "numba")
    loop, addresses = norms.squares_loop(), []
    monkeypatch.setattr(norms, "squares_loop", lambda: lambda *span: addresses.append(span[0]) or loop(*span))
    return addresses


@pytest.mark.parametrize("scale", [1, 1e-42, 5e37])
def test_a_norm_is_exact_at_any_scale_length_and_stride(kernel, scale):
    base = torch.rand(999, generator=torch.Generator().manual_seed(0)) * scale
    tensors = [base, base[1:16], base[3:35], base[5], base[::2], base[:0], base[0].expand(40), base.double()]
    assert norms_of(tensors, exact=True) == pytest.approx([one.double().norm().item() for one in tensors], 1e-6, 0)


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
def test_no_element_escapes_the_compiled_loop(reads, odd):
    for place in range(37):
        tensor = torch.ones(39).index_fill(0, torch.tensor([0, place + 1, 38]), odd)[1:38]
        assert not math.isfinite(quick_norm(tensor)) and quick_norm(tensor[place + 1 :]) in (None, (36 - place) ** 0.5)


def test_memory_that_is_not_there_is_not_read(reads):
    freed = torch.ones(99)[9:]
    freed.untyped_storage().resize_(0)
    others = [torch.ones(9, device="meta"), torch.ones(9).to_sparse(), torch.nested.as_nested_tensor(torch.ones(2, 2))]
    assert [quick_norm(tensor) for tensor in (freed, *others)] == [None] * 4
    torch.vmap(lambda row: row + (quick_norm(row) or 0))(torch.ones(2, 9))
    assert reads == []


def test_a_read_is_shared_only_inside_the_block(reads):
    tensor = torch.ones(4)
    with shared_reads:
        assert [quick_norm(tensor), quick_norm(tensor.detach()), quick_norm(tensor[:1])] == [2, 2, 1] and len(
            reads
        ) == 2
    tensor.data.mul_(2)
    assert quick_norm(tensor) == 4 and not shared_reads.norms


@pytest.mark.parametrize(("options", "count"), [({"find_nan": True, "gradients": False}, 1), ({}, 0)])
def test_the_vital_signs_read_no_gradient_that_another_has_just_read(reads, summary, written, options, count):
    model = torch.nn.Linear(3, 2, bias=False)
    with watch(model, summary, every=1, **options) as watcher, watcher.step(0):
        model(torch.ones(3)).sum().backward()
        reads.clear()
    assert reads.count(model.weight.grad.data_ptr()) == count
    assert written().scalar("vitals/gradient_2norm") == pytest.approx(6**0.5)
