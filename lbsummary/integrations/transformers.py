"""The callback for the Trainer of Hugging Face Transformers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers
from accelerate.utils.memory import should_reduce_batch_size
from transformers import Trainer, TrainerCallback
from transformers.integrations.integration_utils import rewrite_logs

from .._base.errors import SummaryError
from .._base.urls import public_location
from .._dropin.handle import keep_secret, with_secret
from . import _compat
from ._padding import config_of, masks_of
from ._step_loss import StepLoss, labels_in
from ._watching import Watching
from ._writer import StageWriter

__all__ = ["SummaryCallback"]

_compat.require("transformers", transformers.__version__, _compat.OLDEST_TRANSFORMERS)

_STATE_KEY = "lbsummary"  # In the Trainer's state, which each checkpoint holds.
_COUNTS = ("train/epoch", "train/num_input_tokens_seen")  # The Trainer adds them to each log, so often twice a step.


class SummaryCallback(TrainerCallback):
    """A callback that writes the Trainer's logs under their usual tags, and watches its model before clipping.

    Args:
        logdir: A folder or an fsspec URL. The default is a new folder in `<output_dir>/runs`, and for a run that
            resumes from a checkpoint, that checkpoint's folder.
        watch_options: Those of `lbsummary.torch.watch`.
    """

    def __init__(self, logdir: str | os.PathLike[str] | None = None, **watch_options: Any) -> None:
        location = "" if logdir is None else os.fsdecode(logdir)
        self._logdir, self._secret = public_location(location), keep_secret(location)
        self._watching = Watching(watch_options)
        self._writer: StageWriter | None = None
        self._name = _new_name()
        self._has_run = self._will_retry = False
        self._patches = contextlib.ExitStack()
        self._latest: dict[str, tuple[int, Any]] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """All ranks open the log. After a checkpoint, TensorBoard forgets the steps that are now run again."""
        trainer, resumed = _calling_trainer(), state.global_step > 0
        retried, self._will_retry = self._will_retry, False
        self._stop()
        saved = _compat.CALLBACK_STATES.of(state, {})
        if resumed and _STATE_KEY in saved:
            self._name = saved[_STATE_KEY]["args"]["name"]
        elif (self._has_run or state.is_hyper_param_search) and not retried:  # Each trial may have a copy of us.
            self._name = f"{_new_name()}-{uuid.uuid4().hex[:6]}"
        self._has_run = True
        saved[_STATE_KEY] = {"args": {"name": self._name}, "attributes": {}}
        writer = self._writer = self._new_writer(args, state)
        writer._join(args.world_size, state.global_step + 1 if resumed or retried else None)
        if not resumed:
            writer.add_text("args", args.to_json_string())
            if hasattr(config := getattr(trainer.model, "config", None), "to_json_string"):
                writer.add_text("model_config", config.to_json_string())  # type: ignore[union-attr]
        self._watching.start(trainer.model, writer.summary)
        self._patch(trainer, "training_step", self._watched(trainer, trainer.training_step))
        for owner, name in _calls_of_the_loop(trainer):
            self._patch(owner, name, self._guarded(args, getattr(owner, name)))

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        """During training a number is the mean over the ranks that log it. Before and after, it is rank 0's."""
        writer = self._writer = self._writer or self._new_writer(args, state)
        for tag, value in rewrite_logs(logs or {}).items():
            value = value.item() if getattr(value, "ndim", None) == 0 else value
            if not isinstance(value, numbers.Real | str) or self._latest.get(tag) == (state.global_step, value):
                continue
            if tag in _COUNTS:  # No other repeat may be skipped, as the ranks' n-th calls are one point.
                self._latest[tag] = state.global_step, value
            if isinstance(value, str):
                writer.add_text(tag, value, state.global_step)
            else:
                writer.add_scalar(tag, value, state.global_step)
        if not writer._joined:
            writer.flush()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Has the steps up to the checkpoint written soon."""
        if self._writer is not None:
            self._writer._hurry()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """On rank 0, all is written when this returns."""
        self._stop()

    def _new_writer(self, args: Any, state: Any) -> StageWriter:
        folder = with_secret(self._logdir, self._secret) or os.path.join(args.output_dir, "runs", self._name)
        if self._logdir and state.is_hyper_param_search:
            folder = os.path.join(folder, state.trial_name or self._name)
        writer, self._latest = StageWriter(folder), {}
        writer._place(args.process_index)
        return writer

    def _watched(self, trainer: Any, training_step: Callable[..., Any]) -> Callable[..., Any]:
        """No hook of a callback is given the batch or the loss."""
        config, loss = config_of(trainer.model), StepLoss(trainer)

        def watched_step(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            self._watching.begin(trainer.state.global_step + 1, masks_of(inputs, config))
            labels = labels_in(trainer, inputs)  # Now, as the Trainer may take them out of the batch.
            share = training_step(model, inputs, *arguments, **options)
            loss.add(share, labels, arguments[0] if arguments else options.get("num_items_in_batch"))
            if trainer.accelerator.sync_gradients:
                self._watching.loss(*loss.take())
            self._watching.end()
            return share

        return watched_step

    def _guarded(self, args: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        """No hook of a callback runs on an exception."""

        @functools.wraps(call)
        def guarded_call(*arguments: Any, **options: Any) -> Any:
            try:
                return call(*arguments, **options)
            except BaseException as error:
                self._will_retry = args.auto_find_batch_size and should_reduce_batch_size(error)
                self._stop(error)
                raise

        return guarded_call

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        self._patches.enter_context(_patched(owner, name, replacement))

    def _stop(self, error: BaseException | None = None) -> None:
        self._patches.close()
        self._watching.stop(error)
        if self._writer is not None:
            self._writer._leave(error)


@contextlib.contextmanager
def _patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def _calls_of_the_loop(trainer: Any) -> list[tuple[Any, str]]:
    """The methods in which training may fail. The loop itself is already running when a callback is first called."""
    calls = [(trainer, "training_step")]
    if hasattr(trainer, _compat.RUN_EPOCH.path):  # It covers the data, the optimizer and the evaluations.
        return [*calls, (trainer, _compat.RUN_EPOCH.path)]
    if _compat.LOG_SAVE_EVALUATE.of(trainer):
        calls.append((trainer, _compat.LOG_SAVE_EVALUATE.path))
    calls += [(trainer, "get_batch_samples"), (trainer.callback_handler, "call_event")]
    return [*calls, (trainer.accelerator, "clip_grad_norm_"), (trainer.optimizer, "step")]


def _new_name() -> str:
    return time.strftime("lbsummary_%Y%m%d-%H%M%S")


def _calling_trainer() -> Any:
    """A callback is given the parts of its Trainer, but not the Trainer."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
        frame = frame.f_back
    raise SummaryError("SummaryCallback was called by no transformers.Trainer. In a loop of your own, use watch()")
