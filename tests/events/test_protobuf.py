"""The events that are encoded by hand, against those of the protos."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import HistogramProto

from lbsummary._events import protobuf
from lbsummary._stats import Moments
from lbsummary._stats.buckets import Buckets

TAGS = st.builds(str.__mul__, st.text(min_size=1), st.sampled_from([1, 130, 17000]))


@given(
    st.integers(-(2**63), 2**63 - 1) | st.just(0), TAGS, st.floats(-3e38, 3e38) | st.just(np.inf), st.integers(1, 340)
)
def test_the_bytes_are_those_of_the_protos(step, tag, number, size):
    limits, counts = np.arange(size) / 7, np.arange(size) * 3.0
    expected = Event(wall_time=1.5, step=step)
    expected.summary.value.add(tag=tag, simple_value=number)
    histo = HistogramProto(
        min=-1, max=9, num=2, sum=6, sum_squares=50, bucket_limit=limits.tolist(), bucket=counts.tolist()
    )
    expected.summary.value.add(tag=tag, histo=histo)
    histogram = protobuf.histogram(tag, Moments(2, 3.0, 0.0, 4.0, -1, 9), Buckets(limits, counts))
    assert protobuf.event(1.5, step, [protobuf.scalar(tag, number), histogram]) == expected.SerializeToString()
