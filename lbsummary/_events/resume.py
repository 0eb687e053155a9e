"""The events that make both of TensorBoard's loaders forget an earlier run from some step on."""

import time
from collections.abc import Container, Iterator

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.types_pb2 import DT_DOUBLE

from .._base.notices import Notices
from .folders import Folder
from .framing import read_events


class Resume:
    """The tags of a folder's earlier runs that have points at or after a step."""

    def __init__(self, folder: Folder, step: int, notices: Notices) -> None:
        self.step = step
        self._outdated: dict[str, bool] = {}  # Whether each is a scalar.
        for name in folder.event_files():
            try:
                with folder.open(name) as file:
                    for event in map(Event.FromString, read_events(file)):
                        for value in event.summary.value if event.step >= step else ():
                            plugin = value.metadata.plugin_data.plugin_name
                            self._outdated.setdefault(value.tag, value.HasField("simple_value") or plugin == "scalars")
            except Exception as error:  # Protobuf and each storage driver have errors of their own.
                notices.warn_once(
                    ("resume", folder.path),
                    f"cannot read {folder.path}/{name} ({error!r}), so TensorBoard may go on showing its points from "
                    f"step {step} on",
                )

    def events(self, overwritten: Container[str]) -> Iterator[bytes]:
        """`overwritten` are the tags that get a new point at exactly this step."""
        # The Rust loader forgets a tag's later points only when it meets a point of that tag. It is given one of the
        # wrong type, which it then drops.
        event = Event(wall_time=time.time(), step=self.step)
        for tag, is_scalar in self._outdated.items():
            if tag not in overwritten:
                blank = {"tensor": {"dtype": DT_DOUBLE, "double_val": [0.0]}} if is_scalar else {"simple_value": 0.0}
                event.summary.value.add(tag=tag, **blank)
        if event.summary.value:
            yield event.SerializeToString()
        # The Python loader forgets everything from this step on, those points too, at any START but a run's first.
        start = Event(wall_time=time.time(), step=self.step, session_log=SessionLog(status=SessionLog.START))
        yield from [start.SerializeToString()] * 2
