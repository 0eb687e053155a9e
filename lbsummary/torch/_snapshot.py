"""The statistics of one recorded step."""

from __future__ import annotations

import fnmatch
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._backends import torch as tensors
from .._base.notices import Notices
from .._kernels import Soon, resolved, then, together
from .._records.tensors import tolerance_of
from .._session import Recorder
from .._stats import Measurement, Moments, Need
from ..debug._blobs import BlobType, DebugInformation, Location, blob_of_moments
from ._model import Layer, Model, Weight, is_transformed, tensors_in, unobserved

_TOTAL = "gradients/total_2norm"


class Choices(NamedTuple):
    weights: bool
    gradients: bool
    activations: bool
    include: Sequence[str] | None
    replicated: bool | None

    def includes(self, *names: str) -> bool:
        return self.include is None or any(fnmatch.fnmatchcase(n, glob) for glob in self.include for n in names)


@dataclass
class _Blob:
    name: str
    size: tuple[int, ...]
    location: Location
    data: Soon[Measurement]
    diff: Soon[Measurement] | None = None


class Snapshot:
    """Measures outputs as they appear and parameters when they are final, and hands each to the recorder."""

    def __init__(self, model: Model, step: int, choices: Choices, recorder: Recorder, notices: Notices) -> None:
        self.handles: list[RemovableHandle] = []
        self._model, self._step, self._choices = model, step, choices
        self._recorder, self._notices = recorder, notices
        self._outputs: list[tuple[str, _Blob]] = []
        self._parameters: dict[str, tuple[str, _Blob]] = {}
        self._recorded: set[str] = set()
        self._gradients: list[tuple[str | None, float, Soon[Measurement]]] = []
        self._total_is_known = True
        # Beside DTensors, a plain parameter is one that the plan left whole on every rank.
        is_parallel = model.is_data_parallel or any(tensors.is_dtensor(w.parameter) for w in model.weights())
        self._plain_are_copies = is_parallel if choices.replicated is None else choices.replicated

    def wants(self, layer: Layer) -> bool:
        choices, name = self._choices, layer.output_name
        return choices.activations and name is not None and choices.includes(name, f"activations/{name}")

    def record_output(self, layer: Layer, output: Any) -> None:
        """At once: the next layer may change the output in place."""
        found = [tensor for tensor in tensors_in(output) if not is_transformed(tensor)]
        found = found if layer.is_leaf else found[:1]  # Without the attention weights.
        name = layer.output_name or layer.name
        tag = f"activations/{name}"
        for tensor in [tensor for tensor in found if tensor.is_floating_point()] or found:
            share = self._share(tag, tensor)
            if share is None or not share.owned:
                continue
            with unobserved():
                blob = _Blob(name, tuple(share.tensor.shape), Location.TOP, share.measure(Need.HISTOGRAM))
            self._recorder.measured(self._recorder.key("stats", tag, self._step), blob.data)
            self._outputs.append((name, blob))
            self._await_gradient(tensor, blob)

    def record_parameters(self, only: Container[int] | None = None) -> None:
        """Each once: before an optimizer that steps inside the block changes it, else at the block's end."""
        for weight in self._model.weights():
            if weight.name not in self._recorded and (only is None or id(weight.parameter) in only):
                self._recorded.add(weight.name)
                self._record_parameter(weight)

    def finish(self) -> None:
        self.record_parameters()
        if self._choices.gradients and self._total_is_known:
            self._record_total()

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients)

    def debug_information(self) -> DebugInformation:
        """Each layer's parameters stand before its first output, and those of layers without one at the end."""
        waiting: dict[str, list[_Blob]] = {}
        for layer, blob in self._parameters.values():
            waiting.setdefault(layer, []).append(blob)
        blobs = [blob for layer, output in self._outputs for blob in (*waiting.pop(layer, ()), output)]
        blobs += [blob for rest in waiting.values() for blob in rest]
        return DebugInformation(
            blob_of_moments(
                blob.name,
                blob.size,
                BlobType.DATA if blob.location == Location.TOP else BlobType.PARAM,
                blob.location,
                resolved(blob.data).moments,
                Moments() if blob.diff is None else resolved(blob.diff).moments,
            )
            for blob in blobs
        )

    def _record_parameter(self, weight: Weight) -> None:
        choices, name = self._choices, weight.name
        data = diff = None
        if choices.weights and choices.includes(name, weight.layer, f"weights/{name}"):
            data = self._record(f"weights/{name}", weight.parameter, shown=True)
        if choices.gradients and (gradient := weight.parameter.grad) is not None:
            shown = choices.includes(name, weight.layer, f"gradients/{name}")
            diff = self._record(f"gradients/{name}", gradient, shown)
            if diff is None:
                self._total_is_known = False
            else:
                part = self._part(gradient)
                counted = diff if tensors.local(gradient).owned else Measurement()
                self._gradients.append(
                    (None if part is None else f"{name}@{part}", tolerance_of(str(gradient.dtype)), counted)
                )
                diff = diff if shown else None
        if data is not None or diff is not None:
            size = tuple(tensors.local(weight.parameter).tensor.shape)
            self._parameters[name] = (weight.layer, _Blob(name, size, Location.NONE, data or Measurement(), diff))

    def _record(self, tag: str, tensor: Tensor, shown: bool) -> Soon[Measurement] | None:
        share = self._share(tag, tensor)
        if share is None:
            return None
        need = Need.HISTOGRAM if shown and share.owned else Need.MOMENTS
        measured = share.measure(need)
        if shown and share.owned:
            key = self._recorder.key("stats", tag, self._step, self._part(tensor))
            # A step's later blocks (micro-batches) see the same weights, and gradients that include the earlier ones.
            self._recorder.measured(key, measured, tolerance_of(share.type_name), draft=True)
        return measured

    def _record_total(self) -> None:
        def record(part: str | None, tolerance: float, parts: list[Soon[Measurement]]) -> None:
            merged = then(together(parts), lambda ready: Measurement.merge([Measurement(one.moments) for one in ready]))
            key = self._recorder.key("2norm", _TOTAL, self._step, part)
            self._recorder.measured(key, merged, tolerance, draft=True)

        if shards := [measured for part, _, measured in self._gradients if part is None]:
            record(None, 0.0, shards)
        for part, tolerance, measured in self._gradients:
            if part is not None:
                record(part, tolerance, [measured])

    def _part(self, tensor: Tensor) -> str | None:
        """A mesh may hide data-parallel copies, so a DTensor's shards count once for each position."""
        if tensors.is_dtensor(tensor):
            return None if self._choices.replicated is False else tensors.local(tensor).position
        return "" if self._plain_are_copies else None

    def _share(self, tag: str, tensor: Tensor) -> tensors.TensorShard | None:
        try:
            return tensors.local(tensor)
        except (TypeError, ValueError) as error:
            total = f", and so is {_TOTAL}" if tag.startswith("gradients/") else ""
            self._notices.warn_once(tag, f"'{tag}' is left out{total}: {error}")
            return None

    def _await_gradient(self, tensor: Tensor, blob: _Blob) -> None:
        # A view that is changed in place drops out of the graph, but its base stays.
        base = tensor._base
        source = base if base is not None and base.grad_fn is not None and base.numel() == tensor.numel() else tensor
        if source.grad_fn is None:
            return
        index = source.output_nr

        def measure_gradient(gradients: tuple[Tensor | None, ...]) -> None:
            if (gradient := gradients[index]) is not None and not is_transformed(gradient):
                blob.diff = tensors.TensorShard(tensors.local_tensor(gradient)).measure(Need.RANGE)

        self.handles.append(source.grad_fn.register_prehook(measure_gradient))
