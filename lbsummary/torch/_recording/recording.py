"""The probe that makes the full record: it tells the quantities when their moments have come."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from ..._base.notices import Notices
from ..._kernels import resolved
from ..._overview import Overview
from ..._session import Recorder
from ...debug._blobs import BlobType, DebugInformation, Location, blob_of_moments
from .._hooks import Sight
from .._layer_calls import Calls
from .._model import GradientMarks, Holding, Layer, Model, Output
from .._omissions import Omissions
from .._options import Options
from .._probes import Block, Probe
from .activations import ActivationGradients, Activations
from .attention import Attention
from .masks import fits_the_target_too
from .quantities import Gradients, OptimizerState, Quantity, Updates, Weights
from .step_recorder import Blob, ReplicaCheck, StepRecorder

_MOST_STEPS_WITHOUT_OPTIMIZER = 20  # A gradient scaler skips a few.
_PARAMETER, _OUTPUT = (BlobType.PARAM, Location.NONE), (BlobType.DATA, Location.TOP)


class Row(NamedTuple):
    """A quantity, the first part of its tags, and the keyword of `watch` that turns it on. A new one is a new row."""

    quantity: type[Quantity]
    folder: str
    option: str


QUANTITIES = (
    Row(Weights, "weights", "weights"),
    Row(Gradients, "gradients", "gradients"),
    Row(Activations, "activations", "activations"),
    Row(ActivationGradients, "activation_gradients", "activation_gradients"),
    Row(Attention, "attention", "attention"),
    Row(Updates, "updates", "updates"),
    Row(OptimizerState, "optimizer", "optimizer_state"),
)


class _Snapshot:
    """The quantities of one step under one prefix. It lives until a block of another step begins."""

    def __init__(self, out: StepRecorder, is_aside: bool) -> None:
        """A block `is_aside` if it has a prefix of its own. The gradients that it finds may be the training's."""
        self.out, self.is_aside = out, is_aside
        self.quantities = [row.quantity(row.folder, out) for row in QUANTITIES if getattr(out.options, row.option)]
        self.has_backward = not is_aside
        self.found_gradients: GradientMarks | None = None
        self.saw_gradients = self.saw_optimizer = False

    def take(self, model: Model, holdings: Sequence[Holding], gradients: bool = True) -> None:
        if self.found_gradients is not None and gradients:
            self.has_backward = self.has_backward or self.found_gradients.have_grown(model.holdings)
        takes_gradients = gradients and self.has_backward and self.out.options.gradients_are_ready is not False
        self.saw_gradients = self.saw_gradients or any(holding.has_gradient(model.sharing) for holding in holdings)
        for quantity in self.quantities:
            quantity.on_weights(holdings, model.sharing)
            if takes_gradients:
                quantity.on_gradients(holdings, model.sharing)


class Recording(Probe):
    """Makes the full record of the steps that get one."""

    subject = "a part of what watch records"

    def __init__(self, recorder: Recorder, options: Options, omissions: Omissions, notices: Notices) -> None:
        self.overview: Overview | None = None
        self.needs_all_layers = options.activations or options.activation_gradients or options.attention
        self._recorder, self._options, self._omissions, self._notices = recorder, options, omissions, notices
        self._replica_check = ReplicaCheck(recorder)
        self._snapshots: dict[str, _Snapshot] = {}  # Those of the present step, by prefix.
        self._open: _Snapshot | None = None  # That of the block under way.
        self._block: Block | None = None
        self._has_encoder = False
        self._blobs: tuple[list[Blob], dict[str, Blob]] = [], {}
        self._steps_without_optimizer: int | None = 0  # None once one has stepped.

    def wants(self, is_recorded: bool) -> bool:
        return is_recorded

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        options, rows = self._options, [row for row in QUANTITIES if getattr(self._options, row.option)]
        return lambda layer: Sight.union(row.quantity.sight(row.folder, options, layer) for row in rows)

    def begin(self, block: Block) -> None:
        if block.prefix not in self._snapshots:
            prefix = block.prefix + self._options.prefix
            out = StepRecorder(self._recorder, self._omissions, self._options, prefix, block.step)
            self._snapshots[block.prefix] = _Snapshot(out, is_aside=bool(block.prefix))
        snapshot = self._snapshots[block.prefix]
        snapshot.found_gradients = None if snapshot.has_backward else GradientMarks(block.model.holdings)
        for quantity in snapshot.quantities:
            quantity.begin_block(block)
        self._open, self._block = snapshot, block
        self._has_encoder = any(layer.name.rpartition(".")[2] == "encoder" for layer in block.model.layers)

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        calls = [quantity.calls_for(layer) for quantity in self._open.quantities] if self._open else []
        is_decoder = layer.name.rpartition(".")[2] == "decoder" and hasattr(layer.module, "config")
        return [Calls(before=self._before_decoder), *calls] if is_decoder and self._has_encoder else calls

    def _before_decoder(self, arguments: Any) -> None:
        if self._block is not None and fits_the_target_too(self._block.masks, arguments):
            self._block.masks = []
            if self._recorder.rank == 0:
                message = "source and target have one length, so the mask is not applied from the decoder on"
                self._notices.warn_once("target", message)

    def on_tap(self, layer: Layer, output: Output) -> None:
        for quantity in self._open.quantities if self._open else ():
            quantity.on_tap(layer, output)

    def finish(self, block: Block) -> None:
        if (snapshot := self._open) is None:
            return
        snapshot.take(block.model, block.model.holdings)
        for folder in snapshot.out.presumed_shards:
            self._replica_check.send(snapshot.out, folder, snapshot.saw_gradients)
        if self.overview is not None and block.is_scaled:
            self.overview.note_scaler(self._recorder.prefix + snapshot.out.prefix)
        self._blobs = snapshot.out.outputs, snapshot.out.parameters
        if self._recorder.rank == 0:
            self._warn_of_parameters(block, snapshot)

    def end(self, block: Block, failed: bool) -> None:
        snapshot, self._open, self._block = self._open, None, None
        if snapshot is not None:
            snapshot.found_gradients = None
            for quantity in snapshot.quantities:
                with self._omissions.guard(self.subject):
                    quantity.end_block()

    def before_closure(self, block: Block, optimizer: Optimizer) -> None:
        """With gradients at hand, an optimizer may move the weights before it runs its closure, as SAM does."""
        if self._snapshots:
            holdings = [one for one in block.model.stepped_by(optimizer) if one.parameter.grad is not None]
            self._before_update(block.model, holdings, has_gradients=False)

    def before_optimizer(self, block: Block, optimizer: Optimizer) -> None:
        if self._snapshots:
            self._before_update(block.model, block.model.stepped_by(optimizer), has_gradients=True)

    def after_optimizer(self, block: Block, optimizer: Optimizer) -> None:
        if self._snapshots and (self._options.updates or self._options.optimizer_state):
            holdings = block.model.stepped_by(optimizer)
            for snapshot in self._snapshots.values():
                snapshot.saw_optimizer |= snapshot.has_backward and bool(holdings)
            for quantity in self._trained():
                quantity.after_update(optimizer, holdings, block.model.sharing)

    def before_flush(self, block: Block, closing: bool) -> None:
        for quantity in self._trained():
            quantity.settle(closing=False)

    def close_step(self, block: Block) -> None:
        snapshots, self._snapshots = list(self._snapshots.values()), {}
        for snapshot in snapshots:
            for quantity in snapshot.quantities:
                quantity.settle(closing=True)
            snapshot.out.commit()
        if any(snapshot.saw_optimizer for snapshot in snapshots):
            self._steps_without_optimizer = None
        elif self._steps_without_optimizer is not None and (self._options.updates or self._options.optimizer_state):
            self._steps_without_optimizer += any(not snapshot.is_aside for snapshot in snapshots)
            if self._steps_without_optimizer >= _MOST_STEPS_WITHOUT_OPTIMIZER:
                self.remove()

    def remove(self) -> None:
        if self._steps_without_optimizer and self._recorder.rank == 0:
            self._notices.warn_once(
                "optimizer",
                "updates= and optimizer_state= have recorded nothing: no torch.optim.Optimizer was seen to step the "
                "model's parameters. Its step() may be compiled, or it may step copies of them, as DeepSpeed's do",
            )

    def debug_information(self) -> DebugInformation:
        """Each layer's parameters stand before its first output, and those of layers without one at the end."""
        outputs, parameters = self._blobs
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

    def _trained(self) -> Iterator[Quantity]:
        """The quantities of the prefixes that have had a backward pass in this step."""
        return (one for snapshot in self._snapshots.values() if snapshot.has_backward for one in snapshot.quantities)

    def _before_update(self, model: Model, holdings: list[Holding], has_gradients: bool) -> None:
        if self._open is not None:
            self._open.take(model, holdings, has_gradients)
        for quantity in self._trained():
            quantity.before_update(holdings, model.sharing, has_gradients)

    def _warn_of_parameters(self, block: Block, snapshot: _Snapshot) -> None:
        model, options = block.model, self._options
        if options.include is not None and self._notices.is_new("include"):
            names = [name for one in model.layers for name in dict.fromkeys((one.output_name or one.name, one.name))]
            names += [holding.name for holding in model.holdings]
            tags = [f"{row.folder}/{name}" for row in QUANTITIES for name in names]
            tags += [f"updates/{name}/ratio" for name in names]
            tags += [f"attention/{name}/{end}" for name in names for end in ("max_logit", "entropy")]
            tags += [tag for blob in snapshot.out.outputs for tag in (blob.name, f"activations/{blob.name}")]
            if not options.includes(*names, *tags) and not any(g.startswith("optimizer/") for g in options.include):
                self._notices.warn(f"include={options.include} matches no name; the model has {names[:6]} ...")
        if (
            len(block.masks) == 1
            and snapshot.out.outputs
            and not (block.mask_has_fitted or options.gradients_are_ready is not None)
        ):
            message = f"the mask's shape {tuple(block.masks[0].shape)} fits no activation, so padding is counted"
            self._notices.warn_once("mask", message)
        is_trained = any(holding.parameter.requires_grad for holding in model.holdings) and not snapshot.is_aside
        if options.gradients and options.gradients_are_ready is not False and is_trained and not snapshot.saw_gradients:
            message = f"watch saw no gradients at step {block.step}: call backward() inside watcher.step()"
            self._notices.warn_once("gradients", message)
