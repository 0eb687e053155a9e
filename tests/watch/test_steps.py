"""The state machine of the steps, driven by a script in place of torch's hooks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbsummary.torch._steps import Moment, Steps


class Kept:
    def fold(self, notes):
        return notes


KEPT = Kept()


class Script:
    """A program with the parameters `a` and `b`. Each backward pass adds 1 to their gradients."""

    def __init__(self, first=0, optimizers=None, is_whole=True):
        self.steps, self.written = Steps(self, first), []
        self.held = {"o": "ab"} if optimizers is None else optimizers
        self.gradients, self.weight, self.is_whole = {}, 0, is_whole
        self.left, self.weight_then, self.pending, self.count = False, 0, [], 0

    def run(self, words):
        for word in words.split():
            name, _, argument = word.partition(":")
            getattr(self, f"do_{name}")(*[argument] * bool(argument))
        return self

    def result(self):
        self.steps.close(is_last=True)
        return self.written

    def do_tell(self, number):
        self.steps.tell(int(number))

    def do_block(self, number):
        self.steps.tell(int(number))
        self.steps.enter_block()

    def do_end(self, how=""):
        self.steps.leave_block(has_failed=how == "raising")

    def do_pass(self, kind="training"):
        self.count += 1
        if (begun := self.steps.begin_pass("model", kind != "evaluation")) is not None:
            begun.note(KEPT, self.count)
            begun.is_reached = self.steps.in_block
            self.pending += [begun] * (kind == "training")
            self.steps.end_pass(begun, has_failed=kind == "raising")

    def do_backward(self, how=""):
        counts = self.steps.begin_backward()
        for reached in self.pending:
            reached.is_reached = True
        self.gradients, self.pending = {name: self.gradients.get(name, 0) + 1 for name in "ab"}, []
        if how != "raising":
            self.left, self.weight_then = True, self.weight
            counts and self.steps.end_backward()

    def do_scale(self, factor):
        self.gradients = {name: value * float(factor) for name, value in self.gradients.items()}

    def do_clip(self):
        self.steps.clip("ab")
        self.do_scale(0.01)

    def do_update(self, optimizer="o"):
        self.steps.begin_update(optimizer, self.held[optimizer], count=70)
        self.do_move()
        self.steps.end_update(optimizer, self.held[optimizer])
        self.steps.write_if_done()

    def do_move(self):
        self.weight += 1

    def do_clear(self):
        self.gradients = {}

    def do_flush(self):
        self.steps.flush()

    # What the machine asks for.

    def begin(self, step):
        self.found = None

    def end(self, step):
        pass

    def read_weights(self, step):
        self.found = self.weight if self.found is None else self.found

    def read_gradients(self, reading, names):
        reading.notes = {name: self.gradients[name] for name in names if name in self.gradients}
        reading.found.update(reading.notes)
        reading.whole.update(reading.notes if self.is_whole else ())

    def write(self, writing):
        passes = sorted(writing.notes().get(KEPT, []))
        gradients = {name: [one.notes[name] for one in readings] for name, readings in writing.gradients.items()}
        self.last = writing
        if writing.is_first or passes or gradients:
            self.written.append((writing.number, self.found, passes, gradients.get("a", []), gradients.get("b", [])))

    def parameters(self):
        return "ab"

    def optimizers(self):
        return self.held

    def has_new_gradients(self):
        return False

    def has_moved(self, may_wait):
        return self.weight != self.weight_then

    def is_cleared(self, may_wait):
        return self.left and not self.gradients


STEP = "pass backward update clear "
# Each written step is its number, its weight, its passes, and the readings of the two gradients.
CASES = {
    "steps are counted": (2 * STEP, [(0, 0, [1], [1], [1]), (1, 1, [2], [1], [1])]),
    "micro-batches add up": ("pass backward pass:evaluation " + STEP, [(0, 0, [1, 3], [2], [2])]),
    "counting goes on from a number": ("tell:7 " + 2 * STEP, [(7, 0, [1], [1], [1]), (8, 1, [2], [1], [1])]),
    "clipping comes after": ("pass backward clip update", [(0, 0, [1], [1], [1])]),
    "a later pass withdraws a reading": ("pass backward clip " + STEP, [(0, 0, [1, 2], [1.01], [1.01])]),
    "a batch is dropped": ("pass backward clear " + STEP, [(0, 0, [2], [1], [1])]),
    "an attack is no step": ("tell:4 " + 30 * "pass backward clear " + STEP, [(4, 0, [31], [1], [1])]),
    "weights are changed between micro-batches": (3 * "pass backward move " + STEP, [(0, 0, [1, 2, 3, 4], [4], [4])]),
    "micro-batches are left over": (STEP + "pass backward", [(0, 0, [1], [1], [1])]),
    "own rescaling counts": ("pass backward scale:3 update", [(0, 0, [1], [3], [3])]),
    "unless a block ends before it": ("block:0 pass backward end scale:3 update", [(0, 0, [1], [1], [1])]),
    "SAM is one step": (2 * ("pass backward move clear " + STEP), [(0, 0, [1, 2], [1], [1]), (1, 2, [3, 4], [1], [1])]),
    "a pass that leads nowhere": ("pass:unused " + STEP + "pass:unused", [(0, 0, [2], [1], [1])]),
    "a forward pass fails": ("pass backward pass:raising " + STEP, [(0, 0, [1, 3], [2], [2])]),
    "a backward pass fails": ("pass backward pass backward:raising clear " + STEP, [(0, 0, [3], [1], [1])]),
    "a block fails": (2 * "block:0 pass backward end:raising clear " + f"block:0 {STEP} end", [(0, 0, [3], [1], [1])]),
    "a failed step has no gradient": ("block:0 pass backward end:raising", [(0, 0, [1], [], [])]),
    "blocks say which passes count": (f"pass block:0 {STEP} end {2 * STEP}", [(0, 0, [2], [1], [1])]),
    "an evaluation yields": (
        f"block:0 pass:evaluation end block:0 {STEP} end block:0 pass:evaluation end",
        [(0, 0, [2], [1], [1])],
    ),
    "an evaluation alone": (
        "block:0 pass backward end update block:1 pass:evaluation end",
        [(0, 0, [1], [1], [1]), (1, 1, [2], [], [])],
    ),
    "an evaluation does not set the count": (
        f"{STEP} block:50 pass:evaluation end {STEP}",
        [(0, 0, [1], [1], [1]), (50, 1, [2], [], []), (1, 1, [3], [1], [1])],
    ),
    "partial gradients": (f"tell:0 pass backward tell:1 {STEP}", [(0, 0, [1], [], []), (1, 0, [2], [2], [2])]),
    "a flush between micro-batches": (f"block:0 pass backward end flush tell:0 {STEP}", [(0, 0, [1, 2], [2], [2])]),
}


@pytest.mark.parametrize("name", CASES)
def test_with_an_optimizer(name):
    words, expected = CASES[name]
    assert Script().run(words).result() == expected


@pytest.mark.parametrize("update", ["move clear", "move scale:0 clear", "clear"])
def test_an_update_by_hand(update):
    result = Script(optimizers={}).run(2 * f"pass backward pass backward {update} ").result()
    assert [(number, passes, a) for number, _, passes, a, _ in result] == [(0, [1, 2], [2]), (1, [3, 4], [2])]


def test_an_optimizer_that_never_steps_costs_two_steps_and_no_wrong_number():
    result = Script().run(4 * "pass backward move clear ").result()
    assert result == [(0, 0, [], [], []), (2, 2, [3], [1], [1]), (3, 3, [4], [1], [1])]


def test_the_first_number_is_the_optimizers_count_unless_one_is_known():
    assert [number for number, *_ in Script(None).run(2 * STEP).result()] == [70, 71]
    assert [number for number, *_ in Script(5).run(2 * STEP).result()] == [5, 6]


def test_two_optimizers_that_take_turns():
    both, turn = {"d": "a", "g": "b"}, "pass backward update:d pass clear backward scale:5 update:g clear "
    assert Script(0, both).run(turn).result() == [(0, 0, [1], [1], []), (1, 1, [2], [], [5])]
    assert Script(0, both).run(f"tell:3 {turn} tell:4 {turn}").result() == [
        (3, 0, [1, 2], [1], [5]),
        (4, 2, [3, 4], [1], [5]),
    ]


def test_gradients_that_may_not_be_whole_are_read_again():
    script = Script(is_whole=False).run("block:0 pass backward end scale:2 clip update")
    assert [one.moment for one in script.last.gradients["a"]] == [Moment.BLOCK_END, Moment.CLIPPING, Moment.UPDATE]
    assert script.result() == [(0, 0, [1], [1, 2, 0.02], [1, 2, 0.02])]


def test_a_number_that_comes_again_is_a_new_point_and_a_step_that_goes_on_is_written_anew():
    script = Script().run(f"tell:1 {STEP} tell:0 {STEP} flush")
    assert script.last[:3] == (0, 1, 0)
    script.run(f"tell:0 {STEP}").result()
    assert script.last[:3] == (0, 1, 1) and script.written[-1][2] == [2, 3]


def test_a_program_that_skips_each_update_still_gets_steps():
    assert len(Script().run(2100 * "pass backward clear ").written) == 2


def test_a_program_may_go_over_to_updates_by_hand():
    result = Script().run(STEP + 4 * "pass backward move clear ").result()
    assert [(number, a) for number, _, _, a, _ in result] == [(0, [1]), (1, []), (3, [1]), (4, [1])]


def test_a_flush_between_two_optimizers_changes_nothing():
    script = Script(0, {"d": "a", "g": "b"}).run("pass backward update:d flush update:g flush")
    assert script.written == [(0, 0, [1], [1], [1])]


def test_memory_does_not_grow_with_the_passes():
    script = Script().run(1000 * "pass:unused " + 1000 * "pass backward ")
    assert len(script.steps.step.passes) < 20 and len(script.run("update").result()[0][2]) == 1000


@given(st.data())
def test_blocks_numbers_evaluations_and_flushes_change_nothing(data):
    optimizers = data.draw(st.sampled_from([{"o": "ab"}, {"d": "a", "g": "b"}, {}]))
    update = " ".join(f"update:{name}" for name in optimizers) or "move"
    steps = [
        (data.draw(st.integers(1, 3)) * "pass backward ", data.draw(st.sampled_from(["", "clip"])), update, "clear")
        for _ in range(3)
    ]
    expected = Script(0, optimizers).run(" ".join(" ".join(parts) for parts in steps)).result()
    style, words = data.draw(st.sampled_from(["tell", "block"])), []
    for number, parts in enumerate(steps):
        end = data.draw(st.integers(1, 4))
        words += [f"{style}:{number}", *parts[:end], "end" * (style == "block"), *parts[end:]]
        words.append(data.draw(st.sampled_from(["", "flush"])))
    assert Script(0, optimizers).run(" ".join(words)).result() == expected and len(expected) == 3
