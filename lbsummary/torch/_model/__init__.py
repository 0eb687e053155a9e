"""Which layers and parameters a model has, and whose shard each parameter is."""

from .layers import Layer, Model, Role, may_run_fused
from .outputs import (
    GradientCall,
    Named,
    Output,
    claim_nodes,
    is_claimed,
    named_tensors_in,
    on_gradient_of,
    outputs_among,
    tensors_in,
)
from .parameters import GradientMarks, Holding, NotYetReducedError, Part, Sharing, real_values
from .wrappers import Wrappers, class_of, instances_of, subclasses_of
from .zero import Engine, engines_reported

__all__ = [
    "Engine",
    "GradientCall",
    "GradientMarks",
    "Holding",
    "Layer",
    "Model",
    "Named",
    "NotYetReducedError",
    "Output",
    "Part",
    "Role",
    "Sharing",
    "Wrappers",
    "claim_nodes",
    "class_of",
    "engines_reported",
    "instances_of",
    "is_claimed",
    "may_run_fused",
    "named_tensors_in",
    "on_gradient_of",
    "outputs_among",
    "real_values",
    "subclasses_of",
    "tensors_in",
]
