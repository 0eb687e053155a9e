"""Looks through many torch tensors for NaN and Inf, without waiting for their device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .choice import kernel_for_tensor
from .interface import Soon, then, together
from .torch import hold

# For each tensor that is not all finite, by its number: whether -inf is all that is wrong with it.
Flagged = dict[int, bool]


class Screen:
    """Keeps only each tensor's least and greatest value, on its device. It is not thread-safe."""

    def __init__(self) -> None:
        self._by_device: dict[torch.device, tuple[list[int], list[Tensor]]] = {}

    def add(self, tensors: Sequence[Tensor], first_number: int) -> None:
        """Look at plain, dense, non-empty tensors of real floats as they are now. They are numbered consecutively."""
        for number, tensor in enumerate(tensors, first_number):
            if not tensor.is_contiguous():  # The order does not matter, and a transposed tensor would be copied.
                tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
            if tensor.element_size() == 1:
                tensor = tensor.float()
            # On the host the result can be read at once, so a sum, which is three times quicker, clears most tensors.
            if not (tensor.is_cpu and kernel_for_tensor(tensor) is None and math.isfinite(tensor.sum())):
                numbers, extremes = self._by_device.setdefault(tensor.device, ([], []))
                numbers.append(number)
                extremes.extend(torch.aminmax(tensor))

    def take(self) -> Soon[Flagged]:
        """The result for the tensors that were added since the last call."""
        by_device, self._by_device = self._by_device.values(), {}
        numbers = [number for of_device, _ in by_device for number in of_device]
        stacks = [torch.stack(extremes) for _, extremes in by_device]

        def flagged(fetched: Sequence[Tensor]) -> Flagged:
            ends = [pair for stack in fetched for pair in stack.view(-1, 2).tolist()]
            return {
                number: greatest < math.inf
                for number, (least, greatest) in zip(numbers, ends, strict=True)
                if not (math.isfinite(least) and math.isfinite(greatest))
            }

        return then(together([stack if kernel_for_tensor(stack) is None else hold(stack) for stack in stacks]), flagged)
