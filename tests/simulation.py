"""The real engines on a seeded network with a clock of its own.

A rank's program is a generator of actions. Each record is one digit of a sum, so a log shows how often each rank was
counted in each point.
"""

import contextlib
import heapq
import itertools
import math
import random
import types
from collections import Counter, defaultdict, deque
from unittest import mock

from lbsummary._base.notices import Notices
from lbsummary._base.places import Place
from lbsummary._exchange import State
from lbsummary._flushing import Action, Clock, Engine, Failure, Request, endings, engine, publisher
from lbsummary._flushing.held_points import LONGEST_QUIET
from lbsummary._kernels import Later
from lbsummary._records import Key
from lbsummary._records.scalars import Total

_DIGIT = 16
_POLL = 0.2
USUAL = Clock(1.0, LONGEST_QUIET, flushes_wait=True)


def every(seconds):
    """The clock of `flush_secs`."""
    return Clock(min(seconds, 5.0), min(seconds, LONGEST_QUIET), flushes_wait=False)


class Failed(Exception):
    """What a flush or a close raises into a program."""


class Interrupted(BaseException):
    """A signal handler has raised."""


class Network:
    """One rank's transport."""

    warning, broken = "", False

    def __init__(self, job, rank):
        self.job, self.rank, self.size, self.inbox = job, rank, job.size, deque()

    def send(self, receiver, data):
        self.job.send(self.rank, receiver, data)

    def receive(self):
        return self.inbox.popleft() if self.inbox else None

    def connect(self):
        return True

    def _nothing(self, *_):
        return ""

    start = busy = trouble = link_to = close = _nothing


class Log:
    """Rank 0's writer, and the thread that it runs on."""

    points, has_backlog = 0, False

    def __init__(self, job):
        self.job = job

    def run(self, task):
        def finish():
            task()
            self.job.ranks[0].turn()

        self.job.writes += 1
        if self.job.now < self.job.disk_stalls_at:
            self.job.after(self.job.delay * self.job.random.random(), finish)

    def take_too_large(self):
        return []

    def add(self, batch):
        job = self.job
        for key, total in sorted(batch.items(), key=lambda item: (item[0].lap, item[0].step)):
            point = (key.tag, key.step, key.lap)[: 2 + bool(key.lap)]
            digits = {rank: total.fixed_point // _DIGIT**rank % _DIGIT for rank in range(job.size)}
            job.points[point].append(+Counter(digits))
            job.order.append(point)
            job.written_at[point] = job.now
            self.points += 1

    def add_note(self, text):
        self.job.notes.append(text)

    def _nothing(self):
        return {}

    take_values = commit = close = stop = _nothing


class Rank:
    """Stands in for the driver and the session."""

    def __init__(self, job, rank, program):
        self.job, self.rank, self.network = job, rank, Network(job, rank)
        self.notices = Notices(postponed=True)
        self.notices.show_if_older = lambda seconds: None
        self.engine = Engine(self.network, job.timeout, job.clock or USUAL, self.notices)
        self.engine._writing, self.machine = Log(job), self.engine.machine
        self.engine._lookout.place = lambda: Place(self.place, self.place, False)
        self.engine._collector._fetcher = types.SimpleNamespace(run=lambda task: None, stop=lambda: None)
        self.program, self.place = self._opened(program), "train.py:1 in main"
        self.turns = -math.inf  # Those with a transition or a message, since the log was opened.
        self.all_blame, self.warnings = {}, []
        self.notices.warn = self.warnings.append
        note = self.engine._note
        self.engine._note = lambda blame: (self.all_blame.update(blame), note(blame))
        self.waiting = None  # A function that says whether the program may go on.
        self.frozen = self.polling = False
        self.interrupt_at = self.ended_at = None
        self.epoch = 0  # Counts the program's waits, so that an interrupted sleep does not wake it.

    def record(self, step, tag="ranks", lap=0):
        """`lap` is the one that the record is expected in."""
        self.job.recorded[(tag, step, lap)[: 2 + bool(lap)]][self.rank] += 1
        self.engine.pending.add(Key("sum", tag, step), Total(0.0, _DIGIT**self.rank))

    def stall_device(self):
        self.engine.pending.add(Key("sum", "stuck", 0), mock.Mock(Later, size=1))

    def flush(self, wait=True):
        wait = wait and not self.engine.has_blame
        self.engine.pending.request(request := Request(Action.FLUSH, awaited=wait))
        yield lambda: not wait or request.done
        self._raise_blame()

    def close(self):
        self.engine.pending.request(Request(Action.CLOSE))
        yield lambda: False
        self._raise_blame()

    def abandon(self, own_fault=True):
        blame, failure = (
            ({self.rank: "failed"}, Failure("OSError", self.place, "OSError: no")) if own_fault else ({}, None)
        )
        self.engine.pending.request(Request(Action.ABANDON, blame=blame, failure=failure, stall_limit=3))
        yield lambda: False

    def freeze(self, seconds=math.inf):
        self.frozen = True
        yield seconds
        self.frozen = False
        self.turn()

    def _opened(self, program):
        yield from self.flush()
        if self.rank == 0:
            self.engine.publisher.writer = self.engine._writing
            self.engine.publisher.opening = {"has clock": self.job.clock is not None}
        yield from self.flush()
        self.turns = 0
        try:
            yield from program(self)
        except Failed:
            yield from self.abandon(own_fault=False)

    def _raise_blame(self):
        assert not self.engine.publisher.errors, self.engine.publisher.errors[0]
        if (error := self.engine.take_error()) is not None:
            raise Failed(error)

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
        if self.frozen:
            return
        machine, before = self.machine, (self.machine.state, self.engine.active_at)
        if not self.engine.ended:
            self.engine._turn()
        if self.engine.ended and self.ended_at is None:
            self.ended_at = self.job.now
        if not (self.polling or self.engine.ended or (machine.is_at_rest and not self.waiting)):
            self.polling = True
            self.job.after(_POLL, self._poll)
        changed = (machine.state, self.engine.active_at) != before
        self.turns += changed
        if changed and self.turns == self.interrupt_at:
            self.interrupt_at = None
            self.resume(Interrupted())
        elif self.waiting and (self.engine.ended or self.waiting()):
            self.waiting = None
            self.job.after(0, lambda epoch=self.epoch: epoch == self.epoch and self.resume())

    def _poll(self):
        self.polling = False
        self.turn()


class Job:
    """With `clock=None` it is one without a background thread."""

    def __init__(self, size, program, seed=0, *, timeout=20.0, clock=USUAL, delay=0.01):
        self.size, self.timeout, self.clock, self.delay = size, timeout, clock, delay
        self.seed, self.random = seed, random.Random(seed)
        self.now, self.writes, self.disk_stalls_at = 0.0, 0, math.inf
        self.recorded = defaultdict(Counter)
        self.points = defaultdict(list)  # For each tag and step, how often each rank was counted, in each write.
        self.written_at, self.order, self.notes = {}, [], []
        self.said = []  # The crashes and hangs on the console, each with its time.
        self.messages_to_root = 0
        self._events, self._order, self._arrivals = [], itertools.count(), defaultdict(float)
        with self._simulated():
            self.ranks = [Rank(self, rank, program) for rank in range(size)]

    def _simulated(self):
        clock = types.SimpleNamespace(monotonic=lambda: self.now, sleep=lambda seconds: None)
        patches = contextlib.ExitStack()
        for module in (engine, publisher):
            patches.enter_context(mock.patch.object(module, "time", clock))
        for module in (engine, endings):
            patches.enter_context(mock.patch.object(module, "say", lambda one: self.said.append((self.now, one))))
        return patches

    def run(self):
        for rank in self.ranks:
            self.after(0, rank.resume)
        with self._simulated():
            while self._events:
                self.now, _, event = heapq.heappop(self._events)
                assert self.now < 50 * self.timeout, [(rank.rank, rank.machine.state) for rank in self.ranks]
                event()
        assert [rank.rank for rank in self.ranks if rank.machine.state is not State.ENDED and not rank.frozen] == []
        return self

    def after(self, seconds, event):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def send(self, sender, receiver, data):
        def arrive():
            self.ranks[receiver].network.inbox.append((sender, data))
            self.ranks[receiver].turn()

        # Messages overtake those of other pairs of ranks, but not those of their own.
        latency = self.delay * self.random.random() ** 4 * 10
        self._arrivals[sender, receiver] = arrival = max(self._arrivals[sender, receiver] + 1e-9, self.now + latency)
        self.messages_to_root += receiver == 0
        self.after(arrival - self.now, arrive)

    @property
    def incidents(self):
        """The crashes and hangs that stand."""
        return self.ranks[0].engine.publisher.endings.incidents

    def blamed(self):
        return set().union(*(rank.all_blame for rank in self.ranks))

    def assert_each_point_is_written_once_and_whole(self):
        wrong = {point: self.points[point] for point, counts in self.recorded.items() if self.points[point] != [counts]}
        assert not wrong and self.points.keys() == self.recorded.keys(), (self.size, self.seed, wrong)

    def assert_each_point_ends_up_whole(self):
        self.assert_nothing_is_counted_twice()
        assert {point: writes[-1] for point, writes in self.points.items()} == self.recorded

    def assert_nothing_is_counted_twice(self):
        """A point is written again only with what it had, and what came late."""
        for point, writes in self.points.items():
            assert writes[-1] <= self.recorded[point], point
            assert all(earlier <= later for earlier, later in itertools.pairwise(writes)), point
