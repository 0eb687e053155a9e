"""Which layers and parameters a model has, and whose shard each parameter is."""

from .layers import Layer, Model, Role, is_container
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
    traced_tensors_in,
)
from .parameters import UNSCALED, Holding, Part, Scale, Sharing, real_values
from .wrappers import Wrappers, class_of, instances_of, subclasses_of
from .zero import Engine

__all__ = [
    "UNSCALED",
    "Engine",
    "GradientCall",
    "Holding",
    "Layer",
    "Model",
    "Named",
    "Output",
    "Part",
    "Role",
    "Scale",
    "Sharing",
    "Wrappers",
    "claim_nodes",
    "class_of",
    "instances_of",
    "is_claimed",
    "is_container",
    "named_tensors_in",
    "on_gradient_of",
    "outputs_among",
    "real_values",
    "subclasses_of",
    "tensors_in",
    "traced_tensors_in",
]
