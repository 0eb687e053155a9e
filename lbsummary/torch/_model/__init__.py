"""Which layers and parameters a model has, and whose shard each parameter is."""

from .layers import Layer, Model, Role, may_run_fused, tensors_in
from .parameters import GradientMarks, Holding, NotYetReducedError, Part, Sharing, real_values
from .wrappers import Wrappers, class_of, instances_of, subclasses_of

__all__ = [
    "GradientMarks",
    "Holding",
    "Layer",
    "Model",
    "NotYetReducedError",
    "Part",
    "Role",
    "Sharing",
    "Wrappers",
    "class_of",
    "instances_of",
    "may_run_fused",
    "real_values",
    "subclasses_of",
    "tensors_in",
]
