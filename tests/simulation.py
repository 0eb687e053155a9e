"""The real state machines on a seeded network with a clock of its own.

A rank's program is a generator of actions. Each record is one digit of a sum, so a log shows how often each rank was
counted in each point.
"""

import heapq
import itertools
import math
import random
from collections import Counter, defaultdict, deque

from lbsummary._base.notices import Notices
from lbsummary._exchange import Link, Member, Root, State, effects, messages
from lbsummary._flushing.held_points import HeldPoints, ProgressKeeper
from lbsummary._records import Key, merge_batches
from lbsummary._records.bookkeeping import PROGRESS
from lbsummary._records.scalars import Total

_DIGIT = 16
_POLL = 0.2


class Failed(Exception):
    """What a flush or a close raises into a program: the blame."""


class Interrupted(BaseException):
    """A signal handler has raised."""


class Rank:
    """Stands in for the engine, the driver and the session."""

    def __init__(self, job, rank, program):
        self.job, self.rank = job, rank
        self.machine = (Member if rank else Root)(rank, job.size, job.timeout, job.period)
        self.program = self._opened(program)
        self.pending, self.inbox, self.keeper = {}, deque(), ProgressKeeper()
        self.flushed = self.settled = 0
        self.turns = -math.inf  # Those with a transition or a message, since the log was opened.
        self.blame, self.all_blame, self.warnings = {}, {}, []
        self.waiting = None  # A function that says whether the program may go on.
        self.frozen = self.polling = self.device_stalled = False
        self.interrupt_at = self.ended_at = None
        self.epoch = 0  # Counts the program's waits, so that an interrupted sleep does not wake it.

    def record(self, step, tag="ranks"):
        self.job.recorded[tag, step][self.rank] += 1
        self.pending = merge_batches([self.pending, {Key("sum", tag, step): Total(0.0, _DIGIT**self.rank)}])

    def flush(self, wait=True):
        if self.device_stalled:
            self.machine.fetching()
        else:
            self.machine.flush(self._take())
        self.flushed = number = self.flushed + 1
        yield lambda: not wait or self.settled >= number
        self._raise_blame()

    def close(self, patient=True):
        self.machine.close(self._take(), patient=patient)
        yield lambda: False
        self._raise_blame()

    def abandon(self, own_fault=True):
        self.machine.limit_stalls(3)
        self.machine.abandon(self._take(), {self.rank: "failed"} if own_fault else {})
        yield lambda: False

    def freeze(self):
        self.frozen = True
        yield math.inf

    def _opened(self, program):
        yield from self.flush()
        yield from self.flush()
        self.turns = 0
        try:
            yield from program(self)
        except Failed:
            yield from self.abandon(own_fault=False)

    def _take(self):
        batch, self.pending = self.pending, {}
        return batch

    def _raise_blame(self):
        blame, self.blame = self.blame, {}
        if blame:
            raise Failed(blame)

    def resume(self, error=None):
        self.waiting, self.epoch = None, self.epoch + 1
        try:
            wish = self.program.throw(error) if error else next(self.program)
        except StopIteration:
            return
        if callable(wish):
            self.waiting = wish
            self.turn()
        elif wish < math.inf:
            self.job.after(wish, lambda epoch=self.epoch: epoch == self.epoch and self.resume())

    def turn(self):
        machine = self.machine
        if self.frozen:
            return
        changed = False
        while machine.state is not State.ENDED:
            before, todo = machine.state, machine.advance(self.job.now, Link())
            changed |= bool(todo) or machine.state is not before
            for effect in todo:
                self._carry_out(effect)
            if self.inbox and (machine.state is not State.IDLE or machine.automatic):
                sender, data = self.inbox.popleft()
                machine.receive(sender, messages.unpack(data))
                changed = True
            elif not todo:
                break
        if (
            not self.polling
            and machine.state is not State.ENDED
            and (machine.automatic or machine.state is not State.IDLE)
        ):
            self.polling = True
            self.job.after(_POLL, self._poll)
        self.turns += changed
        if changed and self.turns == self.interrupt_at:
            self.interrupt_at = None
            self.resume(Interrupted())
        elif self.waiting and (machine.state is State.ENDED or self.waiting()):
            self.waiting = None
            self.job.after(0, lambda epoch=self.epoch: epoch == self.epoch and self.resume())

    def _poll(self):
        self.polling = False
        self.turn()

    def _carry_out(self, effect):
        if isinstance(effect, effects.Send):
            for receiver in effect.ranks:
                self.job.send(self.rank, receiver, messages.pack(effect.message))
        elif isinstance(effect, effects.Write):
            self.job.write(effect)
        elif isinstance(effect, effects.Collect):
            batch = self._take()
            self.machine.flush(batch | {PROGRESS: self.keeper.progress_after(batch)})
        elif isinstance(effect, effects.Warn):
            self.warnings.append(effect.message)
        else:
            self.blame |= effect.blame
            self.all_blame |= effect.blame
            if isinstance(effect, effects.Settled):
                self.settled += effect.flushes
            else:
                self.ended_at = self.job.now


class Job:
    def __init__(self, size, program, seed=0, *, timeout=20.0, period=None, delay=0.01):
        self.size, self.timeout, self.period, self.delay = size, timeout, period, delay
        self.random = random.Random(seed)
        self.now, self.rounds, self.disk_stalls_at = 0.0, 0, math.inf
        self.recorded = defaultdict(Counter)
        self.points = defaultdict(list)  # For each tag and step, how often each rank was counted, in each write.
        self.written_at, self.order = {}, []
        self.messages_to_root = 0
        self.notices = Notices(postponed=True)
        self._held = period and HeldPoints(period, timeout, size, self.notices)
        self._events, self._order, self._arrivals = [], itertools.count(), defaultdict(float)
        self.ranks = [Rank(self, rank, program) for rank in range(size)]

    def run(self):
        for rank in self.ranks:
            self.after(0, rank.resume)
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            assert self.now < 50 * self.timeout, [(rank.rank, rank.machine.state) for rank in self.ranks]
            event()
        assert [rank.rank for rank in self.ranks if rank.ended_at is None and not rank.frozen] == []
        return self

    def after(self, seconds, event):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def send(self, sender, receiver, data):
        def arrive():
            self.ranks[receiver].inbox.append((sender, data))
            self.ranks[receiver].turn()

        # Messages overtake those of other pairs of ranks, but not those of their own.
        latency = self.delay * self.random.random() ** 4 * 10
        self._arrivals[sender, receiver] = arrival = max(self._arrivals[sender, receiver] + 1e-9, self.now + latency)
        self.messages_to_root += receiver == 0
        self.after(arrival - self.now, arrive)

    def write(self, write):
        def finish():
            batches = [merge_batches(write.batches)] if self._held else write.batches
            for batch in batches:
                for key, total in (self._held.whole(batch, write, self.now) if self._held else batch).items():
                    digits = {rank: total.fixed_point // _DIGIT**rank % _DIGIT for rank in range(self.size)}
                    self.points[key.tag, key.step].append(+Counter(digits))
                    self.order.append((key.tag, key.step))
                    self.written_at[key.tag, key.step] = self.now
            self.ranks[0].machine.written({})
            self.ranks[0].turn()

        self.rounds += 1
        if self.now < self.disk_stalls_at:
            self.after(self.delay * self.random.random(), finish)

    def blamed(self):
        return set().union(*(rank.all_blame for rank in self.ranks))

    def assert_each_point_is_written_once_and_whole(self):
        assert dict(self.points) == {point: [counts] for point, counts in self.recorded.items()}

    def assert_nothing_is_counted_twice(self):
        """A point is written again only to add a rank that was late."""
        for point, writes in self.points.items():
            assert writes[-1] <= self.recorded[point], point
            assert all(earlier < later for earlier, later in itertools.pairwise(writes)), point
