"""The probe that makes the full record: it tells the quantities when their moments have come."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from ..._base.notices import Notices
from ..._kernels import resolved
from ..._overview import Overview
from ..._session import Recorder
from ...debug._blobs import BlobType, DebugInformation, Location, blob_of_moments
from .._layer_calls import Calls, Sight
from .._model import Holding, Layer, Model, Output, Part
from .._omissions import Omissions
from .._options import Options
from .._probes import Probe, Scene
from .._steps import Pass, Reading, Writing
from .activations import ActivationGradients, Activations
from .attention import Attention
from .quantities import Gradients, OptimizerState, Quantity, Updates, Weights
from .step_recorder import Blob, StepRecorder

_MOST_STEPS_WITHOUT_OPTIMIZER = 20  # A gradient scaler skips a few.
_PARAMETER, _OUTPUT = (BlobType.PARAM, Location.NONE), (BlobType.DATA, Location.TOP)


class Row(NamedTuple):
    """A quantity, the first part of its tags, and the keyword of `watch` that turns it on. A new one is a new row."""

    quantity: type[Quantity]
    folder: str
    option: str


QUANTITIES = (
    Row(Weights, "weights", "weights"),
    Row(Activations, "activations", "activations"),
    Row(ActivationGradients, "activation_gradients", "activation_gradients"),
    Row(Attention, "attention", "attention"),
    Row(Gradients, "gradients", "gradients"),
    Row(Updates, "updates", "updates"),
    Row(OptimizerState, "optimizer", "optimizer_state"),
)


class Recording:
    """Makes the full record of the steps that get one."""

    def __init__(self, recorder: Recorder, options: Options, omissions: Omissions, notices: Notices) -> None:
        self.overview: Overview | None = None
        self.options, self.omissions, self.notices = options, omissions, notices
        self.rows = [row for row in QUANTITIES if getattr(options, row.option)]
        self.blobs: tuple[list[Blob], dict[str, Blob]] = [], {}
        self.has_seen_backward = False
        self._recorder = recorder
        self._steps_without_optimizer: int | None = 0  # None once one has stepped.

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        return lambda layer: Sight.union(row.quantity.sight(row.folder, self.options, layer) for row in self.rows)

    def sees_each_step(self) -> bool:
        return False

    def probes_for(self, scene: Scene) -> Sequence[Probe]:
        return [_FullRecord(self, scene)] if scene.is_recorded else []

    def finish(self) -> None:
        if self._steps_without_optimizer and self._recorder.rank == 0:
            self.notices.warn_once(
                "optimizer",
                "updates= and optimizer_state= have recorded nothing: no torch.optim.Optimizer was seen to step the "
                "model's parameters. Its step() may be compiled, or it may step copies of them, as DeepSpeed's do",
            )

    def note_step(self, has_optimizer: bool) -> None:
        if has_optimizer:
            self._steps_without_optimizer = None
        elif self._steps_without_optimizer is not None and (self.options.updates or self.options.optimizer_state):
            self._steps_without_optimizer += 1
            if self._steps_without_optimizer >= _MOST_STEPS_WITHOUT_OPTIMIZER:
                self.finish()

    def debug_information(self) -> DebugInformation:
        """Each layer's parameters stand before its first output, and those of layers without one at the end."""
        outputs, parameters = self.blobs
        waiting: dict[str, list[Blob]] = {}
        for blob in parameters.values():
            waiting.setdefault(blob.layer, []).append(blob)
        blobs = [blob for output in outputs for blob in (*waiting.pop(output.layer, ()), output)]
        blobs += [blob for rest in waiting.values() for blob in rest]
        return DebugInformation(
            blob_of_moments(
                blob.name,
                blob.size,
                *(_PARAMETER if parameters.get(blob.name) is blob else _OUTPUT),
                resolved(blob.data).moments,
                resolved(blob.diff).moments,
            )
            for blob in blobs
        )


class _FullRecord(Probe):
    """The quantities of one step under one prefix."""

    subject = "a part of what watch records"

    def __init__(self, recording: Recording, scene: Scene) -> None:
        options = recording.options
        self.needs_all_layers = options.activations or options.activation_gradients or options.attention
        self._recording, self._scene = recording, scene
        self._out = StepRecorder(scene, recording.omissions, options)
        self._quantities = [row.quantity(row.folder, self._out) for row in recording.rows]
        self._has_optimizer = False

    def begin_pass(self, begun: Pass | None, inputs: Any) -> None:
        if begun is not None:
            self._out.padding.begin_pass(begun)
            self._each(lambda quantity: quantity.begin_pass(begun, inputs))

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        return [self._out.padding.calls_for(layer), *(quantity.calls_for(layer) for quantity in self._quantities)]

    def on_tap(self, layer: Layer, output: Output) -> None:
        self._each(lambda quantity: quantity.on_tap(layer, output))

    def on_weights(self) -> None:
        self._recording.blobs = self._out.outputs, self._out.parameters
        self._each(lambda quantity: quantity.on_weights())

    def on_gradients(self, reading: Reading, parts: Mapping[str, Part]) -> None:
        self._each(lambda quantity: quantity.on_gradients(reading, parts))

    def before_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        self._each(lambda quantity: quantity.before_update(holdings))

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        self._has_optimizer = True
        self._each(lambda quantity: quantity.after_update(optimizer, holdings))

    def end_block(self, has_failed: bool) -> None:
        self._each(lambda quantity: quantity.end_block(has_failed))
        if not has_failed:
            self._warn_of_settings()

    def write(self, writing: Writing) -> None:
        scene, overview = self._scene, self._recording.overview
        if not scene.is_recorded:
            return
        self._each(lambda quantity: quantity.write(writing))
        if overview is not None and scene.is_scaled:
            overview.note_scaler(scene.recorder.prefix + scene.prefix)
        if writing.is_first and not scene.step.has_block:
            self._warn_of_settings()

    def end(self) -> None:
        self._recording.has_seen_backward |= self._scene.step.has_backward
        if self._scene.step.has_backward:
            self._recording.note_step(self._has_optimizer)

    def _each(self, tell: Callable[[Quantity], None]) -> None:
        for quantity in self._quantities:
            with self._recording.omissions.guard(self.subject):
                tell(quantity)

    def _warn_of_settings(self) -> None:
        scene, recording, outputs = self._scene, self._recording, self._out.outputs
        model, step, options, notices = scene.model, scene.step, recording.options, recording.notices
        if scene.recorder.rank > 0:
            return
        if options.include is not None and notices.is_new("include"):
            names = [name for one in model.layers for name in dict.fromkeys((one.output_name or one.name, one.name))]
            names += [holding.name for holding in model.holdings]
            tags = [f"{row.folder}/{name}" for row in QUANTITIES for name in names]
            tags += [f"updates/{name}/ratio" for name in names]
            tags += [f"attention/{name}/{end}" for name in names for end in ("max_logit", "entropy")]
            tags += [tag for blob in outputs for tag in (blob.name, f"activations/{blob.name}")]
            if not options.includes(*names, *tags) and not any(g.startswith("optimizer/") for g in options.include):
                notices.warn(f"include={options.include} matches no name; the model has {names[:6]} ...")
        if outputs and not options.is_for_a_trainer and (doubt := self._out.padding.doubt()):
            notices.warn_once(doubt.partition("(")[0], doubt)
        is_trainable = any(holding.parameter.requires_grad for holding in model.holdings)
        has_none = step.has_training and not (step.has_backward or recording.has_seen_backward)
        if options.gradients and is_trainable and has_none and not (scene.is_aside or options.is_for_a_trainer):
            notices.warn_once("gradients", f"watch saw no gradients at step {step.number}: backward() was not called")
