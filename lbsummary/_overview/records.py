"""Turns the merged records of a running job into what the rules are told."""

from __future__ import annotations

import math

import numpy as np

from .._records import Key, Record
from .._records.dropin import Mean, Number
from .._records.ranks import Ranks
from .._records.scalars import Scalar, Total
from .._records.tensors import STATS, UNSHOWN, Copy, Shards
from .._records.variants import odd_and_usual
from .._records.vitals import ABSENT, INF, NAN, Gradients, Layout, Vitals, differences, total_of
from .._stats import STATISTICS, Moments, Need
from .observations import NUMBER, Leader, Observation, Signs, Split, Vector
from .tags import ACTIVATION_GRADIENTS, ATTENTION, GRADIENT_NORM, GRADIENTS, TOTAL_NORM, tensor_of

_MOST_LAYOUTS = 256


def observation_of(key: Key, record: Record, ranks: int) -> Observation | None:
    """None for a record that holds no numbers. `ranks` is the size of the job."""
    tag = f"{key.run}/{key.tag}" if key.run else key.tag
    if isinstance(record, Copy):
        return _of_copy(tag, key.call, record, ranks)
    if isinstance(record, Shards):
        observation = _of_shards(tag, key.call, record)
    elif isinstance(record, Ranks):
        observation = _of_ranks(tag, record)
    elif isinstance(record, Scalar | Total | Mean | Number) and (number := record.number) is not None:
        observation = Observation(tag, {NUMBER: number}, bad_ranks=getattr(record, "nonfinite_ranks", ()))
    else:
        return None
    if observation is not None and observation.bad_ranks and ranks == 1:
        return observation._replace(bad_ranks=())
    return observation


def _of_copy(tag: str, call: str, copy: Copy, ranks: int) -> Observation | None:
    if copy.is_left_out or (own := _of_shards(tag, STATS if call == UNSHOWN else call, copy.shards)) is None:
        return None
    # A rank whose calls came in several rounds was compared by a part of its copy.
    is_compared = 1 < copy.ranks <= ranks
    split = None
    if copy.variants and is_compared:
        odd, usual = odd_and_usual(copy.variants)
        split = Split(odd.rank, usual.rank)
    return own._replace(
        statistics={} if call == UNSHOWN else own.statistics,
        leaders=(),
        bad_ranks=copy.nonfinite_ranks if copy.variants else (),
        is_copy=is_compared,
        split=split,
    )


def _of_shards(tag: str, call: str, shards: Shards) -> Observation | None:
    moments = shards.measurement.moments
    if not moments.size or shards.remainder:
        return None
    magnitude, rank, runner_up = shards.peak
    leaders = [Leader(magnitude, rank), Leader(runner_up, -1)] if runner_up >= 0 else []
    statistics = _statistics_of(moments, shards.selection.need if call == STATS else Need.RANGE)
    tensor, value_of = tensor_of(tag), STATISTICS[call].value if call in STATISTICS else None
    is_a_layers = tensor.is_of_a_layer and tensor.family != ATTENTION and call != "mean"
    if value_of is not None and not is_a_layers and (number := value_of(shards.measurement)) is not None:
        counts = {"nan_count": moments.nans, "inf_count": moments.infs}
        # A tag with one chart goes by that chart's numbers.
        statistics = {NUMBER: number} if call == "mean" else {NUMBER: number, "absmax": abs(number), **counts}
        is_comparable = moments.least >= 0 and call in ("mean", "max") and not tag.endswith(TOTAL_NORM)
        leaders = leaders if is_comparable else _scaled(leaders, abs(number))
    fingerprint = moments if moments.size > 1 and not moments.nonfinite else None
    return Observation(tag, statistics, fingerprint, leaders, shards.nonfinite_ranks)


def _scaled(leaders: list[Leader], number: float) -> list[Leader]:
    """With the first at the chart's number, since their own values are those of elements."""
    if not leaders or not leaders[0].value:
        return []
    return [Leader(number * (leader.value / leaders[0].value), leader.rank) for leader in leaders]


def _statistics_of(moments: Moments, need: Need) -> dict[str, float]:
    statistics = {"absmax": float(moments.magnitude), "nan_count": moments.nans, "inf_count": moments.infs}
    if moments.nonfinite:
        statistics |= {"absmax": 0.0, "max": math.nan if (top := moments.maximum()) is None else top}
    elif need >= Need.MOMENTS:
        statistics["rms"] = moments.root_mean_square
    return statistics


def _of_ranks(tag: str, record: Ranks) -> Observation | None:
    moments = record.measurement.moments
    if (mean := moments.mean()) is None:
        return None
    leaders = sorted((Leader(*band) for band in record.bands.values()), reverse=True)
    statistics = {NUMBER: mean, **_statistics_of(moments, Need.RANGE)}
    return Observation(
        tag, statistics, None, leaders, record.nonfinite_ranks, is_of_each_rank=True, is_time=record.is_time
    )


class SignReader:
    """Reads the records of vital signs, which bring their names only when those are new."""

    def __init__(self) -> None:
        self._layouts: dict[Layout, tuple[str, ...]] = {}

    def signs_of(self, step: int, vitals: Vitals) -> Signs | None:
        """None for a step without a backward pass, such as an evaluation's."""
        self._remember(vitals)
        signs = self._local_signs(step, vitals)
        backward = (name.startswith((GRADIENTS, ACTIVATION_GRADIENTS)) for name in signs.names)
        if not vitals.norms and not (signs.values[0, list(backward)] > ABSENT).any():
            return None
        chosen = vitals.chosen_gradients()
        signs = self._with_copies_compared(signs, vitals)
        if (total := total_of(chosen)) is None:
            return signs
        column = np.full((len(signs.values), 1), ABSENT)
        column[0] = NAN if math.isnan(total) else min(total, INF)
        parameters, norms = self._by_parameter(chosen)
        return signs._replace(
            names=(*signs.names, GRADIENT_NORM),
            values=np.hstack([signs.values, column]),
            ranks=np.hstack([signs.ranks, np.full(column.shape, -1)]),
            parameters=parameters,
            norms=norms,
        )

    def _remember(self, vitals: Vitals) -> None:
        used = [*vitals.signs, *(slot.layout for slot in vitals.norms)]
        self._layouts |= vitals.names
        self._layouts |= {layout: self._layouts.pop(layout) for layout in used if layout in self._layouts}
        while len(self._layouts) > max(_MOST_LAYOUTS, 2 * len(used)):  # The least lately used is forgotten.
            del self._layouts[next(iter(self._layouts))]

    def _local_signs(self, step: int, vitals: Vitals) -> Signs:
        """Ranks with other layers than most are other stages of a pipeline, and have no sign in common with them."""
        signs = Signs(step, (), np.empty((1, 0)), np.empty((1, 0), np.int64), is_scaled=vitals.is_scaled)
        if known := [layout for layout in vitals.signs if layout in self._layouts]:
            layout = max(known, key=lambda layout: len(vitals.signs[layout].values))
            values, ranks = vitals.signs[layout]
            signs = signs._replace(names=self._layouts[layout], values=values, ranks=ranks, batches=vitals.batches)
        return signs

    def _names_of(self, gradients: Gradients) -> tuple[str, ...]:
        """Empty if they are not known."""
        return self._layouts.get(gradients.layout, ())[gradients.start :][: len(gradients.norms.values)]

    def _by_parameter(self, chosen: list[Gradients]) -> tuple[tuple[str, ...], Vector]:
        if len(chosen) == 1 and (names := self._names_of(chosen[0])):
            return names, chosen[0].norms.values
        norms: dict[str, float] = {}
        for gradients in chosen:
            for name, norm in zip(self._names_of(gradients), gradients.norms.values.tolist(), strict=False):
                norms[name] = math.hypot(norms[name], norm) if name in norms else norm
        return tuple(norms), np.array(list(norms.values()))

    def _with_copies_compared(self, signs: Signs, vitals: Vitals) -> Signs:
        copies, split, differing = vitals.applied_copies(), None, list[str]()
        for gradients in copies:
            if not gradients.norms.agree:
                odd, usual = odd_and_usual(gradients.norms.variants)
                is_apart = differences(usual.value, odd.value, gradients.norms.tolerance)
                differing += [name for name, apart in zip(self._names_of(gradients), is_apart, strict=False) if apart]
                split = Split(odd.rank, usual.rank)
        averaged = None
        if (pair := vitals.averaged_shards()) is not None:
            usual_rank, odd_rank = sorted(gradients.norms.variants[0].rank for gradients in pair)
            averaged = Split(odd_rank, usual_rank)
        return signs._replace(
            are_compared=bool(copies), split=split, differing=tuple(differing), averaged_shards=averaged
        )
