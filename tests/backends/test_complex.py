"""Complex arrays: five calls take their magnitudes, and the others say what to pass."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from lbsummary import SummaryWarning
from reading import assert_histogram, assert_stats

STATE = np.array([[3 + 4j, -5j, 0], [-12 + 5j, 1, 0]])
MAGNITUDES = np.array([[5, 5, 0], [13, 1, 0]])


def test_five_calls_take_the_magnitudes(summary, written, anywhere):
    import jax.numpy as jnp

    tensor = torch.from_numpy(STATE).to(torch.complex64)
    forms = {
        "numpy": STATE.astype(np.complex64),
        "long": STATE.astype(np.clongdouble),
        "list": STATE.tolist(),
        "objects": [[3 + 4j, -5j, Fraction(0)], [-12 + 5j, 1, 0]],
        "conjugate": tensor.conj(),
        "rows": list(tensor),
        "sparse": tensor.to_sparse(),
        "jax": jnp.asarray(STATE),
    }
    for name, value in (forms | {"real": MAGNITUDES}).items():
        summary.reduce_stats(f"stats/{name}", value, 0)
        summary.reduce_2norm(f"norm/{name}", value, 0, squared=True)
        summary.reduce_histogram(f"histogram/{name}", value, 0)
        summary.reduce_field(f"field/{name}", value, 0, offset=(0, 0), shape=(2, 3))
    summary.reduce_tree("tree", {"u": tensor, "k": 3 + 4j, "m": np.ma.array(STATE, mask=MAGNITUDES > 5)}, 0)
    log = written()
    for name in forms:
        assert_stats(log, f"stats/{name}", MAGNITUDES)
        assert_histogram(log.histogram(f"histogram/{name}"), MAGNITUDES)
        assert log.scalar(f"norm/{name}") == 220
        assert np.array_equal(log.pixels(f"field/{name}"), log.pixels("field/real"))
    for leaf, values in {"u": MAGNITUDES, "k": [5], "m": [5, 5, 0, 1, 0]}.items():
        assert_stats(log, f"tree/{leaf}", values)


def test_only_a_nan_or_inf_in_a_part_counts_as_one(summary):
    state = np.array([3e38 + 3e38j, complex(1, np.nan), complex(np.inf, 0)], np.complex64)
    for tag, value in {"numpy": state, "torch": torch.from_numpy(state)}.items():
        summary.reduce_stats(tag, value, 0, stats=["nan_count", "inf_count"])
    with pytest.warns(SummaryWarning, match="1 NaN and 1 Inf"):
        counts = summary.flush(read=["numpy/nan_count", "numpy/inf_count", "torch/nan_count", "torch/inf_count"])
    assert list(counts.values()) == [1, 1, 1, 1]


@pytest.mark.parametrize("name", ["mean", "sum", "min", "max", "stdev", "scalar", "ranks", "image"])
def test_the_other_calls_say_what_to_pass(summary, name):
    for value in (1j, torch.tensor(1j)):
        with pytest.raises(TypeError, match=r"tag 'z': .*complex.*pass abs\(value\), value.real or value.imag"):
            getattr(summary, f"reduce_{name}")("z", value, 0)
