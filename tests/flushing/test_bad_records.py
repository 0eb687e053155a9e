"""One bad record costs only its own point, and users' text stays text in warnings."""

import dataclasses
import math
import time

import numpy as np
import pytest

from lbsummary import Summary, SummaryWarning
from lbsummary._flushing import Plugin
from lbsummary._kernels import Later
from lbsummary._records import Key, merge_batches, wire
from lbsummary._records.base import Plain
from lbsummary._records.batch import Broken
from lbsummary._records.scalars import Scalar, Total
from lbsummary._records.tensors import Copy, Shards
from lbsummary._records.text import Text
from lbsummary._stats import Measurement, Moments
from lbsummary._summary import recorder_of
from reading import Log

GOOD = Shards(0.0, Measurement(Moments.of_number(1.0)))
BAD = Shards(0.0, Measurement(None))
CASES = {
    "merge": [(None, Total(0.0, 1)), (None, Total(0.0, None))],
    "merge of many keys at once": [(None, GOOD), (None, BAD), (None, GOOD)],
    "two kinds": [(None, Scalar(0.0, (0, 0), 1.0)), (None, Text(0.0, (0, 1), b""))],
    "one piece": [("a", Copy(GOOD, 0, 0.0)), ("b", Copy(BAD, 0, 0.0)), ("b", Copy(GOOD, 1, 0.0))],
    "joining pieces": [("a", Copy(GOOD, 0, 0.0)), ("b", Copy(BAD, 0, 0.0))],
    "time": [(None, Scalar("noon", (0, 0), 1.0))],
    "fetch": [(None, Later(lambda: 1 / 0, 0))],
}


@pytest.mark.guarded
@pytest.mark.parametrize("flush_secs", [None, 1000])
@pytest.mark.parametrize("case", CASES)
def test_a_bad_record_costs_only_its_point(tmp_path, case, flush_secs):
    with pytest.warns(SummaryWarning, match="'bad' .* left out") as caught:
        with Summary(tmp_path, flush_secs=flush_secs) as summary:
            for step in range(2):
                for piece, record in CASES[case]:
                    recorder_of(summary).add(Key("mean", "bad", step, piece), record)
                    summary.reduce_stats("good", [1.0, 3.0], step)
                summary.flush()
    log = Log(tmp_path)
    assert len(caught) == 1 and "bad" not in log.tags and log.series("good/mean") == [(0, 2), (1, 2)]


def test_a_record_that_cannot_travel_takes_its_whole_point_and_no_other(monkeypatch):
    good, unsent, unread = (Key("sum", tag, 0) for tag in "abc")
    text = Text(0.0, (0, 0), b"")
    message = wire.encode({good: GOOD, unsent: Total(0.0, object()), unread: text})
    monkeypatch.setattr(Text, "from_wire", None)
    merged = merge_batches([{good: GOOD, unsent: Total(0.0, 1), unread: text}, wire.decode(message)])
    arrived = wire.decode(wire.encode(merged))
    assert [type(record) for record in arrived.values()] == [Shards, Broken, Broken]
    assert arrived[good].measurement.moments.size == 2
    assert "encoded" in arrived[unsent].cause and "decoded" in arrived[unread].cause


@pytest.mark.guarded
def test_a_plug_in_is_not_given_a_bad_record_and_may_fail_to_learn(summary, written):
    class Listener(Plugin):
        name = "listener"

        def process(self, own, points, last):
            seen.extend(key.tag for key in own)
            return super().process(own, points, last)._replace(news=1)

        def learn(self, news):
            raise KeyError(news)

    seen, recorder = [], recorder_of(summary)
    recorder.plugins.add(listener := Listener())
    for tag, number in [("bad", 1), ("bad", None), ("good", 1)]:
        recorder.add(Key(listener.call, tag, 0), Total(time.time(), number))
    summary.reduce_scalar("loss", 1, 0)
    with pytest.warns(SummaryWarning) as caught:
        assert written().tags == {"loss"}
    assert seen == ["good"] and len(caught) == 2


def test_an_error_in_the_publisher_is_raised_and_does_not_hang_close(tmp_path, monkeypatch):
    summary = Summary(tmp_path, flush_secs=1000)
    monkeypatch.setattr("lbsummary._flushing.publisher.merge_batches", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        summary.close()


def test_control_characters_in_a_tag_are_spelled_out_and_our_own_lines_stay(summary):
    tags = ["a\x1b[2J\nb", "c\r\x9b\u202e"]
    with pytest.warns(SummaryWarning) as caught:
        for tag in tags:
            summary.reduce_mean(tag, np.nan, 0)
        summary.flush()
    (warning,) = caught
    assert [line.split("'")[1] for line in str(warning.message).split("\n")] == [r"a\x1b[2J\nb", r"c\r\x9b\u202e"]
    with pytest.raises(TypeError) as raised:
        summary.reduce_mean(tags[0], "text", 0)
    assert str(raised.value).isprintable()


def test_a_new_kind_of_record_is_one_class_and_one_entry(summary, written, monkeypatch):
    @dataclasses.dataclass
    class Product(Plain):
        wall_time: float
        value: float

        @classmethod
        def merge(cls, parts):
            return cls(parts[0].wall_time, math.prod(part.value for part in parts))

        def render(self, _key, canvas):
            canvas.scalar("", self.value)

    monkeypatch.setattr(wire, "_KINDS", (*wire._KINDS, Product))
    for value in (2, 3, 4):
        ((key, record),) = wire.decode(wire.encode({Key("product", "tag", 0): Product(0.0, value)})).items()
        recorder_of(summary).add(key, record)
    assert written().scalar("tag") == 24
