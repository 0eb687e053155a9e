"""The quantities that come from the layers' outputs: the activations, and their gradients."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from ..._backends import torch as tensors
from ..._kernels import Soon
from ..._stats import Measurement, Need
from .._compat import is_recomputing, is_transformed, unobserved
from .._hooks import Sight
from .._layer_calls import Calls
from .._model import Layer, Output, Part, Role, Sharing, real_values
from .._omissions import LeftOutError
from .._options import Options
from .._probes import Block
from .masks import fitting
from .quantities import Quantity
from .step_recorder import Blob, measure_part


class _OfOutputs(Quantity):
    """Which outputs are recorded, under which names, and how the ranks' parts of each belong together."""

    sent = Sight.OUTPUTS

    @classmethod
    def sight(cls, folder: str, options: Options, layer: Layer) -> Sight:
        if (name := layer.output_name) is None or options.include is None:
            is_wanted = name is not None and (layer.role is not Role.PARENT or layer.is_compiled)
        else:
            is_wanted = options.includes(name, f"{folder}/{name}", layer.name, f"{folder}/{layer.name}")
        return cls.sent if is_wanted else cls.sent & ~Sight.OUTPUTS

    def begin_block(self, block: Block) -> None:
        self._block, self._names, self._widths = block, set[str | None](), set[int]()
        self._sharing, self._saw_a_batch = Sharing(self.out.recorder.size, False, {}, False), False
        meshes = {id(layout.mesh): layout.mesh for holding in block.model.holdings if (layout := holding.layout)}
        with unobserved():  # The lowest of the ranks that compute on one batch together with this one, if any do.
            self._group = min((int(mesh.mesh.min()) for mesh in meshes.values() if mesh.size() > 1), default=None)

    def calls_for(self, layer: Layer) -> Calls:
        if Sight.OUTPUTS not in self.sight(self.folder, self.out.options, layer):
            return Calls()
        self._names.add(layer.output_name)
        return Calls(output=functools.partial(self._on_output, layer))

    def on_tap(self, layer: Layer, output: Output) -> None:
        names = layer.name, layer.name + output.suffix
        if self.out.options.includes(*names, *(f"{self.folder}/{name}" for name in names)):
            self._on_output(layer, output)

    def _on_output(self, layer: Layer, output: Output) -> None:
        name = layer.name + output.suffix if output.suffix else layer.output_name or layer.name
        with self.out.guard(f"{self.folder}/{name}"):
            if (tensor := output.tensor) is None:
                raise LeftOutError(output.cause)
            if is_transformed(tensor):
                raise LeftOutError("inside torch.vmap or torch.func, an output has no values that could be read")
            if output.suffix and name in self._names:
                raise LeftOutError("a further output or a tap has the name of a module, whose own output keeps the tag")
            with unobserved():
                part = self._part_of(tensor)
                part = part._replace(keep=None if tensor.is_nested else self._mask_for(name, part.values))
                self._take(name, part, output, self._group_that_may_repeat(tensor))

    def _take(self, name: str, part: Part, output: Output, group: int | None) -> None:
        raise NotImplementedError

    def _record(self, name: str, part: Part, group: int | None) -> Soon[Measurement]:
        tag = f"{self.folder}/{name}"
        return self.out.stats(tag, part) if group is None else self.out.stats_unless_repeated(tag, part, group)

    def _part_of(self, tensor: Any) -> Part:
        """Data-parallel ranks have other samples, so copies that a mesh does not show are none."""
        if tensors.is_dtensor(tensor):
            return self._sharing.on_mesh(real_values(tensor), tensor.device_mesh, tensor.placements)
        return Part(real_values(tensor), None)

    def _mask_for(self, name: str, values: Tensor) -> Tensor | None:
        """Two fits are by chance. Inside a mixture's experts, the tokens are sorted by expert. And where a layer has
        as many features as there are positions, a pooled output has just the mask's shape.
        """
        if (keep := fitting(self._block.masks, values)) is None or (keep.dim() == 1 and "experts." in name):
            return None
        self._block.mask_has_fitted = True
        if values.dim() > keep.dim():
            self._widths.add(values.shape[-1])
        elif values.dim() > 1 and values.shape[-1] in self._widths:
            return None
        return keep

    def _group_that_may_repeat(self, tensor: Tensor) -> int | None:
        """An output with a single row, after one with several, does not depend on the batch. All ranks may have it."""
        rows = tensor.shape[0] if tensor.dim() > 1 and not tensor.is_nested else 0
        self._saw_a_batch |= rows > 1
        if tensors.is_dtensor(tensor):
            return None
        return 0 if rows == 1 and self._saw_a_batch and self._sharing.ranks > 1 else self._group


class Activations(_OfOutputs):
    """The layers' outputs. Each is measured at once, as the next layer may change it in place."""

    def begin_block(self, block: Block) -> None:
        super().begin_block(block)
        self.out.outputs = []

    def _take(self, name: str, part: Part, output: Output, group: int | None) -> None:
        def measure_gradient(gradient: Tensor) -> None:
            with self.out.guard(f"the gradient of {name}"), unobserved():
                blob.diff = measure_part(Part(real_values(gradient), None, keep=keep), Need.RANGE)

        if part.counts and not is_recomputing():
            blob, keep = Blob(name, name, tuple(part.values.shape), self._record(name, part, group)), part.keep
            self.out.outputs.append(blob)
            output.follow(measure_gradient)


class ActivationGradients(_OfOutputs):
    """The gradients of the layers' outputs. Reentrant checkpointing gives them to the outputs that it recomputes."""

    sent = Sight.OUTPUTS | Sight.GRADIENTS

    def _take(self, name: str, part: Part, output: Output, group: int | None) -> None:
        def record(gradient: Tensor) -> None:
            with self.out.guard(f"{self.folder}/{name}"), unobserved():
                if (its := self._part_of(gradient)).counts:
                    self._record(name, its._replace(keep=keep if its.values.shape == shape else None), group)

        keep, shape = part.keep, part.values.shape  # The output itself must not be kept alive.
        output.follow(record)
