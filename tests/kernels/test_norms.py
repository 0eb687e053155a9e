"""Norms on the host, and the reads that the vital signs, `find_nan` and a full record share."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lbsummary._kernels import norms, resolved
from lbsummary._kernels.norms import fetched, norms_of, quick_norm, shared_reads
from lbsummary._kernels.numba import NumbaKernel
from lbsummary.torch import watch


@pytest.fixture
def reads(monkeypatch):
    """The addresses that the compiled loop has read."""
    monkeypatch.setenv("LBSUMMARY_KERNEL", "numba")
    sum_squares, addresses = NumbaKernel.sum_squares, []

    def noting(kernel, job, address, length):
        addresses.append(address)
        return sum_squares(kernel, job, address, length)

    monkeypatch.setattr(NumbaKernel, "sum_squares", noting)
    return addresses


class Operations(TorchDispatchMode):
    """Notes each operation that is not a view, with the tensors that it is given."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if not operation.is_view:
            given = arguments[0] if isinstance(arguments[0], list) else [arguments[0]]
            self.calls.append((operation.__name__, given))
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("scale", [1, 1e-42, 5e37])
def test_a_norm_is_exact_at_any_scale_length_and_stride(kernel, scale):
    base = torch.rand(999, generator=torch.Generator().manual_seed(0)) * scale
    tensors = [base, base[1:16], base[3:35], base[5], base[::2], base[:0], base[0].expand(40), base.double()]
    assert norms_of(tensors) == pytest.approx([one.double().norm().item() for one in tensors], 1e-6, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_compiled_loop_knows_each_value_of_a_narrow_type(reads, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    alone = torch.tensor([quick_norm(value) for value in values], dtype=torch.float64)
    torch.testing.assert_close(alone, values.double().abs(), rtol=0, atol=0, equal_nan=True)
    lines = values.view(-1, 64)
    in_lines = torch.tensor([quick_norm(line) for line in lines], dtype=torch.float64)
    torch.testing.assert_close(in_lines, lines.double().norm(dim=1), rtol=1e-14, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["numpy", "numba", "torch"])
def test_norms_of_mixed_tensors(monkeypatch, name):
    monkeypatch.setenv("LBSUMMARY_KERNEL", name)
    monkeypatch.setattr(norms, "_MOST_GATHERED", 9999)
    base = torch.randn(300, 400, generator=torch.Generator().manual_seed(0))
    tensors = [base.relu().to_sparse(), base * 0, base.bfloat16() * 1e30, base.bfloat16()[:, 1:] * 1e-30]
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64):
        typed = base.to(dtype)
        tensors += [typed, typed.T, typed[:, :-1], typed[:0], typed[1, 2], typed[0].expand(9, 400)]
    expected = [tensor.to_dense().double().norm().item() for tensor in tensors]
    assert resolved(fetched(norms_of(tensors))) == pytest.approx(expected, 1e-6, 0)
    assert resolved(fetched([*map(norms.rough_norm, tensors[4:])])) == pytest.approx(expected[4:], 1e-4, 0)


@pytest.mark.parametrize(("rows", "operations"), [(3, 5), (20000, 2)])
def test_the_operations_on_a_device_do_not_grow_with_the_tensors(accelerator, rows, operations):
    for pairs in (8, 150):
        tensors = [torch.ones(rows, 4), torch.ones(rows, 4).T] * pairs
        with Operations() as seen:
            later = fetched(norms_of(tensors))
        assert len(seen.calls) == operations and resolved(later) == pytest.approx([(4 * rows) ** 0.5] * 2 * pairs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_small_tensors_that_are_joined_keep_their_own_norms(accelerator, dtype):
    factors = [1e30, 1e-30, math.nan, 1, math.inf, 0] * 4
    tensors = [(torch.arange(1.0, size) * factor).to(dtype) for size, factor in enumerate(factors, 2)]
    expected = [tensor.double().norm().item() for tensor in tensors]
    forward, backward = norms_of(tensors), norms_of(tensors[::-1])
    for tensor in tensors:
        tensor.zero_()
    found = resolved(fetched([torch.tensor(7.0), *backward[::-2], 8.0, *forward, forward[3]]))
    assert found == pytest.approx([7, *expected[::2], 8, *expected, expected[3]], 1e-14, 0, nan_ok=True)


def test_a_sliced_tensor_is_never_copied_whole(anywhere, monkeypatch):
    """A device would also copy to float64 whatever tensor with gaps it is given for a norm."""
    monkeypatch.setattr(norms, "_MOST_GATHERED", 2**16)
    sliced = torch.ones(64, 4097, dtype=torch.bfloat16)[:, 1:]
    with Operations() as seen:
        (norm,) = norms_of([sliced])
    assert norm == 512 and max(tensor.numel() for _, given in seen.calls for tensor in given) == 2**16
    assert all(tensor.is_contiguous() for name, given in seen.calls if "norm" in name for tensor in given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
def test_no_element_escapes_the_compiled_loop(reads, odd, dtype):
    for place in range(37):
        tensor = torch.ones(39, dtype=dtype).index_fill(0, torch.tensor([0, place + 1, 38]), odd)[1:38]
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
