"""The cards at the top of TensorBoard: a heat map for each family of tensors, and the anomalies."""

import math
import time
from collections.abc import Iterator

from .._base.display import printable
from .._base.notices import Notices
from .._flushing import Answer, Plugin
from .._flushing.plugins import Plugins
from .._records import Batch, Key, Record
from .._records.images import Picture
from .._records.tensors import STATS, Copy, Shards, with_pieces_joined
from .._records.text import Text, fenced
from .analysis import Analysis
from .findings import Anomaly, Finding
from .history import History
from .levels import level_of_moments
from .tags import FAMILIES, Tensor, tensor_of

_FOLDER = "_overview/"
# Drawing the maps takes about as long as recording and writing 400 small tensors.
_TENSORS_A_DRAWING = 10_000
_SECONDS_TO_WAIT = 30.0
_DRAWINGS_FOR_NEWS = 3  # At once. Each regular drawing earns one back.
_MOST_MARKS = 4


class Overview(Plugin[Record]):
    """Observes the merged records on the writer's thread. Other threads only call `claim` and `anomalies`."""

    name = "overview"

    def __init__(self, notices: Notices) -> None:
        self.analysis = Analysis()
        self._notices = notices
        self._histories = {family: History() for family in FAMILIES}
        self._tensors: dict[str, Tensor | None] = {}
        self._claims: dict[str, bool] = {}  # Replaced, not changed, as the writer's thread reads it.
        self._findings: list[Finding] = []
        self._step = 0
        self._seen = self._seen_when_drawn = 0  # Tensors.
        self._drawn_at = -math.inf
        self._drawn: list[Anomaly] = []
        self._listed: list[Finding] | None = None
        self._spare_drawings = _DRAWINGS_FOR_NEWS

    @classmethod
    def of(cls, plugins: Plugins, notices: Notices) -> "Overview":
        """That of a Summary. All its watchers share one, so that the stages of a pipeline are on one map."""
        if (overview := next((plugin for plugin in plugins if isinstance(plugin, cls)), None)) is None:
            plugins.add(overview := cls(notices))
        return overview

    def claim(self, prefix: str, is_shown: bool) -> None:
        """The tags with this prefix are one watcher's own."""
        self._claims = self._claims | {prefix: is_shown}

    def anomalies(self, prefix: str) -> list[Anomaly]:
        """Without those of the other watchers on this rank. Those of other ranks' watchers are everybody's."""
        owners = (prefix, None) if self._claims[prefix] else ()
        return [found.anomaly for found in self._findings if self._owner(found.tag) in owners]

    def process(self, own: Batch, points: Batch, last: bool) -> Answer:
        return Answer(self._cards(points, last) if any(self._claims.values()) else {})

    def _cards(self, batch: Batch, last: bool) -> Batch:
        if frames := self._frames(batch):
            for (step, prefix, family), levels in sorted(frames.items(), key=lambda frame: frame[0][0]):
                self.analysis.add(prefix, family, step, levels)
                self._histories[family].add(prefix, step, levels)
                self._step, self._seen = max(step, self._step) if self._seen else step, self._seen + len(levels)
            self._findings = self.analysis.findings()
        if self._seen == self._seen_when_drawn or not (frames or last):
            return {}
        cards = dict(self._maps()) if last or self._is_time_to_draw() else {}
        if self._listed is None or (self._findings != self._listed and (cards or self._has_news(self._listed))):
            self._listed = self._findings
            cards[self._key("text", "anomalies")] = Text(time.time(), (0, 0), _text_of(self._findings))
        return cards

    def _frames(self, batch: Batch) -> dict[tuple[int, str, str], dict[str, float | None]]:
        """The levels by step, prefix and family."""
        frames: dict[tuple[int, str, str], dict[str, float | None]] = {}
        for key, record in with_pieces_joined(batch).items():
            if key.call != STATS or (isinstance(record, Copy) and record.is_left_out):
                continue
            if key.tag not in self._tensors:
                owner = self._owner(key.tag)
                self._tensors[key.tag] = (
                    tensor_of(key.tag, owner or "") if owner is None or self._claims[owner] else None
                )
            shards = record.shards if isinstance(record, Copy) else record
            if (tensor := self._tensors[key.tag]) and isinstance(shards, Shards) and shards.measurement.moments.size:
                level = level_of_moments(shards.measurement.moments, tensor.family, shards.selection.need)
                frames.setdefault((key.step, tensor.prefix, tensor.family), {})[tensor.name] = level
        return frames

    def _owner(self, tag: str) -> str | None:
        return max((prefix for prefix in self._claims if tag.startswith(prefix)), key=len, default=None)

    def _has_news(self, known: list[Finding]) -> bool:
        return [found.anomaly for found in self._findings] != [found.anomaly for found in known]

    def _is_time_to_draw(self) -> bool:
        new = self._seen - self._seen_when_drawn
        has_doubled = new >= self._seen_when_drawn and time.monotonic() - self._drawn_at >= _SECONDS_TO_WAIT
        if new >= _TENSORS_A_DRAWING or has_doubled:
            self._spare_drawings = min(self._spare_drawings + 1, _DRAWINGS_FOR_NEWS)
            return True
        if self._spare_drawings and [found.anomaly for found in self._findings] != self._drawn:
            self._spare_drawings -= 1
            return True
        return False

    def _maps(self) -> Iterator[tuple[Key, Record]]:
        self._seen_when_drawn, self._drawn_at = self._seen, time.monotonic()
        self._drawn = [found.anomaly for found in self._findings]
        for family in FAMILIES:
            try:
                if (picture := self._map(family)) is not None:
                    yield self._key("image", family), picture
            except Exception as error:  # The anomalies are still worth having.
                self._notices.failed("maps", "the overview's maps cannot be drawn, and are left out", error)

    def _map(self, family: str) -> Picture | None:
        from .heatmap import Mark, heat_map  # Only rank 0 needs Pillow.

        history = self._histories[family]
        orders = [(prefix, of[family].order) for prefix, of in self.analysis.families.items() if family in of]
        keys = [(prefix, name) for prefix, order in orders for name in order.places if (prefix, name) in history]
        if not keys:
            return None
        marks = [
            Mark(keys.index((tensor.prefix, tensor.name)), found.step, found.kind)
            for found in self._findings
            if (tensor := found.tensor) and tensor.family == family
        ][:_MOST_MARKS]
        title = f"{family.capitalize()} by layer and step ({len(keys):,} in all)"
        names = [prefix + name for prefix, name in keys]
        picture = heat_map(title, names, history.grid(keys), marks, history.last_step)
        return Picture(time.time(), (0, 0), (picture.height, picture.width, 3, picture.tobytes()), "PNG")

    def _key(self, call: str, name: str) -> Key:
        self._notices.is_new(("steps", _FOLDER + name))  # A step may be drawn again, and needs no warning of that.
        return Key(call, _FOLDER + name, self._step)


def _text_of(findings: list[Finding]) -> bytes:
    lines = [f"step {found.step}  {found.kind:<9}  {printable(found.tag)}: {found.evidence}" for found in findings]
    return fenced("\n".join(lines).encode()) if lines else b"No anomalies."
