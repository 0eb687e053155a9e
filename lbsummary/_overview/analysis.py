"""Takes a run step by step, shows it to the rules, and reduces all that they find to one line for each cause."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._records.mistakes import Mistake
from . import thresholds as limits
from .causes import Causes
from .family import Family, Level
from .findings import Finding
from .observations import NUMBER, Leader, Observation, Signs, level_of
from .rules import RULES
from .rules.base import Run, Seen
from .rules.nonfinite import is_bad
from .signs import SignHistory
from .tags import (
    ACTIVATION_GRADIENTS,
    ATTENTION,
    GRADIENT_NORM,
    GRADIENTS,
    LOSS,
    OPTIMIZER,
    TENSORS,
    TOTAL_NORM,
    UPDATES,
    WEIGHTS,
    Meaning,
    Tensor,
    meaning_of,
    tensor_of,
)

_MOST_TURNS = 8
_SIGNS = {Meaning.LOSS: LOSS, Meaning.GRADIENT_NORM: GRADIENT_NORM}


class _Role(NamedTuple):
    """What is done with a tag's points."""

    tensor: Tensor
    is_checked: bool
    sign: str | None  # What it is checked for spikes as.
    names_ranks: bool  # Of a watched model's weights and gradients, the rank that holds a shard says nothing.


class Analysis:
    """The state of all rules for one run. Its memory grows with the number of tags, and not with that of steps."""

    def __init__(self, checks_everything: bool = True) -> None:
        """Unless it `checks_everything`, only layers are for all rules, and only once a watcher has claimed some."""
        self.checks_everything = checks_everything
        self.claims: Mapping[str, bool] = {}  # Replaced, not changed, as another thread may add one.
        self.run = Run()
        self._histories: dict[tuple[str, str], list[SignHistory]] = {}  # By prefix, and by the tag of a number.
        self.passed_over: set[str] = set()  # Tags whose next point need not be added, unless something is wrong in it.
        self._rules = [rule(self.run) for rule in RULES]
        self._roles: dict[tuple[str, bool], _Role] = {}
        self._roles_are_for: tuple[object, bool] = self.claims, checks_everything
        self._latest: dict[str, tuple[int, int]] = {}  # The lap and the step, by tag.
        self._lines: list[Finding] = []
        self._version = 0

    @property
    def histories(self) -> list[SignHistory]:
        return [history for known in self._histories.values() for history in known]

    def claim(self, prefix: str, is_checked: bool) -> None:
        """The layers' tags with this prefix are one watcher's own."""
        self.claims = {**self.claims, prefix: is_checked}
        self.passed_over = set()

    def owner_of(self, tag: str) -> str | None:
        return max((prefix for prefix in self.claims if tag.startswith(prefix)), key=len, default=None)

    def add(self, step: int, observations: Iterable[Observation], lap: int = 0) -> list[Seen]:
        """Some or all of a step's points, in the order of recording. `lap` counts how often the steps have gone back.

        Within a lap, a tag's point replaces those from its step on.
        """
        self.run.ledger.lap = lap
        if self._roles_are_for != (self.claims, self.checks_everything):
            self._roles, self._roles_are_for = {}, (self.claims, self.checks_everything)
        points, losses, rewound, has_new_tags = [], [], set(), False
        for observation in observations:
            role, latest = self._role_of(observation), self._latest.get(observation.tag)
            self._latest[observation.tag] = lap, step
            if latest is None:
                has_new_tags = True
            elif latest >= (lap, step):
                rewound.add(observation.tag)
            points.append(point := Seen(observation, _level_of(observation, role), latest is None, role.is_checked))
            if role.sign is not None and not is_bad(point):
                losses.append((role.sign, observation))
            if not role.is_checked:
                self._pass_over_if_fine(point)
        if rewound:
            self.run.ledger.rewind(step, lambda finding: finding.tag in rewound)
        if has_new_tags:
            self._note_order(points)
        for rule in self._rules:
            rule.on_points(step, points)
        self._add_layers(step, points)
        for sign, observation in losses:
            self._show_signs("", observation.tag, _signs_of(step, sign, observation))
        return points

    def add_signs(self, prefix: str, signs: Signs, lap: int = 0) -> None:
        """A watcher's."""
        ledger, tag = self.run.ledger, prefix + LOSS
        ledger.lap = lap
        if signs.is_scaled:
            self.run.scaled.add(prefix)
        if self._latest.get(tag, (-1, 0)) >= (lap, signs.step):
            ledger.rewind(signs.step, lambda finding: finding.is_of_a_model and finding.tag.startswith(prefix))
        self._latest[tag] = lap, signs.step
        self._show_signs(prefix, "", signs)

    def add_mistake(self, prefix: str, mistake: Mistake, rank: int | None) -> None:
        for rule in self._rules:
            rule.on_mistake(prefix, mistake, rank)

    def findings(self) -> list[Finding]:
        """The earliest first, and the likely origin before its effects. It is the same list until that changes."""
        for rule in self._rules:
            rule.conclude()
        ledger = self.run.ledger
        if ledger.version != self._version:
            strides = {key: family.stride for key, family in self.run.families.items()}
            lines = Causes(self.run.order, strides).lines(ledger)
            last_places = {line.kind: place for place, line in enumerate(lines)}
            for kind, place in last_places.items():
                if ledger.unlisted[kind]:
                    lines[place] = dataclasses.replace(lines[place], unlisted=ledger.unlisted[kind])
            self._lines, self._version = lines, ledger.version
        return self._lines

    def _role_of(self, observation: Observation) -> _Role:
        key = observation.tag, NUMBER in observation.statistics
        return self._roles.get(key) or self._roles.setdefault(key, self._new_role(*key))

    def _new_role(self, tag: str, is_number: bool) -> _Role:
        owner = self.owner_of(tag)
        tensor = tensor_of(tag, owner or "")
        is_a_watchers = bool(self.claims) and (tensor.is_of_a_layer or tag.endswith(TOTAL_NORM))
        if tensor.family in (UPDATES, OPTIMIZER) and (is_a_watchers or tag.endswith("/ratio")):
            return _Role(tensor, False, None, False)
        is_logit = tensor.family == ATTENTION and tag.endswith("/max_logit")
        if not is_logit and (is_number or tensor.family in (ATTENTION, UPDATES, OPTIMIZER, TENSORS)):
            is_checked = self.checks_everything and not is_a_watchers
            sign = _SIGNS.get(meaning_of(tag)) if is_checked and is_number and not tensor.is_of_a_layer else None
            return _Role(Tensor("", TENSORS, tag), is_checked, sign, not is_a_watchers)
        is_checked = self.checks_everything or any(self.claims.values()) if owner is None else self.claims[owner]
        is_sharded = bool(self.claims) and tensor.family in (WEIGHTS, GRADIENTS, ACTIVATION_GRADIENTS)
        return _Role(tensor, is_checked, None, not is_sharded)

    def _pass_over_if_fine(self, point: Seen) -> None:
        if is_bad(point):
            self.passed_over.discard(point.observation.tag)
        else:
            self.passed_over.add(point.observation.tag)

    def _note_order(self, points: Sequence[Seen]) -> None:
        for (prefix, family), members in _by_family(points).items():
            names = [point.tensor.name for point in members]
            self.run.order.note(prefix, family, names, is_from_the_start=not all(one.is_first for one in members))

    def _add_layers(self, step: int, points: Sequence[Seen]) -> None:
        layers = [point for point in points if point.is_checked and point.tensor.is_of_a_layer]
        for key, members in _by_family(layers).items():
            family = self.run.families.get(key) or self.run.families.setdefault(key, Family(*key))
            tracks = family.add(step, [point.level for point in members if point.observation.statistics])
            for rule in self._rules:
                rule.on_layers(family, tracks)

    def _history_for(self, prefix: str, own_tag: str, signs: Signs) -> SignHistory:
        """Optimizers that take turns, as an actor's and a critic's, have nothing to learn from each other."""
        known = self._histories.setdefault((prefix, own_tag), [])
        fitting = [one for one in known if one.fits(signs)]
        if not fitting and len(known) < _MOST_TURNS:
            known.append(SignHistory(prefix, own_tag))
        chosen = min(fitting or known[-1:], key=lambda one: one.waited)
        for other in known:
            if other is not chosen:
                other.waited += 1
        return chosen

    def _show_signs(self, prefix: str, own_tag: str, signs: Signs) -> None:
        history = self._history_for(prefix, own_tag, signs)
        history.begin(signs)
        for rule in self._rules:
            rule.on_signs(history)
        history.end()


def _level_of(observation: Observation, role: _Role) -> Level:
    level, basis = level_of(observation.statistics, role.tensor.family)
    bad_ranks, leaders, rank = observation.bad_ranks, observation.leaders, None
    if bad_ranks and level is not None and level < math.inf:  # They are not those of the point that is written.
        level, basis = math.nan, ""
    if observation.is_time:
        level = None
    elif not (role.names_ranks or observation.is_copy):
        rank = None
    elif bad_ranks:
        rank = bad_ranks[0] if len(bad_ranks) == 1 else None
    elif len(leaders) > 1 and leaders[0].value > limits.STANDS_OUT * abs(leaders[1].value):
        rank = leaders[0].rank
    return Level(role.tensor, level, basis, rank, observation.fingerprint)


def _signs_of(step: int, sign: str, observation: Observation) -> Signs:
    leaders = observation.leaders[:2] or [Leader(observation.statistics[NUMBER], -1)]
    values, ranks = np.array([[one.value] for one in leaders], float), np.array([[one.rank] for one in leaders])
    return Signs(step, (sign,), values, ranks)


def _by_family(points: Iterable[Seen]) -> dict[tuple[str, str], list[Seen]]:
    groups: dict[tuple[str, str], list[Seen]] = {}
    for point in points:
        groups.setdefault((point.tensor.prefix, point.tensor.family), []).append(point)
    return groups
