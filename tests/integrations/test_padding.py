"""The Transformers callback keeps padding out of the activations wherever it is certain which mask applies."""

import pytest
import torch
import transformers

from integrations.test_one_process import llama, trainer_of
from lbsummary.integrations._padding import masks_of
from reading import Log, assert_stats

TOKENS = torch.randint(1, 32, (2, 7), generator=torch.Generator().manual_seed(0))
RIGHT, LEFT = torch.tensor([[1] * 7, [1] * 3 + [0] * 4]), torch.tensor([[0] * 5 + [1] * 2, [0] + [1] * 6])
UP = "model.layers.0.mlp.up_proj"


def outputs_of(model, name):
    outputs = []
    model.get_submodule(name).register_forward_hook(lambda _, __, output: outputs.append(output.detach()))
    return outputs


def test_each_micro_batch_has_its_own_mask(tmp_path):
    masks, model, order = [RIGHT, LEFT, None], llama(), []
    batches = [{"input_ids": TOKENS, "labels": TOKENS, "attention_mask": mask} for mask in masks]
    batches[2]["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 0, 1]] * 2)  # Packed, with no padding.
    outputs = outputs_of(model, UP)
    model.register_forward_pre_hook(lambda _, __, batch: order.append(batch["attention_mask"]), with_kwargs=True)
    trainer_of(tmp_path, model, batches).train()
    real = [one.flatten(0, 1) if mask is None else one[mask > 0] for one, mask in zip(outputs, order, strict=True)]
    assert sum(map(len, real)) == 10 + 8 + 14
    assert_stats(Log(tmp_path), f"activations/{UP}", torch.cat(real))


def test_tokens_that_are_generated_within_the_step_do_not_count(tmp_path):
    class Generating(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            prompt = {name: inputs[name] for name in ("input_ids", "attention_mask")}
            model.generate(**prompt, max_new_tokens=3, min_new_tokens=3, do_sample=False, use_cache=True)
            return super().compute_loss(model, inputs, **options)

    outputs = outputs_of(model := llama(), UP)
    batch = {"input_ids": TOKENS, "labels": TOKENS, "attention_mask": LEFT}
    trainer_of(tmp_path, model, [batch], kind=Generating).train()
    assert [one.shape[1] for one in outputs] == [7, 1, 1, 7]
    assert_stats(Log(tmp_path), f"activations/{UP}", outputs[-1][LEFT > 0])


@pytest.mark.parametrize("length", [5, 7])
def test_an_encoder_and_a_decoder_get_their_own_masks(tmp_path, length):
    sizes = {"vocab_size": 32, "d_model": 12, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))
    labels, target = TOKENS[:, :length].clone(), torch.ones(2, length)
    labels[0, 2:], target[0, 2:], labels[1, 0] = -100, 0, -100  # An ignored label before others is no padding.
    cross = "decoder.block.0.layer.1.EncDecAttention"
    masks = {"encoder.block.0.layer.0.SelfAttention.q": RIGHT, f"{cross}.k": RIGHT, f"{cross}.q": target}
    masks |= {f"{cross}.v": RIGHT, f"{cross}.o": target, "lm_head": target, "encoder.final_layer_norm": RIGHT}
    outputs = {name: outputs_of(model, name) for name in masks}
    trainer_of(tmp_path, model, [{"input_ids": TOKENS, "attention_mask": RIGHT, "labels": labels}]).train()
    log = Log(tmp_path)
    for name, (output,) in outputs.items():
        assert_stats(log, f"activations/{name}", output[masks[name] > 0])


@pytest.mark.parametrize(
    "more",
    [
        {"attention_mask": torch.ones(2, 1, 7, 7)},
        {"attention_mask": torch.ones(2, 9)},
        {"pixel_values": torch.ones(2, 7, 3)},
        {"negatives": {"input_ids": TOKENS}},
        {"input_ids": TOKENS[None], "attention_mask": RIGHT[None]},
        {"decoder_input_ids": TOKENS, "decoder_attention_mask": torch.ones(2, 1, 7, 7)},
    ],
)
def test_a_mask_that_may_not_fit_is_not_applied(more):
    batch = {"input_ids": TOKENS, "attention_mask": RIGHT * torch.arange(1, 8), "labels": torch.ones(2)}
    assert [mask.tolist() for mask in masks_of(batch, None)] == [RIGHT.bool().tolist()]
    assert masks_of(batch | more, None) == []


def test_a_mask_is_not_applied_where_another_axis_is_as_long_as_the_text():
    batch, both = {"input_ids": TOKENS, "attention_mask": RIGHT, "labels": torch.ones(2)}, transformers.T5Config()
    for config in (transformers.BertConfig(num_labels=7), transformers.BertConfig(hidden_size=7), both):
        assert masks_of(batch, config) == []
    assert len(masks_of(batch | {"labels": TOKENS}, transformers.BertConfig(hidden_size=7))) == 1
    counts = [len(masks_of(dict.fromkeys(batch, torch.ones(rows, 7, dtype=int)), both)) for rows in (6, 7)]
    assert counts == [2, 0]
