"""Finds the masks that keep the padding of a Transformers batch out of the activations."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

_IGNORED_LABEL = -100
_OF_THE_TEXT = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "labels", "shift_labels"),
    *("special_tokens_mask", "completion_mask", "assistant_masks", "decoder_input_ids", "decoder_attention_mask"),
}


def config_of(model: nn.Module) -> Any:
    """That of an encoder-decoder model within it, or else the outermost one. None if there is none."""
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    return max(configs, key=_has_two_texts, default=None)


def masks_of(batch: Any, config: Any) -> list[Tensor]:
    """A mask for each text of the batch. There is none if an activation of that shape may belong to something else."""
    if not isinstance(batch, Mapping):
        return []
    given = {name: value for name, value in batch.items() if value is not None and not _is_one_per_row(value)}
    if not all(name in _OF_THE_TEXT and isinstance(value, Tensor) for name, value in given.items()):
        return []  # It holds an image, a second text or a cache.
    masks = [_mask(given.get("input_ids", given.get("inputs_embeds")), given.get("attention_mask"))]
    if _has_two_texts(config) or "decoder_input_ids" in given:
        labels, mask = given.get("labels"), given.get("decoder_attention_mask")
        if mask is None and labels is not None and not labels.is_floating_point():
            mask = (labels != _IGNORED_LABEL).flip(1).cumsum(1).flip(1)  # What follows the last label is padding.
        masks.append(_mask(given.get("decoder_input_ids", mask), mask))
    elif "attention_mask" not in given:
        return []
    # A classifier's outputs have no axis of positions, and T5's table of (position, position) has none of rows.
    widths = [getattr(config, "num_labels", None)]
    widths += [getattr(config, "hidden_size", None)] if _is_one_per_row(batch.get("labels")) else []
    widths += [len(masks[0])] if masks[0] is not None and len(masks) > 1 else []
    known = [mask for mask in masks if mask is not None and mask.shape[1] not in widths]
    return known if len(known) == len(masks) else []


def _has_two_texts(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False))


def _is_one_per_row(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.dim() < 2)


def _mask(tokens: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """None unless it has the tokens' shape. Packed sequences may number their parts in it, from 1."""
    if tokens is None:
        return None
    if mask is None:
        return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    return mask > 0 if mask.shape == tokens.shape[:2] else None
