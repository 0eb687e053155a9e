"""Masked elements are left out, however a library hands its mask over."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lbsummary import _backends
from lbsummary._backends import as_array, as_number, measure
from lbsummary._stats import Need

MASKED = np.ma.array([1.0, 2, 3, -9999], mask=[0, 0, 0, 1])


class Variable:
    """Converts to a masked array, as a netCDF4 variable and astropy's CCDData do."""

    shape = (4,)

    def __init__(self, values=MASKED):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return self._values


class Lazy(Variable):
    """Converts to the bare data, and computes to a masked array, as a dask array does."""

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._values)

    def __dask_graph__(self):
        return {}

    def compute(self):
        return self._values


class Quantity(Variable):
    """Converts to the bare data, and has the mask where `np.ma` looks for it, as a Pint quantity does."""

    def __init__(self, mask=MASKED.mask):
        super().__init__(MASKED.data)
        self._mask = mask


VALUES = {
    "variable": Variable(),
    "lazy": Lazy(),
    "quantity": Quantity(),
    "lazy quantity": Lazy(Quantity()),
    "objects": np.ma.array([1, 2, 3, None], mask=MASKED.mask),
    "constant": [1, 2, 3, np.ma.masked],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", VALUES)
def test_the_mask_is_kept(summary, written, name):
    value = VALUES[name]
    summary.reduce_mean("alone", value, 0)
    summary.reduce_mean("nested", [[value], [[2, 2, 2, 2]]], 0)
    summary.reduce_sum("beside a tensor", [value, torch.ones(4)], 0)
    log = written()
    assert [log.scalar(tag) for tag in ("alone", "nested", "beside a tensor")] == [2, 2, 10]
    assert as_array([torch.ones(4), value]).mask.tolist() == [[False] * 4, MASKED.mask.tolist()]


@pytest.mark.filterwarnings("ignore:.*prototype")
def test_a_masked_tensor_of_torch_is_refused_with_a_remedy(anywhere):
    with pytest.raises(TypeError, match="get_mask"):
        measure(torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])), Need.RANGE)


def test_a_masked_number_is_refused():
    with pytest.raises(ValueError, match="a masked one"):
        as_number(Variable(np.ma.masked))


@pytest.mark.parametrize("other", [len, None, True, np.arange(4), np.ones(2, bool), Variable(MASKED.mask)])
def test_something_else_that_is_called_mask_hides_nothing(other):
    assert measure(Quantity(other), Need.RANGE).moments.size == 4


def test_a_list_that_holds_itself_is_refused():
    items = [1.0]
    items += [items, items]
    with pytest.raises(ValueError, match="nested deeper"):
        measure(items, Need.RANGE)


def test_one_entry_adds_an_array_library_to_lists_too():
    library = SimpleNamespace(
        takes=lambda value: value is Ellipsis, local=lambda _, _magnitudes: _backends.local_shard(7)
    )
    _backends._LIBRARIES.append(library)
    try:
        assert as_number(...) == 7 and as_array([[1, ...]]).data.tolist() == [[1, 7]]
    finally:
        _backends._LIBRARIES.remove(library)
