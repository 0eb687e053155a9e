"""The life of a training step. `machine` has its theory of operation. Nothing here imports torch."""

from .machine import Program, Steps
from .step import Moment, Pass, Phase, Reading, Step, Writing

__all__ = ["Moment", "Pass", "Phase", "Program", "Reading", "Step", "Steps", "Writing"]
