"""The state machine that follows a program's training steps.

Theory of operation
-------------------
A step is the training passes that lead to an update, and the updates that follow them. The machine has no hooks and no
tensors. Its driver tells it what the program does, and it tells a `Program` when to read and what to write. The tests
drive it in just that way. An ordinary step goes:

    BEGUN -> BACKWARD -> ACCUMULATED -> UPDATING -> APPLIED
                ^------------'

Nothing says that a step is over, as another optimizer or a loss may follow. So it stays open until the next one begins:
with a training pass after the update, or with another number from the program. It is written then at the latest, but at
once if it looks complete, so that a job which is killed does not lose it. Until then all that the probes measure hangs
on its passes and readings, so that it can still be taken back.

Gradients are read at each moment at which they may be final (see `Moment`), and a later backward pass withdraws those
readings. A reading that this rank knows to be whole makes later ones needless. Where the program averages the gradients
itself, no rank knows, so several readings travel, and rank 0 takes the first on which the ranks agree.

An update by hand sends no signal. So until an optimizer is seen to step a parameter, its gradient is read after each
backward pass, and the next pass asks whether the weights have moved. If an optimizer exists, they may move once without
it, as in sharpness-aware minimisation.

An exception makes the step FAILED. If it is then run again, the new try replaces the failed one.

A block changes three things. All passes in it count, and from then on no others do. An evaluation in it is recorded,
unless the step has a training pass. And its end is a moment for reading.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Protocol

from .step import Moment, Pass, Phase, Reading, Step, Writing

_MOST_UNJOINED = 16
_MOST_CLEARINGS = 1000  # A program that skips each update for a NaN must still get steps.
_MOST_TURNS = 20  # Of one optimizer under one number, as of a critic's.
_EVALUATION = -1  # The repeat of a step that has only been evaluated, which its training then replaces.


class Program(Protocol):
    """The machine's view of the training program, in which parameters go by their names."""

    def begin(self, step: Step) -> None: ...

    def read_weights(self, step: Step) -> None:
        """Those that have not been read in this step."""

    def read_gradients(self, reading: Reading, names: Collection[str]) -> None: ...

    def write(self, writing: Writing) -> None: ...

    def end(self, step: Step) -> None: ...

    def parameters(self) -> Collection[str]: ...

    def optimizers(self) -> Mapping[Hashable, Collection[str]]:
        """Those that hold any of the parameters, also if they have not stepped yet."""

    def has_new_gradients(self) -> bool:
        """Whether there are any that were not there when the step began."""

    def has_moved(self, may_wait: bool) -> bool:
        """Whether weights have changed since the last backward pass. An exact answer may have to wait for a device."""

    def is_cleared(self, may_wait: bool) -> bool:
        """Whether the last backward pass left gradients that are now gone."""


class Steps:
    """The steps of one model under one prefix."""

    def __init__(self, program: Program, first_number: int | None) -> None:
        """Without a `first_number`, the first optimizer's own count gives it."""
        self.step: Step | None = None
        self.needs_blocks = False  # Whether passes outside blocks are passed over.
        self.has_steps = False  # Whether any step was worth writing.
        self.is_number_open = first_number is None
        self.next_number = first_number or 0
        self.stepped: set[str] = set()  # The parameters that an optimizer has been seen to step.
        self.updates_by_hand = False
        self.clips_unseen = False  # Then the gradients can be read only as the backward pass ends.
        self._program = program
        self._blocks = 0
        self._block: int | None = None  # The serial number of the block under way.
        self._laps: dict[bool, tuple[int, int]] = {}  # The lap and number of the last training step, and evaluation.
        self._lap = 0
        self._goes_on_after_writing = False
        self._tells_loss_last = False
        self._lacks_loss = False  # Whether the step before the open one has none.
        self._suspended: list[Reading] = []  # They stand again if the backward pass leaves their gradients alone.
        # Of the open step:
        self._is_announced = False  # Its number has been told again, so the next pass belongs to it.
        self._is_trained = False  # In the present block, or else in the step.
        self._was_evaluated = False  # Since the last training pass or backward pass.
        self._is_retried = False
        self._updates_in_backward = False
        self._closures = 0
        self._written_at: int | None = None  # The repeat.

    @property
    def in_block(self) -> bool:
        return self._block is not None

    @property
    def awaits_update(self) -> bool:
        return self.step is not None and self.step.phase in (Phase.BACKWARD, Phase.ACCUMULATED, Phase.UPDATING)

    @property
    def awaits_backward(self) -> bool:
        return self.step is not None and bool(self._unfinished(self.step))

    @property
    def is_loss_late(self) -> bool:
        """Whether a loss that is told now is that of the step before, as all that has run since has led nowhere."""
        step = self.step
        if step is None or step.has_backward or step.is_told or not self._lacks_loss:
            return False
        return bool(step.passes) and not any(one.is_reached or one.has_graph() for one in step.passes)

    # What the program says.

    def tell(self, number: int) -> None:
        """`watcher.step(number)`, with or without a block."""
        self.needs_blocks = self.is_number_open = False
        if self.step is not None and self.step.number != number:
            self.close()
        step = self.step or self._open(number)
        step.is_told = self._is_announced = True

    def enter_block(self) -> None:
        assert self.step is not None
        step, self._blocks = self.step, self._blocks + 1
        if not step.has_backward:
            step.passes = [one for one in step.passes if one.block is not None]
            step.has_training = any(one.is_training for one in step.passes)
        self._block, step.has_block = self._blocks, True
        self._is_trained = self._was_evaluated = False

    def leave_block(self, has_failed: bool, reads: bool = True) -> None:
        """With `reads`, its end is a moment for reading the gradients."""
        block, step = self._block, self.step
        if step is not None and has_failed:
            self._fail(step, [one for one in step.passes if one.block == block])
        elif step is not None:
            self._notice_failure()
            self._notice_unseen_backward(step)
            self._read_weights(step)
            is_new = reads and self._is_trained and step.phase in (Phase.ACCUMULATED, Phase.APPLIED)
            if is_new and step.has_backward and not self._program.is_cleared(not self._has_optimizer()):
                self._read(step, Moment.BLOCK_END, self._program.parameters())
        self.needs_blocks |= self._is_trained
        self._block, self._is_announced = None, False

    def pass_for_loss(self, requires_grad: bool, is_grad_enabled: bool) -> Pass | None:
        """Where to note a loss that the program tells. None if it does not count."""
        step = self.step
        if requires_grad:
            is_training = True
        elif self._was_evaluated:  # That may have been a reference pass in the midst of the step.
            lacks_loss = step is not None and (self.awaits_backward or not step.has_loss)
            is_training = is_grad_enabled and self._is_trained and lacks_loss
        else:
            is_training = is_grad_enabled or self._is_trained
        if step is not None and step.has_loss and not any(one.entry is not None for one in step.passes):
            found = self.pass_of_unseen_call(is_training)
        else:
            found = self.pass_for_notes(is_training)
        if found is not None and self.step is not None:
            self.step.has_loss = True
            self._tells_loss_last |= self.step.phase is Phase.APPLIED
        return found

    def pass_for_notes(self, is_training: bool) -> Pass | None:
        """The latest pass, or one for what is noted outside any."""
        step = self.step
        if step is None:
            return self.begin_pass(None, is_training)
        if not is_training and (step.has_training or not self.in_block):
            return None
        for one in reversed(step.passes):
            is_current = self._block in (None, one.block) and not (one.is_written or one.has_failed)
            if one.is_training == is_training and is_current:
                return one
        return self._add_pass(step, None, is_training)

    # What the program does.

    def begin_pass(self, entry: Hashable, is_training: bool, is_in_eval_mode: bool = False) -> Pass | None:
        """A call into the model, outside any backward pass. Returns None if it does not count."""
        self._notice_failure()
        self._was_evaluated = not is_training
        if is_training:
            if self.needs_blocks and not self.in_block:
                return None
            self._move_on()
        elif not self.in_block or (self.step is not None and self.step.has_training):
            return None
        step = self.step or self._open(self.next_number)
        self._replace_failed_try(step, is_training)
        if is_training:
            self._is_announced = False
            if step.phase in (Phase.APPLIED, Phase.FAILED):
                step.phase = Phase.BEGUN
        added = self._add_pass(step, entry, is_training)
        added.is_in_eval_mode = is_in_eval_mode
        return added

    def pass_of_unseen_call(self, is_training: bool) -> Pass | None:
        """For what compiled code sends. All of it up to a backward pass is one pass."""
        latest = self.step.passes[-1] if self.step is not None and self.step.passes else None
        is_over = latest is None or latest.is_finished or latest.is_settled or latest.is_written or latest.has_failed
        if latest is None or is_over or (latest.is_training, latest.block) != (is_training, self._block):
            return self.begin_pass(None, is_training)
        return latest

    def end_pass(self, ended: Pass, has_failed: bool) -> None:
        if (step := self.step) is None:
            return
        if not has_failed:
            if self.in_block:  # It may have no backward pass, and an update all the same.
                self._read_weights(step)
        elif ended.is_training:
            self._fail(step, self._unfinished(step))
        else:
            ended.has_failed = True

    def begin_backward(self) -> bool:
        """Returns whether it belongs to a step, in which case `end_backward` must follow unless it fails."""
        self._notice_failure()
        if self.step is None or not self._unfinished(self.step):  # Its forward pass was not seen.
            self._move_on()
        if self.step is None and self.needs_blocks:
            return False
        step = self.step or self._open(self.next_number)
        self._read_weights(step)
        if not self._is_in_later_closure(step):
            self._notice_clearing(step)
            kept = [one for one in step.readings if one.moment <= Moment.CLIPPING]
            self._suspended = [
                dataclasses.replace(one, found=one.found - step.applied, whole={*one.whole}) for one in kept
            ]
            step.forget_readings()
        for one in step.passes:
            one.has_failed = False
        step.is_rewritten = step.writings > 0
        self._goes_on_after_writing |= step.is_rewritten
        step.has_training = step.has_backward = self._is_trained = True
        self._was_evaluated = self._is_announced = self._is_retried = self._updates_in_backward = False
        step.phase = Phase.BACKWARD
        return True

    def end_backward(self, untouched: Collection[str] = ()) -> None:
        """`untouched` are parameters whose gradients the pass is known to have left alone."""
        suspended, self._suspended = self._suspended, []
        if (step := self.step) is None or step.phase is not Phase.BACKWARD:
            return
        for one in step.passes:
            one.is_finished = True
        for reading in suspended:
            reading.keep_only(untouched)
            if reading.found:
                step.add_reading(reading)
        names = self._program.parameters()
        if self.updates_by_hand or self.clips_unseen:
            self._read(step, Moment.BACKWARD_END, names)
        elif len(self.stepped) < len(names):
            self._read(step, Moment.BACKWARD_END, [name for name in names if name not in self.stepped])
        step.phase = Phase.ACCUMULATED
        if self._updates_in_backward:
            self._settle(step)

    def clip(self, names: Collection[str]) -> None:
        """These gradients are about to be clipped."""
        if self.step is not None and self.step.has_backward:
            self._read(self.step, Moment.CLIPPING, names)

    def begin_closure(self) -> None:
        self._closures += 1

    def end_closure(self) -> None:
        self._closures = max(self._closures - 1, 0)

    def begin_update(self, optimizer: Hashable, names: Collection[str], count: int | None = None) -> bool:
        """An optimizer gets these gradients, or a scaler skips it. Returns whether that belongs to a step.

        `count` is the number of the optimizer's earlier steps, which matters while `is_number_open`.
        """
        step = self.step
        is_repeated = step is not None and step.phase is Phase.APPLIED and optimizer in step.updaters
        if not (self.in_block or self._closures) and (step is None or is_repeated):  # No pass was seen, as in a replay.
            self.close()
            if not self.begin_backward():
                return False
            self.end_backward()
        if (step := self.step) is None:
            return False
        self._notice_unseen_backward(step)
        if self.is_number_open:
            self.is_number_open, step.number = False, count or 0
        self.stepped.update(names)
        self.updates_by_hand = False
        self._read_weights(step)
        if step.has_backward and not self.clips_unseen:
            step.withdraw(Moment.BACKWARD_END, set(names) - step.applied)
            self._read(step, Moment.UPDATE, names)
        if step.phase is not Phase.BACKWARD:
            step.phase = Phase.UPDATING
        if self._closures:  # The gradients of a closure's first call stand, whatever its further calls compute.
            step.applied.update(names)
        return True

    def end_update(self, optimizer: Hashable, names: Collection[str]) -> None:
        if (step := self.step) is None:
            return
        step.updaters.add(optimizer)
        step.applied |= step.read_at.keys() & names
        if step.phase is Phase.BACKWARD:
            self._updates_in_backward = True
        else:
            self._settle(step)

    def pass_over(self) -> None:
        """The other ranks take a step without this one."""
        self.close()
        self.next_number += 1

    def write_if_done(self) -> None:
        """Write the step if all has come that came in the earlier ones."""
        step = self.step
        if step is None or step.phase is not Phase.APPLIED or self.in_block or self._closures:
            return
        if self._goes_on_after_writing or (self._tells_loss_last and not step.has_loss):
            return
        if step.has_backward and not self._awaits_another_optimizer(step):
            self._write(step, is_over=False)

    def flush(self) -> None:
        """The log is flushed, so the step is written if it looks complete."""
        step = self.step
        if step is None or self._goes_on_after_writing:
            return
        is_out_of_block = step.has_block and not self.in_block
        if step.phase is Phase.APPLIED:
            is_complete = not self._awaits_another_optimizer(step)
        elif step.phase is Phase.ACCUMULATED and not self._closures and not self._has_optimizer():
            is_complete = is_out_of_block or self._is_updated_by_hand(step)
        else:
            is_complete = step.phase is Phase.BEGUN and is_out_of_block
        if is_complete:
            self._write(step)

    def close(self, is_last: bool = False) -> None:
        """No more will come of the open step."""
        if (step := self.step) is None:
            return
        self._notice_failure()
        try:
            if step.phase is Phase.ACCUMULATED:
                self._close_without_update(step, is_last)
            is_trained = step.has_backward and (bool(step.updaters) or not (is_last and self._is_stepped()))
            if is_trained or step.is_updated_in_vain or step.is_told or step.has_loss or step.phase is Phase.FAILED:
                self._write(step)
            elif step.passes:  # Passes that led to nothing are no step, but they may hold a NaN.
                self._program.write(Writing(step.number, self._lap, 0, True, False, [], step.passes, {}, {}))
        finally:
            self.step, self._lacks_loss = None, step.has_backward and not step.has_loss
            if step.has_backward or step.is_updated_in_vain or (step.has_training and step.is_told):
                self.next_number, self.is_number_open = step.number + 1, False
            self._program.end(step)

    # The transitions.

    def _open(self, number: int) -> Step:
        step = Step(number, is_told=False)
        self._program.begin(step)
        self.step = step
        self._is_announced = self._is_trained = self._is_retried = False
        self._written_at = None
        return step

    def _add_pass(self, step: Step, entry: Hashable, is_training: bool) -> Pass:
        count = len(step.passes)
        if count >= _MOST_UNJOINED and count.bit_count() == 1:  # Ever more rarely, if they cannot be joined.
            step.join_passes()
        step.passes.append(added := Pass(entry, is_training, self._block))
        step.has_training |= is_training
        self._is_trained |= is_training
        return added

    def _move_on(self) -> None:
        """Training goes on. Close the open step if this begins the next one."""
        step = self.step
        if step is None or self.in_block or self._is_announced:
            return
        if step.phase is Phase.APPLIED:
            is_over = not (step.is_told and not self.needs_blocks and self._awaits_another_optimizer(step))
        elif step.phase is Phase.ACCUMULATED:
            is_over = not self._closures and self._is_updated_by_hand(step)
            is_over |= step.clearings >= _MOST_CLEARINGS and not step.is_told
        else:  # It may be a block that only evaluated.
            is_over = step.has_block and not step.has_training and step.number != self.next_number
        if is_over:
            self.close()

    def _awaits_another_optimizer(self, step: Step) -> bool:
        """As a generator's, after the discriminator's has stepped."""
        if len(step.applied) == len(self._program.parameters()):
            return False
        waiting = [names for one, names in self._program.optimizers().items() if one not in step.updaters]
        return any(step.applied.isdisjoint(names) for names in waiting) and len(step.readings) < _MOST_TURNS

    def _is_stepped(self) -> bool:
        return bool(self.stepped) and not self.updates_by_hand

    def _has_optimizer(self) -> bool:
        return not self.updates_by_hand and bool(self.stepped or self._program.optimizers())

    def _is_updated_by_hand(self, step: Step) -> bool:
        program = self._program
        if not self._has_optimizer():
            return program.has_moved(may_wait=True) or program.is_cleared(may_wait=True)
        if not step.moves or self._unfinished(step) or not program.has_moved(may_wait=True):
            return False
        # The optimizer is not used after all, and two steps have been taken for one. Only the weights are right.
        self.updates_by_hand, step.passes = True, []
        step.forget_readings()
        self._write(step)
        step.number += 1
        step.is_told = step.has_loss = False
        return True

    def _close_without_update(self, step: Step, is_last: bool) -> None:
        program = self._program
        is_cleared = program.is_cleared(may_wait=False)
        if program.has_moved(may_wait=False):
            self.updates_by_hand = True
            if not is_cleared:
                self._read(step, Moment.AFTER_UPDATE_BY_HAND, program.parameters())
            return
        is_updated_at_times = bool(self.stepped) or self.updates_by_hand or (not is_last and self._has_optimizer())
        if is_updated_at_times and not is_cleared and not (is_last and self.updates_by_hand):
            step.forget_readings()  # They are only a part of a later step's gradients.

    def _settle(self, step: Step) -> None:
        step.find_strays()
        for one in step.passes:
            one.is_settled = True
        step.phase, self._is_announced = Phase.APPLIED, False

    def _unfinished(self, step: Step) -> list[Pass]:
        """The training passes since the last backward pass ended."""
        return [one for one in step.passes if one.is_training and not one.is_finished]

    def _is_in_later_closure(self, step: Step) -> bool:
        return bool(self._closures and step.applied)

    def _notice_unseen_backward(self, step: Step) -> None:
        if step.phase is Phase.BEGUN and not step.has_backward and self._program.has_new_gradients():
            self._is_announced = True
            self.begin_backward()
            self.end_backward()

    def _notice_failure(self) -> None:
        """A backward pass or an update that raises says nothing. The program just turns up elsewhere."""
        step = self.step
        if step is not None and (step.phase is Phase.BACKWARD or (step.phase is Phase.UPDATING and not self._closures)):
            self._fail(step, self._unfinished(step))

    def _fail(self, step: Step, passes: list[Pass]) -> None:
        for one in passes:
            one.has_failed = True
        if self._is_trained and step.phase is not Phase.APPLIED:
            step.phase = Phase.FAILED
            step.forget_readings()

    def _replace_failed_try(self, step: Step, is_training: bool) -> None:
        failed = [one for one in step.passes if one.has_failed and one.is_training == is_training]
        self._is_retried |= is_training and step.phase is Phase.FAILED
        if failed:
            step.passes = [one for one in step.passes if one not in failed]
            blocks = {one.block for one in failed if one.is_settled and one.block is not None}
            step.forget_readings(lambda reading: reading.block in blocks)

    def _notice_clearing(self, step: Step) -> None:
        """Passes whose gradients were cleared lead to no update, unless they have moved the weights, as SAM's do."""
        earlier = [one for one in step.passes if one.is_finished and not one.is_settled]
        if not earlier or not self._program.is_cleared(may_wait=self._is_retried):
            return
        step.clearings += 1
        if self._is_retried:  # The step is tried again from its start.
            step.passes = [one for one in step.passes if one not in earlier]
        elif self._program.has_moved(may_wait=True):
            step.moves += 1
        elif self._unfinished(step):  # Else the same passes get another backward pass.
            for one in earlier:
                one.is_dropped = one.is_reached and (one.block is None or one.block != self._block)

    def _read_weights(self, step: Step) -> None:
        if not step.updaters:
            self._program.read_weights(step)

    def _read(self, step: Step, moment: Moment, names: Collection[str]) -> None:
        if self.clips_unseen and moment is not Moment.BACKWARD_END:
            return
        due = [name for name in names if name not in step.applied]
        if read := step.read_at.keys() & due:
            needless = {name for name in read if any(_makes_needless(one, name, moment) for one in step.read_at[name])}
            due = [name for name in due if name not in needless]
        if due:
            self._program.read_gradients(reading := Reading(moment, self._block), due)
            step.add_reading(reading)

    def _write(self, step: Step, is_over: bool = True) -> None:
        if not (step.passes or step.has_backward or step.has_block):
            return
        if step.phase is not Phase.FAILED:
            self._read_weights(step)
        is_written = step.writings and not step.is_rewritten and step.readings and step.readings[-1].is_written
        step.find_strays()
        is_first = self._take_place(step)
        passes = [one for one in step.passes if one.is_training == step.has_training]
        due = [one for one in passes if is_first or not one.is_written]
        counted, strays = [one for one in due if not one.is_stray], [one for one in due if one.is_stray]
        gradients, errors = ({}, {}) if is_written else self._gradients(step, is_first)
        for one in passes:
            one.is_written = True
        for reading in step.readings:
            reading.is_written = True
        self.has_steps = True
        assert self._written_at is not None
        self._program.write(
            Writing(step.number, self._lap, self._written_at, is_over, is_first, counted, strays, gradients, errors)
        )

    def _take_place(self, step: Step) -> bool:
        """Sets the lap and the repeat. Returns whether nothing has been written there.

        Evaluations have laps of their own, since only some ranks may run them.
        """
        was_training = self._written_at is not None and self._written_at != _EVALUATION
        if self._written_at is not None and was_training == step.has_training and not step.is_rewritten:
            return False
        if not was_training:
            lap, latest = self._laps.get(step.has_training, (0, None))
            self._lap = lap + 1 if latest is not None and step.number <= latest else lap
            self._laps[step.has_training] = self._lap, step.number
        self._written_at = step.writings if step.has_training else _EVALUATION
        if step.has_training:
            step.writings, step.is_rewritten = step.writings + 1, False
        return True

    def _gradients(self, step: Step, is_first: bool) -> tuple[dict[str, list[Reading]], dict[str, Exception]]:
        """Once an optimizer has stepped, the gradients that await another one are no part of the step."""
        errors = {name: error for one in step.readings if not one.is_written for name, error in one.errors.items()}
        names = [name for name in self._program.parameters() if name in step.read_at or name in errors]
        if step.updaters and not step.applied.issuperset(names):
            optimizers = self._program.optimizers()
            waiting = {name for one, held in optimizers.items() if one not in step.updaters for name in held}
            names = [name for name in names if name in step.applied or name not in waiting]
        gradients = {name: step.read_at[name] for name in names if name in step.read_at}
        if not is_first:
            gradients = {name: its for name, its in gradients.items() if not any(one.is_written for one in its)}
        gradients |= {name: _choices_among(its, name) for name, its in gradients.items() if len(its) > 1}
        return gradients, {name: errors[name] for name in names if name in errors and name not in step.read_at}


def _makes_needless(earlier: Reading, name: str, moment: Moment) -> bool:
    """Whether the earlier reading of a gradient leaves nothing to gain from one at this moment."""
    if earlier.moment is Moment.BACKWARD_END:
        return moment is Moment.AFTER_UPDATE_BY_HAND and name in earlier.whole
    is_too_late = moment is Moment.BLOCK_END or earlier.moment in (moment, Moment.UPDATE)
    return is_too_late or name in earlier.whole


def _choices_among(readings: list[Reading], name: str) -> list[Reading]:
    ordered = sorted(readings, key=lambda reading: reading.moment)
    return ordered[:1] if name in ordered[0].whole else ordered
