"""What `watch` sees inside a model: further outputs, taps, masks, the outputs' gradients, and attention."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint

from lbsummary import SummaryWarning
from lbsummary.torch import tap, watch
from lbsummary.torch._recording import attention
from reading import assert_stats

ONLY = {"weights": False, "gradients": False}
MASK = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments, **options):
        return self.function(*arguments, **options)


def names(log, folder="activations"):
    return {tag.split("/")[1] for tag in log.tags if tag.startswith(folder + "/")}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_each_output_has_its_own_tag(summary, written):
    def normalise(features):
        features["embedding"] = features["embedding"] / features["embedding"].norm()
        return features

    model = nn.ModuleDict(
        {
            "gate": Apply(lambda x: (x * 2, *x.softmax(-1).topk(2))),
            "lstm": nn.LSTM(4, 3),
            "normalise": Apply(normalise),
            "residual": Apply(lambda x, other: (other, x + 1)),
            "in_place": Apply(lambda x: (x.mul_(3), x + 1)),
            "same": Apply(lambda x: (x,)),
        }
    )
    x = torch.randn(6, 4)
    with watch(model, summary, **ONLY) as watcher, watcher.step(0), torch.no_grad():
        logits, scores, _ = model.gate(x)
        sequence, (_, cell) = model.lstm(x)
        embedding = model.normalise({"tokens": x, "embedding": x[0]})["embedding"]
        model.residual(x, other=x * 5), model.in_place(x.clone()), model.same(x)
    expected = {"gate": logits, "gate.1": scores, "lstm": sequence, "lstm.1.0": sequence[-1], "lstm.1.1": cell}
    expected |= {"normalise": embedding, "residual": x + 1, "in_place": x * 3, "in_place.1": x * 3 + 1, "same": x}
    assert names(log := written()) == set(expected)
    for name, values in expected.items():
        assert_stats(log, f"activations/{name}", values)


def test_a_tap_gives_the_load_of_each_expert(summary, written):
    model = nn.ModuleDict({"router": Apply(lambda x: x.topk(2))})
    model.router.register_forward_hook(lambda module, _, output: (tap(module, "choices", output[1]), None)[1])
    x = torch.randn(300, 64) + torch.linspace(0, 2, 64)
    assert tap(model, "idle", x) is x
    with watch(model, summary, every=2, **ONLY) as watcher:
        for step in range(2):
            with watcher.step(step):
                choices = model.router(x)[1]
                tap(nn.ReLU(), "of another model", x)
    assert names(log := written()) == {"router", "router.choices"}
    assert [step for step, _ in log.series("activations/router.choices/mean")] == [0]
    histogram = log.histogram("activations/router.choices/histogram")
    lower_edges = np.array([histogram.min, *histogram.bucket_limit[:-1]])
    load = np.bincount(np.ceil(lower_edges).astype(int), histogram.bucket, 64)
    assert load.tolist() == choices.flatten().bincount(minlength=64).tolist()
    with pytest.raises(TypeError, match="tap"):
        tap("router", "choices", x)


def test_a_tap_does_not_spoil_the_tag_of_a_module(summary, written):
    model = nn.ModuleDict({"block": nn.ModuleDict({"relu": nn.ReLU()})})
    with pytest.warns(SummaryWarning, match="name of a module"), watch(model, summary, **ONLY) as watcher:
        with watcher.step(0):
            tap(model.block, "relu", model.block.relu(torch.ones(3)) * 7)
    assert_stats(written(), "activations/block.relu", torch.ones(3))


class Tokens(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.embed, self.up, self.relu = nn.Embedding(9, 4), nn.Linear(4, 6), nn.ReLU(inplace=True)
        self.flat, self.expert, self.pooled = nn.Flatten(0, 1), nn.Linear(6, 3), nn.Linear(6, 3)
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.embed(tokens)
        x = self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.expert(self.flat(x)).square().sum() + self.pooled(x.mean(1)).square().sum()

    def block(self, x):
        return self.relu(self.up(x))


def outputs_of(model, tokens):
    """By name, from a copy in which each output is a tensor of its own."""
    model, found = copy.deepcopy(model), {}
    model.relu.inplace, model.reentrant = False, None
    for name, module in model.named_children():
        module.register_forward_hook(lambda _, __, output, name=name: found.setdefault(name, output).retain_grad())
    model(tokens).backward()
    return found


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_padding_counts_neither_in_outputs_nor_in_their_gradients(summary, written, anywhere, reentrant):
    model, tokens, real = Tokens(reentrant), torch.randint(9, (2, 5)), MASK.bool()
    expected, unwatched = outputs_of(model, tokens), copy.deepcopy(model)
    with watch(model, summary, activation_gradients=True, **ONLY) as watcher, watcher.step(0, mask=MASK):
        model(tokens).backward()
    unwatched(tokens).backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), unwatched.parameters(), strict=True))
    assert names(log := written(), "activation_gradients") == set(expected)
    for name, output in expected.items():
        keep = {"flat": real.flatten(), "expert": real.flatten(), "pooled": ...}.get(name, real)
        assert_stats(log, f"activations/{name}", output.detach()[keep])
        assert_stats(log, f"activation_gradients/{name}", output.grad[keep])
    assert "_overview/activation_gradients" in log.tags


def test_the_gradient_of_a_transposed_view_that_is_changed_in_place(summary, written):
    model = nn.ModuleDict({"turn": Apply(lambda x: (x * 1).transpose(0, 1))})
    x, weights = torch.randn(5, 2, 3, requires_grad=True), torch.randn(2, 5, 3)
    with watch(model, summary, activation_gradients=True, **ONLY) as watcher, watcher.step(0, MASK.numpy()):
        model.turn(x).mul_(weights).sum().backward()
    assert_stats(written(), "activation_gradients/turn", weights[MASK.bool()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.float8_e4m3fn])
def test_a_nan_in_padding_does_not_count(summary, written, anywhere, dtype):
    model, x = nn.ModuleDict({"a": nn.Identity(), "b": nn.Identity()}), torch.randint(9, (2, 5, 3)).to(dtype)
    spoiled = torch.ones(2, 5).masked_fill(MASK == 0, math.nan)
    spoiled[0, 0] = math.nan
    with watch(model, summary, **ONLY) as watcher, watcher.step(0, MASK):
        model.a(x), model.b(spoiled)
    with pytest.warns(SummaryWarning, match="NaN"):
        log = written()
    assert_stats(log, "activations/a", x.float()[MASK.bool()])
    assert log.scalar("activations/b/nan_count") == 1


def test_a_mask_that_may_not_fit_is_not_applied(summary, written):
    shapes = {"heads": (2, 5, 5, 3), "source": (2, 5, 3), "target": (2, 4, 3), "cached": (2, 1, 3), "both": (2, 5, 3)}
    model = nn.ModuleDict({name: nn.Identity() for name in shapes})
    values, target = {name: torch.randn(shape) for name, shape in shapes.items()}, MASK[:, 1:]
    with pytest.warns(SummaryWarning, match="'activations/both' is left out"), watch(model, summary, **ONLY) as watcher:
        for name, tensor in values.items():
            with watcher.step(0, (MASK, 1 - MASK if name == "both" else target)):
                model[name](tensor)
    del values["both"]
    assert names(log := written()) == set(values)
    for name, tensor in values.items():
        assert_stats(log, f"activations/{name}", tensor[{"source": MASK > 0, "target": target > 0}.get(name, ...)])


@pytest.mark.parametrize("stride", [1, 2])
def test_channels_are_not_taken_for_positions(summary, written, stride):
    model = nn.ModuleDict({"conv": nn.Conv1d(3, 5, 1, stride), "relu": nn.ReLU(), "head": nn.Linear(3, 5)})
    with watch(model, summary, **ONLY) as watcher, watcher.step(0, MASK):
        scores = model.head(x := torch.randn(2, 5, 3))
        features = model.relu(filtered := model.conv(x.mT))
    assert_stats(log := written(), "activations/conv", filtered.detach())
    assert_stats(log, "activations/relu", features.detach())
    assert_stats(log, "activations/head", scores.detach()[MASK > 0])


@pytest.mark.parametrize("width", [4, 5])
def test_a_pooled_output_is_not_taken_for_one_number_a_token(summary, written, width):
    model, x = nn.ModuleDict({"hidden": nn.Identity(), "last": nn.Identity()}), torch.randn(2, 5, width)
    with watch(model, summary, **ONLY) as watcher, watcher.step(0, MASK):
        last = model.last(model.hidden(x).mean(1 if width == 5 else 2))
    assert_stats(written(), "activations/last", last if width == 5 else last[MASK > 0])


def test_rows_that_are_sorted_by_expert_are_not_masked(summary, written):
    model, x = nn.ModuleDict({"gate": nn.Identity(), "experts": nn.Sequential(nn.Identity())}), torch.randn(10, 3)
    with watch(model, summary, **ONLY) as watcher, watcher.step(0, MASK):
        model.experts(model.gate(x).flip(0))
    assert_stats(written(), "activations/experts.0", x)


def test_a_sources_mask_is_not_applied_to_a_target_of_its_length(summary, written):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model, tokens = transformers.T5Model(config), torch.randint(9, (2, 5))
    with pytest.warns(SummaryWarning, match="source and target"), watch(model, summary, **ONLY) as watcher:
        with watcher.step(0, MASK):
            model(tokens, attention_mask=MASK, decoder_input_ids=tokens)
    log = written()
    counts = [log.histogram(f"activations/{side}.final_layer_norm/histogram").num for side in ("encoder", "decoder")]
    assert counts == [7 * 8, 10 * 8]


def test_bad_masks(summary):
    model = nn.Identity()
    with watch(model, summary, **ONLY) as watcher:
        for mask, error in [("all", TypeError), (True, ValueError), (MASK.float().log(), ValueError)]:
            with pytest.raises(error, match="mask"), watcher.step(0, mask):
                pass
        with pytest.warns(SummaryWarning, match=r"\(5, 2\) fits no activation"), watcher.step(0, MASK.T):
            model(torch.ones(2, 5, 3))


def assert_attention(log, name, logits, queries=...):
    """`logits` are (batch, head, query, key), with -inf where a position is not allowed."""
    rows = logits.detach().double().transpose(1, 2)[queries].flatten(0, -2)
    rows = rows[rows.amax(-1) > -math.inf]
    assert log.scalar(f"attention/{name}/max_logit") == pytest.approx(rows.max().item(), 1e-5)
    entropy = torch.distributions.Categorical(logits=rows).entropy().mean().item()
    assert log.scalar(f"attention/{name}/entropy") == pytest.approx(entropy, 1e-5)


def test_attention_counts_the_allowed_positions(summary, written, anywhere, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_LOGITS", 80)  # Two queries at a time.
    q, k, bias = torch.randn(2, 4, 5, 8), torch.randn(2, 4, 5, 8), torch.randn(1, 4, 5, 5)
    causal = torch.ones(5, 5).tril().bool()
    allowed, logits = causal & MASK.bool()[:, None, None], q @ k.mT / math.sqrt(8)  # One query may see nothing.
    cases = {
        "causal": ({"is_causal": True}, logits.masked_fill(~causal, -math.inf)),
        "padded": ({"attn_mask": allowed}, logits.masked_fill(~allowed, -math.inf)),
        "biased": (
            {"attn_mask": bias.masked_fill(~allowed, torch.finfo().min), "scale": 1.0},
            (q @ k.mT + bias).masked_fill(~allowed, -math.inf),
        ),
        "grouped": ({"enable_gqa": True}, q @ k[:, :2].repeat_interleave(2, 1).mT / math.sqrt(8)),
    }
    if torch.__version__ < "2.5":
        del cases["grouped"]
    model = nn.ModuleDict({name: Apply(attend) for name in [*cases, "masked"]})
    with watch(model, summary, attention=True, activations=False, **ONLY) as watcher:
        with watcher.step(0):
            for name, (options, _) in cases.items():
                keys = k[:, :2] if name == "grouped" else k
                output = model[name](q, keys, keys, **options)
                torch.testing.assert_close(output, attend(q, keys, keys, **options), rtol=0, atol=0, equal_nan=True)
        with watcher.step(0, MASK):
            model.masked(q, k, k)
    log = written()
    for name, (_, expected) in cases.items():
        assert_attention(log, name, expected)
    assert_attention(log, "masked", logits, MASK.bool())


def test_attention_in_torchs_own_layers(summary, written):
    model, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), torch.randn(2, 5, 8)
    with torch.no_grad():
        fused = model.eval()(x)
    with watch(model, summary, attention=True, activations=False) as watcher:
        with watcher.step(0):
            checkpoint(model.train(), x, use_reentrant=False).sum().backward()
        with pytest.warns(SummaryWarning, match="fused"), watcher.step(0, prefix="eval/"), torch.no_grad():
            assert torch.equal(model.eval()(x), fused)
        with pytest.raises(AssertionError), watcher.step(1, prefix="failed/"):
            model.train()(x[..., :3])
    assert not torch.overrides.has_torch_function((x,))
    projected = nn.functional.linear(x, model.self_attn.in_proj_weight, model.self_attn.in_proj_bias)
    q, k, _ = projected.view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
    assert_attention(written(), "self_attn", q @ k.mT / 2)


@pytest.mark.parametrize("batch", [3, 4])
def test_attention_takes_a_mask_that_has_the_position_first(summary, written, batch):
    model, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), torch.randn(4, batch, 8)
    real = torch.arange(4) < torch.tensor([4, 2, 1, 3])[:batch, None]
    with watch(model, summary, attention=True) as watcher, watcher.step(0, real.T):
        model(x).sum().backward()
    projected = nn.functional.linear(x, model.self_attn.in_proj_weight, model.self_attn.in_proj_bias)
    q, k, _ = projected.view(4, batch, 3, 2, 4).permute(2, 1, 3, 0, 4)
    assert_attention(written(), "self_attn", q @ k.mT / 2, real)


@pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")
@pytest.mark.parametrize("whole", [True, False])
def test_attention_makes_no_model_compile_again(summary, whole):
    model, graphs = Apply(attend), []
    compiled = torch.compile(model if whole else model.forward, backend=lambda graph, _: graphs.append(graph) or graph)
    if not whole:
        model.forward, compiled = compiled, model
    torch.compiler.reset()
    with watch(model, summary, attention=True, every=2, **ONLY) as watcher:
        for step in range(2):
            with watcher.step(step):
                compiled(*[torch.ones(1, 2, 3)] * 3)
    assert len(graphs) == 1


def test_no_attention_draws_one_warning(summary):
    model = nn.Linear(2, 2)
    with pytest.warns(SummaryWarning, match="no call of scaled_dot_product_attention") as caught:
        with watch(model, summary, attention=True, **ONLY) as watcher:
            for step in range(3):
                with watcher.step(step):
                    model(torch.ones(2))
    assert len(caught) == 1


@pytest.mark.parametrize(("rate", "diverges"), [(5e-2, True), (2e-3, False)])
def test_logits_that_run_away_are_listed(summary, rate, diverges):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    with open(copy.__file__, "rb") as source:
        batches = torch.tensor(list(source.read(17 * 8 * 48))).view(17, 8, 48)
    with watch(model, summary, attention=True) as watcher:
        for step, tokens in enumerate(batches):
            with watcher.step(step):
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        summary.flush()
    assert any(found.name.endswith("self_attn/max_logit") for found in watcher.anomalies) == diverges
    assert bool(watcher.anomalies) == diverges


def test_the_layers_of_a_keras_model(summary, written, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    layers = [keras.layers.Dense(3, name="hidden"), keras.layers.ReLU(name="relu"), keras.layers.Dense(1, name="out")]
    model, x = keras.Sequential([keras.Input((4,)), *layers]), torch.randn(6, 4)
    with watch(model, summary, find_nan=True) as watcher, watcher.step(0):
        model(x).sum().backward()
    assert names(log := written()) >= {"hidden", "relu", "out"}
    assert_stats(log, "activations/hidden", layers[0](x).detach())
    assert all(f"weights/{name}/mean" in log.tags for name, _ in model.named_parameters())
