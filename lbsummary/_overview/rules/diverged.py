"""Diverged: ranks should hold copies of a tensor, and they differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..findings import DIVERGED, Finding
from ..observations import Split
from ..signs import SignHistory
from ..tags import GRADIENTS, TOTAL_NORM, WEIGHTS, Tensor
from .base import Rule, Run, Seen

_ADVICE = {
    GRADIENTS: "Check that all ranks average each gradient, call DDP's wrapper, and skip no update",
    WEIGHTS: "Check that all ranks make the same updates, and that none changes or loads weights by itself",
}
_NEVER_BROADCAST = "Broadcast the weights before the first step"
_IF_SHARDS = "If they are shards, pass replicated=False"


@dataclass
class _Episode:
    """A time during which some of a model's copies differ."""

    finding: Finding
    apart: set[str]  # The tags that do now.
    ever: set[str] = field(default_factory=set)


class Divergences(Rule):
    """The copies are farther apart than rounding explains. All that follows is one line, until they are equal again.

    Weights are also copies if the ranks average all their gradients, even though they were never equal.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._last_equal: dict[str, int] = {}  # The step, by tag.
        self._episodes: dict[str | None, _Episode] = {}  # By prefix. None is for all tags that are no layer's.
        self._never_equal: set[str] = set()  # Prefixes.

    def on_points(self, step: int, points: Sequence[Seen]) -> None:
        apart: dict[str | None, list[tuple[Tensor, Split]]] = {}
        for point in points:
            observation, tensor = point.observation, point.tensor
            if not observation.is_copy or observation.tag.endswith(TOTAL_NORM):
                continue
            owner = tensor.prefix if tensor.is_of_a_layer else None
            if observation.split is None:
                self._agree(owner, observation.tag, step)
            elif not self.ledger.is_expected(DIVERGED, tensor):
                apart.setdefault(owner, []).append((tensor, observation.split))
        for owner, found in apart.items():
            tensor, split = min(found, key=lambda pair: self.run.order.position(pair[0]))
            self._differ(owner, step, tensor, split, {one.tag for one, _ in found}, tensor.tag)

    def on_signs(self, history: SignHistory) -> None:
        signs, prefix = history.now, history.prefix
        all_gradients = f"{prefix}{GRADIENTS}/"
        if signs.split is not None:
            tensors = [Tensor(prefix, GRADIENTS, name) for name in signs.differing]
            if tensors := [tensor for tensor in tensors if not self.ledger.is_expected(DIVERGED, tensor)]:
                tags = {tensor.tag for tensor in tensors}
                self._differ(prefix, signs.step, tensors[-1], signs.split, tags, all_gradients)
                episode = self._episodes[prefix]
                episode.apart = episode.apart - tags | {all_gradients}
        elif signs.are_compared:
            self._agree(prefix, all_gradients, signs.step)
        is_news = signs.parameters and prefix not in self._never_equal
        if signs.averaged_shards is not None and is_news and history.ranks_differ(GRADIENTS):
            self._never_equal.add(prefix)
            odd, usual = signs.averaged_shards
            text = f"the ranks average their gradients, but its weights were never those of rank {usual}"
            tensor = Tensor(prefix, WEIGHTS, signs.parameters[0])
            self.ledger.add(Finding(signs.step, DIVERGED, tensor, f"{text}. {_NEVER_BROADCAST}", odd, is_exact=True))

    def _agree(self, owner: str | None, key: str, step: int) -> None:
        self._last_equal[key] = step
        if (episode := self._episodes.get(owner)) is not None:
            episode.apart.discard(key)

    def _differ(self, owner: str | None, step: int, tensor: Tensor, split: Split, tags: set[str], key: str) -> None:
        """`key` is what the time of the last agreement is kept under."""
        episode = self._episodes.get(owner)
        # Gradients may differ at one step and agree at the next. The weights that they have left come later.
        is_aftermath = episode is not None and (bool(episode.apart) or (owner is not None and not tags <= episode.ever))
        if episode is None or not is_aftermath:
            last = self._last_equal.get(key)
            when = "they have not been seen equal" if last is None else f"they were last equal at step {last}"
            advice = _ADVICE.get(tensor.family, _IF_SHARDS)
            text = f"its copy differs from rank {split.usual}'s. {when.capitalize()}. {advice}"
            finding = Finding(step, DIVERGED, tensor, text, split.odd, others=len(tags) - 1, is_exact=True)
            episode = self._episodes[owner] = _Episode(self.ledger.add(finding), set())
        episode.apart |= tags
        episode.ever |= tags
