"""A tensor that changes while it is measured gives a blend of its states, and touches nothing else."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lbsummary._backends import measure
from lbsummary._kernels import join_each, resolved
from lbsummary._kernels.torch import TorchKernel
from lbsummary._stats import Need

SIZE = 70_003  # Several blocks of each kernel, and a rest that is too short for a vector.
REWRITE = """
import itertools, sys, time, numpy
shared, states = numpy.load(sys.argv[1], "r+"), numpy.load(sys.argv[2])
print(flush=True)
end = time.monotonic() + 120
for state in itertools.cycle(states):
    shared[:] = state
    if time.monotonic() > end:
        break
"""


def states_of(dtype):
    """Their unusual values, which call for a second look, lie in different places."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "i":
        return np.array([rng.integers(0, 999, SIZE) + base for base in (0, 2**62, 2**62 + 5000)], dtype)
    limits, states = np.finfo(dtype), []
    for scale, odd in [(1, limits.tiny / 8), (1e-3, limits.tiny / 8), (99, np.nan), (1, np.inf), (1, limits.max / 2)]:
        states.append(np.where(rng.random(SIZE) < 0.01, odd, rng.normal(0, scale, SIZE)))
    return np.array([*states, np.zeros(SIZE), np.full(SIZE, np.nan)], dtype)


def assert_of_some_tensor(measured, size, need=Need.HISTOGRAM):
    moments, histogram = measured
    assert moments.size == size and min(moments[6:]) >= 0 and moments.zeros <= moments.finite
    if moments.finite:
        slack = 1e-9 * max(moments.greatest, -moments.least)
        assert moments.least - slack <= moments.center <= moments.greatest + slack and np.isfinite(moments.spread)
    if need == Need.HISTOGRAM:
        assert histogram.counts.sum() == moments.finite
        assert not histogram or join_each([measured])[0].counts.sum() == moments.finite


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
def test_another_process_rewrites_a_shared_tensor(tmp_path, kernel, dtype):
    states = states_of(dtype)
    np.save(tmp_path / "states.npy", states)
    np.save(tmp_path / "shared.npy", states[0])
    shared, private = np.load(tmp_path / "shared.npy", "r"), np.nan_to_num(states[0] * 3)
    expected = measure(private, Need.HISTOGRAM).histogram.packed()
    command = [sys.executable, "-c", REWRITE, tmp_path / "shared.npy", tmp_path / "states.npy"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            for _ in range(100):
                assert_of_some_tensor(measure(shared, Need.MOMENTS), SIZE, Need.MOMENTS)
                assert_of_some_tensor(measure(shared, Need.HISTOGRAM), SIZE)
                assert measure(private, Need.HISTOGRAM).histogram.packed() == expected
        finally:
            writer.kill()


class Rewriting(TorchDispatchMode):
    """Gives the tensor its next state after each of torch's operations."""

    def __init__(self, tensor, states):
        super().__init__()
        self._memory, self._states, self._count = tensor.numpy(), states, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self._count += 1
        self._memory[:] = self._states[self._count % len(self._states)]
        return result


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_the_portable_kernel_reads_each_element_once(dtype):
    states = states_of(dtype)[:, :3000]
    for first in range(len(states)):
        tensor = torch.from_numpy(states[0].copy())
        with Rewriting(tensor, np.roll(states, first, 0)):
            later = TorchKernel().measure(tensor, Need.HISTOGRAM)
        assert_of_some_tensor(resolved(later), 3000)
