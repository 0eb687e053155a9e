"""The quantities that come from the layers' outputs: the activations, and their gradients."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._backends import torch as tensors
from ..._flushing import Rekeyed
from ..._kernels import Soon, then, together
from ..._records import Key
from ..._records.tensors import Copy, Repeatable
from ..._stats import Measurement, Need
from .._compat import is_recomputing, is_transformed, unobserved
from .._layer_calls import Calls, Sight
from .._model import Layer, Output, Part, Role, Sharing, real_values, tensors_in
from .._model.identities import mark_of
from .._omissions import FAILURES, LeftOutError
from .._options import Options
from .._steps import Pass, Writing
from .quantities import Quantity
from .step_recorder import Blob, Measured, StepRecorder, folded, measure_part, merged

_MOST_INPUTS = 8  # Of one step, by which the ranks' batches are told apart.
_MOST_BLOBS = 2**12


class _Series(NamedTuple):
    """The topic of one output's measurements, with how the ranks' parts of it belong together."""

    folder: str
    name: str
    piece: str | None
    tolerance: float
    is_plain: bool  # No DTensor, so only its values can tell whether ranks hold copies.
    is_batched: bool  # Whether it is shaped like the batch.

    def fold(self, notes: list[Any]) -> list[Any]:
        return folded(notes)


class _OfOutputs(Quantity):
    """Which outputs are recorded, under which names, and how the ranks' parts of each belong together."""

    sent = Sight.OUTPUTS

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        model = out.scene.model
        self._names = {layer.output_name for layer in model.layers if self._is_wanted(folder, out.options, layer)}
        self._of_samples = Sharing(out.scene.recorder.size, False, {}, False)
        self._batch_shape: tuple[int, ...] | None = None
        self._inputs: list[Soon[Measurement]] = []
        self._group = model.tensor_parallel_group

    @classmethod
    def sight(cls, folder: str, options: Options, layer: Layer) -> Sight:
        return cls.sent if cls._is_wanted(folder, options, layer) else cls.sent & ~Sight.OUTPUTS

    @staticmethod
    def _is_wanted(folder: str, options: Options, layer: Layer) -> bool:
        if (name := layer.output_name) is None or options.include is None:
            return name is not None and (layer.role is not Role.PARENT or layer.is_compiled)
        return options.includes(name, f"{folder}/{name}", layer.name, f"{folder}/{layer.name}")

    def begin_pass(self, begun: Pass, inputs: Any) -> None:
        if self._of_samples.ranks == 1:
            return
        for tensor in tensors_in(inputs)[: max(_MOST_INPUTS - len(self._inputs), 0)]:
            with contextlib.suppress(*FAILURES), unobserved():
                if self._batch_shape is None and tensor.dim():
                    self._batch_shape = tuple(tensor.shape)
                if not is_transformed(tensor):
                    self._inputs.append(measure_part(Part(real_values(tensor), None), Need.MOMENTS))

    def calls_for(self, layer: Layer) -> Calls:
        if not self._is_wanted(self.folder, self.out.options, layer):
            return Calls()
        return Calls(output=functools.partial(self._on_output, layer))

    def on_tap(self, layer: Layer, output: Output) -> None:
        names = layer.name, layer.name + output.suffix
        if self.out.options.includes(*names, *(f"{self.folder}/{name}" for name in names)):
            self._on_output(layer, output)

    def write(self, writing: Writing) -> None:
        scene, notes = self.out.scene, writing.notes()
        own = {one: merged(parts) for one, parts in notes.items() if type(one) is _Series and one.folder == self.folder}
        batch = then(together([*self._inputs, *list(own.values())[:1]]), _mark_of_all)
        is_alone = self._of_samples.ranks == 1 or bool(scene.own_prefix)
        for series, measurement in own.items():
            key = scene.key("stats", f"{self.folder}/{series.name}", writing, is_own=True)
            if is_alone or not series.is_plain or (series.is_batched and self._group is None):
                self.out.record(key, Measured(measurement, series.piece, series.tolerance))
            elif self._group is None:
                self._record_repeatable(key, measurement, batch)
            else:
                self._record_in_group(key, measurement, self._group if series.is_batched else 0)

    def _on_output(self, layer: Layer, output: Output) -> None:
        if (current := self.out.scene.current_pass()) is None:
            return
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
                if not tensor.is_nested:
                    part = part._replace(keep=self.out.padding.keep_for(layer, name, output, part.values))
                is_plain, is_batched = not tensors.is_dtensor(tensor), self._is_batched(tensor, output.source)
                self._take(
                    current, _Series(self.folder, name, part.piece, part.tolerance, is_plain, is_batched), part, output
                )

    def _take(self, current: Pass, series: _Series, part: Part, output: Output) -> None:
        raise NotImplementedError

    def _part_of(self, tensor: Any) -> Part:
        """Data-parallel ranks have other samples, so copies that a mesh does not show are none."""
        if tensors.is_dtensor(tensor):
            return self._of_samples.on_mesh(real_values(tensor), tensor.device_mesh, tensor.placements)
        return Part(real_values(tensor), None)

    def _is_batched(self, tensor: Tensor, source: Tensor | None) -> bool:
        """If so, it counts for each rank even if it is a constant, as one process would have it for each sample."""
        if self._of_samples.ranks == 1 or tensor.is_nested:
            return True
        shape = tuple(tensor.shape)
        batch = self._batch_shape = self._batch_shape or shape
        if not (shape and batch) or batch[0] == 1:
            return False
        if len(batch) == 1:
            return shape[0] == batch[0]
        is_of_indices = source is not None and not source.is_nested and source.dim() == 1
        if is_of_indices or (len(shape) > 2 and shape[1] == 1 < batch[1]):
            return False
        is_transposed = len(shape) > 2 and shape[:2] == batch[1::-1]
        return shape[0] in (batch[0], batch[0] * batch[1]) or is_transposed

    def _record_repeatable(self, key: Key, measurement: Soon[Measurement], batch: Soon[int]) -> None:
        shards_of = self.out.shards_of

        def placed(ready: Sequence[Any]) -> Rekeyed:
            measured, mark = ready
            shards = shards_of(measured)
            return Rekeyed(
                key._replace(piece="repeatable"), Repeatable(shards, shards, mark_of(measured), (mark, mark))
            )

        self.out.add(key, then(together([measurement, batch]), placed))

    def _record_in_group(self, key: Key, measurement: Soon[Measurement], group: int) -> None:
        """Under tensor parallelism, the parts that are equal within a group of ranks are copies."""
        shards_of, rank = self.out.shards_of, self.out.scene.recorder.rank

        def placed(ready: Measurement) -> Rekeyed:
            return Rekeyed(key._replace(piece=f"{group} {mark_of(ready)}"), Copy(shards_of(ready), rank, 1.0))

        self.out.add(key, then(measurement, placed))


def _mark_of_all(measurements: Sequence[Measurement]) -> int:
    return zlib.crc32(ascii([mark_of(measurement) for measurement in measurements]).encode())


class Activations(_OfOutputs):
    """The layers' outputs. Each is measured at once, as the next layer may change it in place."""

    def begin_pass(self, begun: Pass, inputs: Any) -> None:
        super().begin_pass(begun, inputs)
        before = self.out.scene.step.pass_before_last
        is_new = before is not None and (before.is_finished or before.block != begun.block)
        if is_new or len(self.out.outputs) > _MOST_BLOBS:
            self.out.outputs.clear()

    def _take(self, current: Pass, series: _Series, part: Part, output: Output) -> None:
        def measure_gradient(gradient: Tensor) -> None:
            with self.out.guard(f"the gradient of {series.name}"), unobserved():
                scale = self.out.scene.backward_scale()
                blob.diff = measure_part(
                    Part(real_values(gradient), None, keep=keep, scale=scale).unscaled(), Need.RANGE
                )

        if part.counts and not is_recomputing():
            blob, keep = (
                Blob(series.name, series.name, tuple(part.values.shape), self.out.measure(part, True)),
                part.keep,
            )
            current.note(series, blob.data)
            self.out.outputs.append(blob)
            output.follow(measure_gradient)


class ActivationGradients(_OfOutputs):
    """The gradients of the layers' outputs. Reentrant checkpointing gives them to the outputs that it recomputes."""

    sent = Sight.OUTPUTS | Sight.GRADIENTS

    def _take(self, current: Pass, series: _Series, part: Part, output: Output) -> None:
        def record(gradient: Tensor) -> None:
            with self.out.guard(f"{self.folder}/{series.name}"), unobserved():
                if (its := self._part_of(gradient)).counts:
                    its = its._replace(
                        keep=keep if its.values.shape == shape else None, scale=self.out.scene.backward_scale()
                    )
                    current.note(series._replace(piece=its.piece), self.out.measure(its, is_shown=True))

        keep, shape = part.keep, part.values.shape  # The output itself must not be kept alive.
        output.follow(record)
