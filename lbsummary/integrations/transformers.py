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
from . import _compat
from ._padding import config_of, masks_of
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
        self._logdir = None if logdir is None else os.fsdecode(logdir)
        self._watching = Watching(watch_options)
        self._writer: StageWriter | None = None
        self._name = _new_name()
        self._has_run = self._will_retry = False
        self._loss_weight: Any = 1.0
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
        self._watching.start(trainer.model, writer.summary, trainer.accelerator.scaler)
        self._patch(trainer, "training_step", self._watched(trainer, trainer.training_step))
        if getattr(trainer.compute_loss, "__func__", None) is Trainer.compute_loss:  # Another may ignore the counts.
            self._patch(trainer, "get_batch_samples", self._weighing(trainer.accelerator, trainer.get_batch_samples))
        for owner, name in _calls_of_the_loop(trainer):
            self._patch(owner, name, self._guarded(args, getattr(owner, name)))
        self._patch(trainer.accelerator, "unscale_gradients", self._ending(trainer.accelerator.unscale_gradients))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        """Without clipping, Transformers 4 has not unscaled the gradients by now."""
        if _compat.unscales_by_itself(getattr(optimizer, "optimizer", optimizer)):
            self._watching.leave_out_scaled_gradients()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Ends the block of a step whose gradients only the scaler's own step has unscaled."""
        self._watching.end()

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
        folder = self._logdir or os.path.join(args.output_dir, "runs", self._name)
        if self._logdir and state.is_hyper_param_search:
            folder = os.path.join(folder, state.trial_name or self._name)
        writer, self._latest = StageWriter(folder), {}
        writer._place(args.process_index)
        return writer

    def _watched(self, trainer: Any, training_step: Callable[..., Any]) -> Callable[..., Any]:
        """No hook of a callback runs between the last backward pass and the clipping."""
        losses, config = [], config_of(trainer.model)

        def watched_step(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            is_last = trainer.accelerator.sync_gradients
            self._watching.take_gradients(is_last)
            self._watching.begin(trainer.state.global_step + 1)
            self._watching.use_masks(masks_of(inputs, config))
            loss = training_step(model, inputs, *arguments, **options)
            losses.append(loss.detach().float())
            if is_last:  # Each is its micro-batch's share of the step's loss, by tokens or in equal parts.
                self._watching.loss(sum(losses) / self._loss_weight)
                losses.clear()
            if not is_last or trainer.accelerator.scaler is None:  # An evaluation may come between micro-batches.
                self._watching.end()
            return loss

        return watched_step

    def _weighing(self, accelerator: Any, get_batch_samples: Callable[..., Any]) -> Callable[..., Any]:
        """With `average_tokens_across_devices`, the Trainer gathers the ranks' counts of tokens to weigh their losses.

        The weight is noted, to be taken out again. Else a short batch on one rank would be a spike on the other.
        """
        gather = accelerator.gather

        def gather_counts(count: Any) -> Any:
            counts = gather(count)
            if getattr(count, "ndim", None) == 0:
                self._loss_weight = count.clamp(min=1) / counts.float().mean()
            return counts

        def weighing_call(*arguments: Any, **options: Any) -> Any:
            with _patched(accelerator, "gather", gather_counts):
                return get_batch_samples(*arguments, **options)

        return weighing_call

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

    def _ending(self, unscale: Callable[..., None]) -> Callable[..., None]:
        """With a gradient scaler, the block lasts until Accelerate has unscaled, which it does just before it clips."""

        def unscale_and_end(*arguments: Any, **options: Any) -> None:
            unscale(*arguments, **options)
            self._watching.end()

        return unscale_and_end

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        self._patches.enter_context(_patched(owner, name, replacement))

    def _stop(self, error: BaseException | None = None) -> None:
        self._patches.close()
        self._loss_weight = 1.0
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
