"""The page that `show` prints: verdicts first, then each tag's latest value and outline, with runs side by side."""

import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ..._base.display import first_few, number, padded, printable, width_of
from ..._overview import Anomaly
from ..._overview.findings import sentence_of
from ..._overview.tags import group_of
from ..terminal import shows_unicode
from .contents import Contents, Series
from .points import Kind
from .verdict import Verdict

_MOST_ROWS = 60  # With more, the layers' statistics are counted, not listed.
_MOST_ANOMALIES = 20
_LONGEST_KIND = 20
_WIDE_SPAN = 1000
_GAP = "  "
_LEAST_LABEL, _LEAST_CELLS, _MOST_CELLS = 20, 8, 24


def page(runs: Mapping[str, Contents], verdicts: Mapping[str, Verdict], globs: Sequence[str], width: int) -> str:
    width = max(width, 60)
    series = {name: run.series() for name, run in runs.items()}
    labels = {tag: _label(tag, run.kind(tag)) for name, run in runs.items() for tag in series[name]}
    folded = Counter(group_of(tag) for tag in labels) if not globs and len(labels) > _MOST_ROWS else Counter()
    if folded:
        labels = {tag: label for tag, label in labels.items() if group_of(tag) is None}
    notes = [f"{count:,} tags under {group}" for group, count in folded.items() if group]
    sections = [
        [line for name, run in runs.items() for line in _heading(name, run, width)],
        *_tables(series, labels, width),
        list(_wrapped(f"Choose with --tags GLOB from {', '.join(notes)}", width)) if notes else [],
    ]
    if others := list(dict.fromkeys(tag for run in runs.values() for tag in run.others())):
        sections.append(list(_wrapped(f"Not numbers: {first_few(others, 6)}", width)))
    elif globs and not labels:
        sections.append(list(_wrapped(f"No tag matches {' or '.join(globs)}", width)))
    opening = [_verdict(name if len(runs) > 1 else "", verdict, width) for name, verdict in verdicts.items()]
    return "\n\n".join("\n".join(lines) for lines in (*opening, *sections) if lines)


def _label(tag: str, kind: Kind) -> str:
    return _shown(tag) + (" (mean)" if kind is Kind.HISTOGRAM else "")


def _heading(name: str, run: Contents, width: int) -> Iterator[str]:
    if run.step is None:
        return _wrapped(f"{name}: no points", width)
    is_a_time = 0 < run.wall_time < 2**37
    written = time.strftime(", written %Y-%m-%d %H:%M:%S", time.localtime(run.wall_time)) if is_a_time else ""
    return _wrapped(f"{name}: step {run.step}{written}", width)


def _verdict(name: str, verdict: Verdict, width: int) -> list[str]:
    """`name` is empty if the page has only this run."""
    lines = _anomalies(name, verdict.anomalies, width) if verdict.anomalies else []
    for sentence in verdict.sentences:
        lines += _wrapped(f"{name}: {sentence}" if name else sentence, width)
    return lines


def _anomalies(name: str, findings: Sequence[Anomaly], width: int) -> list[str]:
    lines, shown = list(_wrapped(f"Anomalies in {name}" if name else "Anomalies", width)), findings[:_MOST_ANOMALIES]
    kinds = [_shown(found.kind).encode("ascii", "backslashreplace").decode()[:_LONGEST_KIND] for found in shown]
    digits, letters = max(len(str(found.step)) for found in shown), max(map(len, kinds))
    for found, kind in zip(shown, kinds, strict=True):
        lead = f"  step {found.step:>{digits}}  {kind:<{letters}}  "
        first, *rest = _wrapped(sentence_of(found), width - len(lead), indent="")
        lines += [lead + first, *(" " * len(lead) + line for line in rest)]
    if len(findings) > len(shown):
        lines.append(f"  and {len(findings) - len(shown):,} later ones")
    return lines


def _tables(runs: Mapping[str, Mapping[str, Series]], labels: Mapping[str, str], width: int) -> Iterator[list[str]]:
    """As many runs to a table as fit. The steps have a column where there is room."""
    latest = [series for run in runs.values() for tag, series in run.items() if tag in labels]
    if not latest:
        return
    digits = max(len("value"), *(len(number(series.value)) for series in latest))
    steps = max(len("step"), *(len(str(series.step)) for series in latest))
    longest = max(len("tag"), *map(width_of, labels.values()))
    least_label, names = min(longest, _LEAST_LABEL), list(runs)
    fixed = 2 * len(_GAP) + digits
    abreast = min(len(names), max((width - least_label) // (fixed + _LEAST_CELLS), 1))
    if min(longest, 2 * _LEAST_LABEL) + abreast * (fixed + _LEAST_CELLS + len(_GAP) + steps) <= width or abreast == 1:
        fixed += len(_GAP) + steps
    else:
        steps = 0
    cells = min(max((width - longest) // abreast - fixed, _LEAST_CELLS), _MOST_CELLS)
    label_width = min(longest, width - abreast * (fixed + cells))
    for first in range(0, len(names), abreast):
        group, lines = names[first : first + abreast], list[str]()
        if len(names) > 1:
            lines += _titles(group, label_width, fixed + cells - len(_GAP))
        lines += _row("tag", label_width, [_cell("step", steps, "value", digits, "", cells)] * len(group), width)
        for tag, label in labels.items():
            if any(tag in runs[name] for name in group):
                columns = [_column(runs[name].get(tag), steps, digits, cells) for name in group]
                lines += _row(label, label_width, columns, width)
        yield lines


def _titles(names: Sequence[str], label_width: int, column_width: int) -> Iterator[str]:
    pieces = [list(_wrapped(name, column_width, indent="")) for name in names]
    for line in range(max(map(len, pieces))):
        texts = [padded(piece[line] if line < len(piece) else "", column_width) for piece in pieces]
        yield _GAP.join([" " * label_width, *texts]).rstrip()


def _column(series: Series | None, steps: int, digits: int, cells: int) -> str:
    if series is None:
        return _cell("", steps, "-", digits, "", cells)
    return _cell(str(series.step), steps, number(series.value), digits, _sparkline(series.outline(cells)), cells)


def _cell(step: str, steps: int, value: str, digits: int, outline: str, cells: int) -> str:
    return (step.rjust(steps) + _GAP if steps else "") + value.rjust(digits) + _GAP + outline.ljust(cells)


def _row(label: str, label_width: int, columns: Sequence[str], width: int) -> Iterator[str]:
    """A label that is too long has lines of its own, so that it stays whole."""
    if width_of(label) > label_width:
        yield from _wrapped(label, width)
        label = ""
    yield _GAP.join([padded(label, label_width), *columns]).rstrip()


def _sparkline(means: Sequence[float]) -> str:
    bars = "▁▂▃▄▅▆▇█" if shows_unicode() else "_.-:=+*#"
    heights = iter(_heights([mean for mean in means if math.isfinite(mean)]))
    return "".join(bars[next(heights)] if math.isfinite(mean) else "!" for mean in means)


def _heights(values: Sequence[float]) -> list[int]:
    """From 0 to 7. Values that span many decades go by their logarithm, or only the greatest would show."""
    sizes = sorted(abs(value) for value in values if value)
    if not sizes:
        return [0] * len(values)
    # One value near zero does not make a wide span, least of all in a series that changes its sign.
    small = sizes[len(sizes) // 4] if min(values) < 0 < max(values) else sizes[min(1, len(sizes) // 3)]
    if sizes[-1] <= _WIDE_SPAN * small:
        halves = [value / 2 for value in values]  # So that their span cannot overflow.
        least, greatest = min(halves), max(halves)
        span = greatest - least if greatest - least > 1e-12 * abs(greatest) else math.inf
        return [round((half - least) / span * 7) for half in halves]
    decades = [math.copysign(math.log10(max(abs(value), small)) - math.log10(small), value) for value in values]
    least, greatest = min(decades), max(decades)
    heights = [round((decade - least) / (greatest - least) * 7) for decade in decades]
    # Over a hundred decades, the first ten would round to nothing. So what has left the calm end is off that end's bar.
    pairs = zip(heights, decades, strict=True)
    if abs(least) <= abs(greatest):
        return [max(height, 1) if decade - least > 0.5 else height for height, decade in pairs]
    return [min(height, 6) if greatest - decade > 0.5 else height for height, decade in pairs]


def _shown(text: str) -> str:
    """As the terminal will get it, so that its width is known."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _wrapped(text: str, width: int, indent: str = "  ") -> Iterator[str]:
    """Broken at spaces where it has any. Unlike textwrap, this knows that some characters are two columns wide."""
    rest, lead = _shown(text), ""
    while width_of(lead + rest[: 2 * width]) > width:
        end = width
        while width_of(lead + rest[:end]) > width:
            end -= 1
        space = rest.rfind(" ", 1, end + 1)
        yield lead + rest[: space if space > 0 else end]
        rest, lead = rest[space + 1 if space > 0 else end :], indent
    yield lead + rest
