"""Scenes and probes, the two things that a watcher's parts share.

A *probe* is one of the things that a watcher does in a step: the full record, the search for the first NaN, the
vital signs, or a check. The *scene* is what all probes of a step know of it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from .._kernels import Soon
from .._records import Key
from .._session import Recorder
from ._layer_calls import Calls, Sight
from ._model import UNSCALED, Holding, Layer, Model, Output, Part, Scale
from ._model.identities import Identities
from ._steps import Pass, Reading, Step, Writing


@dataclass(eq=False)
class Scene:
    """One step of one model under one prefix."""

    step: Step
    prefix: str  # That of its blocks, and then the watcher's.
    is_aside: bool  # Whether its blocks have a prefix. Then it needs no backward pass.
    model: Model
    recorder: Recorder
    identities: Identities
    is_recorded: bool  # Whether it gets a full record.
    is_compared: bool  # Whether the ranks' weights are compared, with a full record or without.
    age: int  # The steps since the watcher's first.
    own_prefix: str  # `rank<R>/` if the model has ranks that the Summary lacks. It goes before what one rank has seen.
    current_pass: Callable[[], Pass | None]  # Where to note an output. None in a pass that does not count.
    backward_scale: Callable[[], Scale]  # The loss scale of the backward pass under way.
    has_optimizer: Callable[[], bool]  # Whether any holds the model's parameters.
    scaler: Any  # The one that was named, or that has been used for this model.
    masks: list[Tensor] = field(default_factory=list)  # Booleans. Each activation takes the one that fits it.
    records: list[tuple[Key, Any]] = field(default_factory=list)  # Those that are being written.
    suspects: frozenset[str] = frozenset()  # The layers whose calls a check wants to see.
    scale: Scale = UNSCALED  # That of the last backward pass.
    scales: dict[str, Scale] = field(default_factory=dict)  # By parameter, for gradients that hold another.

    @property
    def is_scaled(self) -> bool:
        """Whether the gradients overflow as a matter of course, in steps that are then skipped."""
        return self.scaler is not None and bool(self.scaler.is_enabled())

    def piece_of(self, name: str, part: Part) -> Soon[str | None]:
        """That of a part that goes with the parameter of this name."""
        return self.identities.piece_of(name) if part.is_presumed else part.piece

    def add(self, key: Key, record: Any) -> None:
        """While the step is being written. Its records are then handed over together, so the clock cannot part them."""
        self.records.append((key, record))

    def hand_over(self) -> None:
        records, self.records = self.records, []
        self.recorder.add_placed(records)

    def key(self, call: str, tag: str, writing: Writing, is_own: bool = False) -> Key:
        """`is_own` says that the point is of this rank's batch."""
        lead = self.own_prefix + self.prefix if is_own else self.prefix
        return self.recorder.key(call, lead + tag, writing.number)._replace(lap=writing.lap, repeat=writing.repeat)


class Probe:
    """What a watcher does in one step. Override what is needed. A failure in any method costs one warning."""

    subject: str  # What such a warning says is left out.
    needs_all_layers = False  # Whether to warn of layers whose calls are not seen.

    def begin_pass(self, begun: Pass | None, inputs: Any) -> None:
        """`begun` is None for one that only the search for NaN looks at."""

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        """Asked at the layer's first call in the step."""
        return ()

    def on_tap(self, layer: Layer, output: Output) -> None:
        pass

    def on_weights(self) -> None:
        """They are still those that the step starts from. It may come several times."""

    def begin_backward(self) -> None:
        """Before the pass changes most gradients."""

    def end_backward(self) -> None:
        pass

    def on_gradients(self, reading: Reading, parts: Mapping[str, Part]) -> None:
        """What it notes in the reading may yet be withdrawn."""

    def before_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        """Before an optimizer changes these. Its closure may yet make the gradients."""

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        pass

    def after_update_by_hand(self, holdings: Sequence[Holding]) -> None:
        """As a step ends that no optimizer was seen in: a few weights that have moved."""

    def after_other_update(self) -> None:
        """An optimizer that holds nothing of this model has stepped."""

    def pause(self, has_failed: bool) -> None:
        """The log is about to be flushed, or a pass has raised."""

    def end_block(self, has_failed: bool) -> None:
        self.pause(has_failed)

    def write(self, writing: Writing) -> None:
        pass

    def end(self) -> None:
        pass


class Instrument(Protocol):
    """What lasts of a probe from step to step. It makes the probes for each."""

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        """What it needs of each layer in any step."""

    def sees_each_step(self) -> bool:
        """Whether it needs those layers also in a step without a full record."""

    def probes_for(self, scene: Scene) -> Sequence[Probe]: ...

    def finish(self) -> None:
        """After the last step."""
