"""Every number by which the rules judge. All are factors, unless their names say steps, records or seconds.

The exact checks have only their numbers of steps here. A change must be held to `benchmarks/anomalies.py`.
"""

from typing import NamedTuple

# All kinds.
RECENT_RECORDS = 16  # The usual value of a number is their median.
SUSPICIOUS = 10.0  # Enough to say where a fault began, but not to make one.
STANDS_OUT = 3.0  # Over the neighbouring tensors, or over the next rank.
AFTERMATH_STEPS = 100  # Within these, a finding is put down to an earlier one.
SPREAD_RECORDS = 3  # Within these, a sudden fault spreads to other layers.
MOST_FINDINGS = 100  # Of each kind.

# Exploding and vanishing layers.
TENSOR_RECORDS = 64  # How many of a tensor's are remembered.
SLOW_RECORDS = 32  # A slow change is measured over these.
EXPLOSION = 20.0
COLLAPSE = 100.0
BEYOND_OTHERS = 5.0  # Over the other weights' growth, or over the size at which the activations began.
GROWTH_AND_HEIGHT = 500.0
LARGE_LOGIT = 30.0
ROUNDING_NOISE = 1e-4  # Of the typical gradient. So small a one cancels, as a bias's does before a BatchNorm.
STEADY_STEPS = 64
CLIMB = 4.0  # A GAN's loss triples in a healthy run.

# Other tensors and numbers that blow up.
EXPONENTIAL_TENSOR = 25.0
EXPONENTIAL_NUMBER = 1e4
KEEPS_ITS_PACE = 0.8  # The exponent of the second half over that of the first.
LEAP = 1e5
LEAP_RECORDS = 8
NEXT_TO_NOTHING = 1e-6
LEVELS_OFF = 1.5

# Dead and stuck layers.
DEAD_RECORDS = 2
LONG_DEAD_RECORDS = 10  # Also the factor over the longest pause, for a tensor that has paused before.
STUCK_STEPS = 16
LAST_STEPS = 0.1  # The share of a run in which a schedule may have reached zero.

# Spikes.
SIGN_STEPS = 200  # How many of a vital sign's are remembered.
LEARNING_STEPS = 8
EARLY_LEAP = 30.0  # What a loss needs during those.
LEAST_RISE = 1.26
CALM = 1.12  # A sign that scatters less is calm.
LOSS_OF_ALL = 1.8  # Where no rank stands out, the others cannot show what the loss would have been.
MILD = 12.0  # Up to this, a loss may be following a target that has moved.
RECORD = 2.0  # Over the greatest value of the run, which is forgotten tenfold in FADING_STEPS.
FADING_STEPS = 5000
SUSPECT_SCATTERS = 4.0
WITNESSES = 3
QUIET_STEPS = 12  # Without a spike, after which the next one is news.
LONG_TURN_STEPS = 8
HABIT = 3  # So many jumps become a part of what is usual.


class Bar(NamedTuple):
    """How far one kind of vital sign must jump above its usual value."""

    rise: float
    rise_if_calm: float
    scatters: float  # The exponent, over the sign's own scatter.
    lead: float  # Over the next rank, for a rank to be named.


OF_LOSS = Bar(1.48, 1.48, 6.0, 1.4)
OF_GRADIENT_NORM = Bar(16.0, 10.0, 4.5, 1.0)
OF_OUTPUT = Bar(5.0, 5.0, 8.0, 1.4)
OF_GRADIENT = Bar(500.0, 500.0, 6.0, 4.0)  # One rank's, in the first layers, jump a hundredfold in healthy runs.
NEAR_THE_LOSS = Bar(500.0, 2.0, 7.0, 1.8)  # For the gradients of the last two outputs, which follow the loss.
OF_LAST_WEIGHT = Bar(8.0, 8.0, 6.0, 10.0)  # Its gradient sees a batch of one repeated token, unlike the others.

# NaN and Inf.
SKIPPED_STEPS = 20  # By then a scaler that began at 65,536 is scaling down, so the overflow is not its doing.

# Stragglers.
TIMER_STEPS, SLOW_STEPS = 20, 18
SLOWER, SLOWER_SECONDS = 1.5, 0.002
FAR_SLOWER, FAR_SLOWER_STEPS = 5.0, 10

# The exact checks.
SAME_DATA_STEPS = 8
DETACHED_STEPS = 16
ACCUMULATING_STEPS = 64  # Another library's optimizer may add up so many gradients before it applies them.
