"""The public calls: `Summary`, and the dummy that does nothing."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, TypeVar, overload

from ._base import dynamo
from ._base.urls import public_location
from ._kernels import forced_kernel
from ._overview import Anomaly, Overview
from ._session import NullRecorder, NullSession, Recorder, Session, arguments, calls, exits
from ._session.session import is_orderly
from ._session.span import Span
from ._transport import is_said_self, members_of, open_transport, place_in

_Self = TypeVar("_Self", bound="Summary")


_WRITER_CALLS = """
    scalar scalars histogram histogram_raw image images image_with_boxes figure video audio text tensor pr_curve
    pr_curve_raw mesh custom_scalars custom_scalars_multilinechart custom_scalars_marginchart graph onnx_graph
    openvino_graph embedding hparams
"""


class _Hint:
    """Stands for one of tensorboardX's calls, and says where it is. A `__getattr__` would slow down every look-up."""

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError(
            f"{owner.__name__!r} object has no attribute {self.name!r}. For the `add_*` calls of tensorboardX and "
            "torch, use lbsummary.SummaryWriter"
        )

    def __init__(self, name: str) -> None:
        self.name = name


class Summary:
    """Writes statistics of tensors that are spread over the ranks of a job to TensorBoard, from rank 0.

    Every rank calls the constructor and `close()`, and a clock writes in between. A recording call measures its
    input at once, keeps no reference to it and never changes it. Records meet by call, tag and step, so ranks may
    differ in the order of their calls and leave tags out; several calls count as more shards. Bad input
    raises TypeError or ValueError naming the tag, and costs no other record. NaN and Inf never raise.

    With `replicated=True`, a tensor that is whole on each rank counts once, and copies that differ are an anomaly.
    A DTensor or JAX array that has shards on processes beyond `comm` raises ValueError, unless `comm` is "self".
    Of a complex array, `reduce_stats`, `reduce_tree`, `reduce_2norm`, `reduce_histogram` and `reduce_field` take the
    magnitudes.

    Args:
        logdir: The run's folder, created if missing, or an fsspec URL such as `s3://bucket/run`. Only rank 0's is used.
        comm: An mpi4py communicator, a torch.distributed process group, or "self" for this process alone, whatever
            launched it. None and "world" mean the initialised default group, else MPI.COMM_WORLD if an MPI launcher
            started the process or MPI is loaded, else this process alone.
        trainer: Ranks that give the same number N reduce together, under tags that start with `modelN/`.
        resume_step: TensorBoard shows the folder's earlier runs up to the step before this one, and then this run.
        timeout: Seconds to wait for other ranks before raising RankError.
        flush_secs: The seconds between writes, in place of one for a folder and 120 for a bucket. `flush()` then waits
            for no rank. Give it on every rank.
        append: False makes each write a new file, for bucket mounts, which show a file only once it is closed.
            Only rank 0's is used.
        overview: Look for anomalies in what the program records, and draw it by tensor and step. Only rank 0's is used.
        ignore: Globs for the kinds or names of anomalies that are expected. Only rank 0's is used.

    If rank 0 cannot import tensorboardX, it warns, and the Summary is a DummySummary on every rank. A copy or a
    pickle of a Summary is a dummy too.
    """

    # The dummy is a Summary that still has these two null parts.
    _recorder: Recorder | NullRecorder = NullRecorder()
    _session: Session | NullSession = NullSession()

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        comm: Any = None,
        *,
        trainer: int | None = None,
        resume_step: int | None = None,
        timeout: float = 1800.0,
        flush_secs: float | None = None,
        append: bool = True,
        overview: bool = False,
        ignore: Iterable[str] | None = None,
    ) -> None:
        prefix = "" if trainer is None else f"model{arguments.whole_number(trainer, 'trainer', 0)}/"
        resume_step = None if resume_step is None else arguments.whole_number(resume_step, "resume_step")
        timeout = arguments.seconds_of(timeout, "timeout")
        if flush_secs is not None and not isinstance(flush_secs, arguments.UsualSeconds):
            flush_secs = arguments.seconds_of(flush_secs, "flush_secs")
        expected = arguments.globs_of(ignore, "ignore")
        self._prefix, self._automatic = prefix, flush_secs is not None
        forced_kernel()  # A wrong name should fail now, and not at the first large tensor.
        dynamo.announce()
        transport = open_transport(comm)
        session = Session(transport, timeout, flush_secs)
        session.span = Span(transport.rank, members_of(comm, transport.size), is_said_self(comm))
        has_writer = session.open(logdir, resume_step, bool(append))
        self._rank, self._world_size = transport.rank, transport.size
        self._logdir: str | None = session.logdir
        if has_writer:
            self._session, self._recorder = session, Recorder(session, transport.rank, transport.size, prefix)
            if transport.rank == 0:
                session.overview.ignore("", expected)
                if overview:
                    session.overview.check_everything()
            exits.watch_over(session, self._silence)
        else:
            self._silence()

    @property
    def rank(self) -> int:
        """This process's rank."""
        return self._rank

    @property
    def world_size(self) -> int:
        """The number of ranks that constructed this Summary."""
        return self._world_size

    @property
    def logdir(self) -> str | None:
        """Rank 0's folder, on every rank, without a URL's credentials and query. None for a dummy given none."""
        return self._logdir

    @property
    def enabled(self) -> bool:
        """False for the dummy, whose calls do nothing."""
        return isinstance(self._session, Session)

    @property
    def anomalies(self) -> list[Anomaly]:
        """On rank 0, what has been found in the points written so far, the earliest first. Else empty.

        The findings of all watchers are among them.
        """
        plugins = self._session.plugins if isinstance(self._session, Session) else ()
        return [anomaly for plugin in plugins if isinstance(plugin, Overview) for anomaly in plugin.anomalies()]

    def reduce_mean(self, tag: str, value: Any, step: Any, *, weight: Any = None, replicated: bool = False) -> None:
        """The mean of all ranks' elements. Each of these counts `weight` times: give a batch's mean its size."""
        self._recorder.call(calls.tensor, tag, "mean", value, step, replicated, weight)

    def reduce_sum(self, tag: str, value: Any, step: Any, *, replicated: bool = False) -> None:
        """The sum of all ranks' elements; 0 if there are none."""
        self._recorder.call(calls.tensor, tag, "total", value, step, replicated)

    def reduce_min(self, tag: str, value: Any, step: Any, *, replicated: bool = False) -> None:
        """The least of all ranks' elements; NaN if any is."""
        self._recorder.call(calls.tensor, tag, "min", value, step, replicated)

    def reduce_max(self, tag: str, value: Any, step: Any, *, replicated: bool = False) -> None:
        """The greatest of all ranks' elements; NaN if any is."""
        self._recorder.call(calls.tensor, tag, "max", value, step, replicated)

    def reduce_stdev(self, tag: str, value: Any, step: Any, *, replicated: bool = False) -> None:
        """The sample standard deviation (n - 1) of all ranks' elements; 0 for one element."""
        self._recorder.call(calls.tensor, tag, "stdev", value, step, replicated)

    def reduce_2norm(self, tag: str, value: Any, step: Any, *, squared: bool = False, replicated: bool = False) -> None:
        """The Euclidean norm of all ranks' elements, or its square, which is what LBANN writes."""
        self._recorder.call(calls.tensor, tag, "2norm_squared" if squared else "2norm", value, step, replicated)

    def reduce_histogram(self, tag: str, value: Any, step: Any, *, replicated: bool = False) -> None:
        """A histogram of all ranks' finite elements, with exact counts. Edges and counts do not depend on sharding."""
        self._recorder.call(calls.tensor, tag, "histogram", value, step, replicated)

    def reduce_stats(
        self, tag: str, value: Any, step: Any, *, replicated: bool = False, stats: Iterable[str] | None = None
    ) -> None:
        """From one pass: tag/mean, /stdev, /min, /max, /2norm, /nan_count, /inf_count, /zero_fraction, /histogram.

        `stats` names the ones to write instead: any of these, `rms`, `absmax`, and percentiles such as `p50` or
        `p99.9`. No more is computed than they need. Give the same on all ranks.
        """
        self._recorder.call(calls.tensor, tag, "stats", value, step, replicated, None, stats)

    def reduce_tree(
        self, tag: str, tree: Any, step: Any, *, replicated: bool = False, stats: Iterable[str] | None = None
    ) -> None:
        """`reduce_stats` of each leaf of nested dicts, lists, tuples, dataclasses and JAX pytrees, as `tag/its/path`.

        None and random keys are skipped, and so is whatever else is no number within a dataclass or a pytree's class.
        """
        self._recorder.call(calls.tree, tag, tree, step, replicated, stats)

    def reduce_scalar(self, tag: str, value: Any, step: Any) -> None:
        """The value of the lowest rank that gave one; its last, if it gave several."""
        self._recorder.call(calls.scalar, tag, value, step)

    def sum_reduce_scalar(self, tag: str, value: Any, step: Any) -> None:
        """The sum of all values that the ranks gave, rounded once."""
        self._recorder.call(calls.term, tag, value, step)

    def reduce_scalar_all(self, tag: str, value: Any, step: Any) -> None:
        """Each rank's value, as `rankR/tag`."""
        self._recorder.call(calls.scalar_of_rank, tag, value, step)

    def reduce_ranks(self, tag: str, value: Any, step: Any) -> None:
        """One number a rank, such as its step time: tag/min, /mean, /max, /min_rank, /max_rank, /histogram."""
        self._recorder.call(calls.number_of_rank, tag, value, step)

    def timer(self, tag: str, step: Any) -> contextlib.AbstractContextManager[None]:
        """A block whose seconds on the host's clock are recorded as by `reduce_ranks`.

        Several blocks of one tag and step add up on each rank. To find a slow rank, leave collectives outside.
        """
        if not isinstance(recorder := self._recorder, Recorder):
            return contextlib.nullcontext()
        return calls.timed(recorder, recorder.key("timer", tag, step))

    def reduce_field(
        self,
        tag: str,
        block: Any,
        step: Any,
        *,
        offset: Sequence[int],
        shape: Sequence[int],
        value_range: tuple[float, float] | None = None,
        combine: Literal["mean", "extreme"] = "mean",
    ) -> None:
        """One picture of a 2-D field of `shape`, of which this rank holds `block` at `offset` (row, column).

        A field of over 1,024 elements a side is shrunk before it travels: each cell shows the mean of its elements, or
        with `combine="extreme"` the one of the greatest magnitude. The colour scale spans `value_range`, or else what
        is drawn. NaN and Inf are magenta, missing parts grey, and a mean that hides large swings is hatched in red. The
        legend says where the greatest magnitude, or a NaN, lies.
        """
        self._recorder.call(calls.field, tag, block, step, offset, shape, value_range, combine)

    def report_image(self, tag: str, img_format: str, image: Any, dims: Sequence[int], step: Any) -> None:
        """The lowest rank's image, flat or shaped as `dims` (channels, height, width), stretched to 0..255.

        `img_format` is png, jpg or jpeg, in any case, with or without a dot.
        """
        self._recorder.call(calls.image, tag, img_format, image, dims, step)

    def reduce_image(
        self,
        tag: str,
        image: Any,
        step: Any,
        *,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
        max_images: int = 16,
    ) -> None:
        """The first `max_images` of all ranks' images or batches, in rank order, tiled into one PNG.

        `layout` is HW, HWC, CHW, NHW, NHWC or NCHW, and is inferred if only one end of an image can be its 1, 3 or 4
        channels. Integers within 0..255 stay, floats within 0..1 and bools are scaled, and anything else is stretched
        over its finite values. `value_range=(lo, hi)` clips and scales instead. Nothing wraps around.
        """
        self._recorder.call(calls.gallery, tag, image, step, layout, value_range, max_images)

    def report_text(self, tag: str, text: str, step: Any, *, markdown: bool = False) -> None:
        """The lowest rank's text, shown as typed unless `markdown` is set."""
        self._recorder.call(calls.text, tag, text, step, markdown)

    @overload
    def flush(self, *, wait: bool = True, read: None = None) -> None: ...

    @overload
    def flush(self, *, wait: bool = True, read: Iterable[str]) -> dict[str, float | None]: ...

    def flush(self, *, wait: bool = True, read: Iterable[str] | None = None) -> dict[str, float | None] | None:
        """Write all ranks' records now. Every rank calls it, and once it returns, they survive a `kill -9`.

        With `wait=False` the flush is finished in the background, and its warnings and errors surface in a later
        `flush()` or in `close()`. With `flush_secs`, a flush never waits for another rank; that of a single process
        writes everything.

        `read` lists scalar tags. The result has each one's last value in this flush, in float64, or None.

        Raises RankError if another rank has failed, or does not arrive within the timeout.
        """
        if read is None:
            self._session.flush(wait, ())
            return None
        tags = arguments.tags_to_read(read, wait, self._automatic)
        values = self._session.flush(wait, [*tags, *(self._prefix + tag for tag in tags)])
        return {tag: values.get(self._prefix + tag, values.get(tag)) for tag in tags}

    def close(self) -> None:
        """Flush and leave the job; the other ranks may go on. Calling it again does nothing.

        Rank 0 stays here, writing, until all the others have closed.
        """
        self._leave(None)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, _type: type[BaseException] | None, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        self._leave(None if error is None or is_orderly(error) else error)

    def __dir__(self) -> list[str]:
        return [
            name for name in super().__dir__() if not isinstance(vars(Summary).get(name), _Hint) or hasattr(self, name)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds its Summary can be copied and saved, and only the original writes."""
        kind = DummySummary if type(self) is Summary else type(self)
        state = {name: value for name, value in vars(self).items() if name not in ("_recorder", "_session")}
        return object.__new__, (kind,), state

    def _leave(self, error: BaseException | None) -> None:
        session = self._session
        try:
            if error is None:
                session.close()
            else:
                session.abandon(error)
        finally:
            exits.release(session)

    def _silence(self) -> None:
        """Become the dummy. A user's subclass keeps its class, and so its own methods."""
        self._recorder, self._session = NullRecorder(), NullSession()
        if type(self) is Summary:
            self.__class__ = DummySummary


for _kind in _WRITER_CALLS.split():
    setattr(Summary, f"add_{_kind}", _Hint(f"add_{_kind}"))
dynamo.never_compile(*(call for name, call in vars(Summary).items() if inspect.isfunction(call) and name[0] != "_"))


class DummySummary(Summary):
    """A Summary whose calls do nothing. It never communicates, writes no file and needs no tensorboardX."""

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None = None,
        comm: Any = None,
        *,
        trainer: int | None = None,
        resume_step: int | None = None,
        timeout: float = 1800.0,
        flush_secs: float | None = None,
        append: bool = True,
        overview: bool = False,
        ignore: Iterable[str] | None = None,
    ) -> None:
        self._rank, self._world_size = place_in(comm)
        self._prefix, self._automatic = "", flush_secs is not None
        self._logdir = None if logdir is None else public_location(arguments.folder_of(logdir))


def recorder_of(summary: Summary) -> Recorder | None:
    """The interface through which `watch` and other clients record. None for the dummy."""
    return summary._recorder if isinstance(summary._recorder, Recorder) else None
