"""A screen looks through many torch tensors for NaN and Inf, without waiting for their device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .choice import kernel_for_tensor
from .interface import Soon, then, together
from .streams import Queue, current_queue
from .torch import Flaw, fetch_later, flaws_between

# For each tensor that is not all finite, by its number: whether -inf is all that is wrong with it.
Flagged = dict[int, bool]
_HOST = Queue(torch.device("cpu"))


class Screen:
    """A check of many tensors for NaN and Inf. It keeps a number or two for each on its device, for one thread."""

    def __init__(self) -> None:
        self._batches: list[tuple[list[int], Soon[list[int]]]] = []
        # The tensors that came alone: their numbers, and the least and greatest value of each. Only results of one
        # type can be stacked in a single launch.
        self._singles: dict[tuple[Queue, torch.dtype], tuple[list[int], list[Tensor]]] = {}

    def add(self, tensors: Sequence[Tensor | None], first_number: int) -> None:
        """Look at plain, dense, non-empty tensors of real floats as they are now. They are numbered consecutively.

        None stands for one that is known to be finite.
        """
        alike: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
        for number, tensor in enumerate(tensors, first_number):
            if tensor is None:
                continue
            if not tensor.is_contiguous():
                tensor = _in_memory_order(tensor)
            if len(tensors) > 1 and tensor.is_contiguous() and tensor.element_size() > 1:
                alike.setdefault((tensor.device, tensor.dtype), {})[number] = tensor
            else:
                self._add_single(number, tensor)
        for by_number in alike.values():
            batch = list(by_number.values())
            if (kernel := kernel_for_tensor(batch[0])) is not None:
                self._batches.append((list(by_number), kernel.screen(batch)))
            else:
                for number, tensor in by_number.items():
                    self._add_single(number, tensor)

    def take(self) -> Soon[Flagged]:
        """The result for the tensors that were added since the last call."""
        batches, singles = self._batches, self._singles
        self._batches, self._singles = [], {}
        for (queue, _), (numbers, extremes) in singles.items():
            with queue.entered():  # Only on their own stream are they sure to be computed before they are read.
                stack = torch.stack(extremes).view(-1, 2)
                ends: Soon[Tensor] = stack if kernel_for_tensor(stack) is None else fetch_later(stack)
            batches.append((numbers, then(ends, lambda pairs: flaws_between(pairs.tolist()))))
        all_numbers = [number for numbers, _ in batches for number in numbers]

        def flagged(fetched: Sequence[list[int]]) -> Flagged:
            flaws = zip(all_numbers, (flaw for of_batch in fetched for flaw in of_batch), strict=True)
            return {number: flaw == Flaw.NEGATIVE_INF for number, flaw in flaws if flaw}

        return then(together([flaws for _, flaws in batches]), flagged)

    def _add_single(self, number: int, tensor: Tensor) -> None:
        on_host = tensor.is_cpu and kernel_for_tensor(tensor) is None
        queue = _HOST if on_host else current_queue(tensor.device)
        if tensor.element_size() == 1:
            tensor = tensor.float()
        # On the host the result can be read at once, so a sum, which is three times quicker, clears most tensors.
        if on_host and math.isfinite(tensor.sum()):
            return
        # aminmax would copy a tensor with gaps.
        ends = torch.aminmax(tensor) if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
        numbers, extremes = self._singles.setdefault((queue, tensor.dtype), ([], []))
        numbers.append(number)
        extremes.extend(ends)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """A view with the same values, without the repeats of an expanded axis. A transposed tensor becomes contiguous."""
    axes = sorted(
        ((step, length) for step, length in zip(tensor.stride(), tensor.shape, strict=True) if step), reverse=True
    )
    return tensor.as_strided([length for _, length in axes], [step for step, _ in axes])
