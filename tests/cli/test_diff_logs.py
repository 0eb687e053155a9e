"""`lbsummary diff` of event logs."""

import math
import re
import tracemalloc
import uuid
from pathlib import Path

import numpy as np
import pytest
import tensorboardX
import torch
from tensorboardX.proto.event_pb2 import Event

from launching import run
from lbsummary import Summary, SummaryWriter
from lbsummary._cli import main
from lbsummary._cli.logs import run as reader
from lbsummary._events.framing import framed
from lbsummary._overview.order import in_order_of_computing
from lbsummary.torch import watch
from reading import without_ending

pytestmark = pytest.mark.filterwarnings("ignore:.* NaN and .* Inf")
VALUES = np.random.default_rng(0).normal(size=1000)


@pytest.fixture
def diff(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(["diff", *arguments]), *capsys.readouterr())


def log(folder, record, steps=range(3), stats=None, shards=1, **options):
    """`record(step)` gives numbers and arrays by tag."""
    with Summary(folder, **options) as summary:
        for step in steps:
            for tag, value in record(step).items():
                if np.ndim(value):
                    for shard in np.array_split(value, shards):
                        summary.reduce_stats(tag, shard, step, stats=stats)
                else:
                    summary.reduce_scalar(tag, value, step)


def write(path, points):
    events = (Event(step=step, summary={"value": [{"tag": tag, "simple_value": x}]}) for step, tag, x in points)
    Path(path).mkdir(exist_ok=True)
    name = f"events.out.tfevents.{len(list(Path(path).iterdir()))}"
    Path(path, name).write_bytes(b"".join(framed(event.SerializeToString()) for event in events))


def first(out):
    step, name = re.match(r"First difference: step (\d+), (\S+):", out).groups()
    return int(step), name


def test_the_report(diff):
    def record(step, factor):
        sizes = {f"activations/{layer}": factor**step if layer >= 2 else 1 for layer in range(4)}
        return {tag: np.ones(4) * size for tag, size in sizes.items()} | {"loss": 2 * factor ** (step * step)}

    log("a", lambda step: record(step, 1.25) | {"old\x1b": 1}, range(5), ["rms", "max"])
    log("b", lambda step: record(step, 1), range(4), ["rms"])
    assert diff("a", "b") == (
        1,
        "First difference: step 1, activations/2: rms 1.25 against 1 (rtol 1e-05, atol 0)\n\n"
        "step 1, in the order of computing  statistic     A  B  difference        jump\n"
        "activations/1                      rms           1  1           0\n"
        "activations/2                      rms        1.25  1     2.5e-01  x2,500,000\n"
        "activations/3                      rms        1.25  1     2.5e-01\n"
        "loss                                           2.5  2     2.5e-01\n\n"
        "step  differ  greatest  jump  in\n"
        "   1  3 of 5   2.5e-01        activations/2\n"
        "   2  3 of 5   1.4e+00    x6  loss\n"
        "   3  3 of 5   6.5e+00    x4  loss\n\n"
        "Not compared:\n"
        "  1 step only in a: 4\n"
        "  1 tag only in a: old\\x1b\n"
        "  statistics only in a: max\n",
        "",
    )
    assert diff("b", "b") == (0, "No difference in 5 tags at 4 steps that both runs have (rtol 1e-05, atol 0).\n", "")
    assert diff("a", "b", "--common", "--rtol", "7")[0] == diff("a", "b", "--common", "--atol", "13")[0] == 0
    assert first(diff("a", "b", "--rtol", "1")[1]) == (2, "loss")
    assert first(diff("a", "b", "--tags", "activations/3", "--tags", "x")[1]) == (1, "activations/3")


def test_a_scalar_that_is_rounding_noise_is_no_evidence(diff):
    for name, value in (("a", 0.0), ("b", 2.2e-16), ("c", 1e-12)):
        write(name, [(0, "momentum", value)])
    status, out, _ = diff("a", "b")
    assert status == 0 and "near zero" in out
    assert diff("a", "c")[0] == diff("a", "b", "--rtol", "0")[0] == 1


def test_a_percentile_that_is_not_compared_is_named(diff):
    for name, factor in (("a", 1), ("b", 2)):
        log(name, lambda _, factor=factor: {"w": np.r_[np.arange(9.0) * factor, 50]}, stats=["absmax", "p50"])
    status, out, _ = diff("a", "b")
    assert status == 0 and "w/p50" in out.partition("Not compared")[2]


def test_the_order_of_computing():
    expected = [
        *("weights/head.weight", "weights/stem.weight", "weights/a.q.weight", "weights/a.gate"),
        *("activations/stem", "activations/a.q", "attention/a/entropy", "activations/a.o", "activations/head"),
        "vitals/loss",
        *("activation_gradients/head", "gradients/head.weight", "gradients/a.gate", "gradients/a.q.weight"),
        *("activation_gradients/stem", "gradients/stem.weight"),
        *("gradients/total_2norm", "lr", "updates/stem.weight/ratio", "optimizer/stem.weight/exp_avg"),
        *("eval/activations/stem", "val_loss"),
    ]
    gradients = [name.replace("weights/", "gradients/") for name in expected[:4]]
    assert in_order_of_computing(dict.fromkeys([*expected[:-5:-1], *gradients, *expected])) == expected
    numbered = [f"Dense_{number}/kernel" for number in range(12)]
    for recorded in (numbered, sorted(numbered), numbered[::-1]):
        for family, direction in (("weights/", 1), ("gradients/", -1)):
            ordered = in_order_of_computing(family + name for name in recorded)
            assert ordered == [family + name for name in numbered[::direction]]
    stages = ["s0/activations/x", "s1/activations/x", "s1/gradients/x.w", "s0/gradients/x.w"]
    assert in_order_of_computing(sorted(stages)) == stages
    for prefix in ("cross_attention/", "loss_weights/"):
        tags = [f"{prefix}weights/fc.weight", f"{prefix}activations/fc", f"{prefix}gradients/fc.weight"]
        assert in_order_of_computing(tags[::-1]) == tags


def test_a_watched_llama(diff, monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama import modeling_llama

    def train(name, attention="sdpa", epsilon=1e-6, half=False):
        torch.manual_seed(0)
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, attn_implementation=attention, **sizes))
        model.model.layers[1].input_layernorm.variance_epsilon = epsilon
        optimizer = torch.optim.AdamW(model.parameters())
        with Summary(name) as summary, watch(model, summary, every=1) as watcher:
            for step, tokens in enumerate(torch.randint(64, (2, 4, 16))):
                with watcher.step(step), torch.autocast("cpu", enabled=half):
                    model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    train("good"), train("eager", "eager"), train("epsilon", epsilon=1e-5), train("half", epsilon=1e-3, half=True)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x, right=modeling_llama.rotate_half: -right(x))
    train("rotary")
    assert diff("good", "eager")[0] == 0
    assert first(diff("good", "epsilon")[1]) == (0, "activations/model.layers.1.input_layernorm")
    assert first(diff("good", "rotary")[1]) == (0, "activations/model.layers.0.self_attn.o_proj")
    out = diff("good", "half")[1]
    assert first(out) == (0, "activations/model.layers.0.self_attn.q_proj")
    assert re.search(r"^activations/model.layers.1.input_layernorm .* x[\d,]{2,}$", out, re.MULTILINE)


PARALLEL = """
import contextlib, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from lbsummary import Summary
from lbsummary.torch import watch

dist.init_process_group("gloo")
for name in ("ddp", "fsdp2", "no_all_reduce", "alone")[: 4 - dist.get_rank()]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 33), nn.LayerNorm(33), nn.GELU(), nn.Linear(33, 4))
    batches = torch.randn(3, 16, 8).chunk(1 if name == "alone" else 2, 1)[dist.get_rank()]
    if name != "alone":
        model = fully_shard(model) if name == "fsdp2" else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    with Summary(name, "self" if name == "alone" else None) as summary, watch(model, summary, every=1) as watcher:
        for step, batch in enumerate(batches):
            with watcher.step(step), model.no_sync() if name == "no_all_reduce" else contextlib.nullcontext():
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def test_one_rank_equals_ddp_and_fsdp2_but_not_a_missing_all_reduce(diff, tmp_path):
    Path("job.py").write_text(PARALLEL)
    run(tmp_path, "job.py", launcher="torchrun", ranks=2, preload="torch")
    for name in ("ddp", "fsdp2"):
        status, out, _ = diff("alone", name)
        assert status == 0 and "only in" not in out and "lacks" not in out, out
    status, out, _ = diff("alone", "no_all_reduce")
    assert status == 1 and first(out)[0] <= 1


@pytest.mark.parametrize("stats", [None, ["mean"], ["mean", "2norm"], ["histogram"], ["rms", "p50"], ["min", "max"]])
def test_rounding_is_no_difference_and_a_shift_is(diff, stats):
    centred = VALUES - VALUES.mean()
    log("a", lambda _: {"x": centred}, stats=stats)
    log("b", lambda _: {"x": np.float32(centred * (1 + 3e-7))}, stats=stats, shards=7)
    log("c", lambda step: {"x": centred + 0.01 * (step == 2)}, stats=stats)
    status, out, _ = diff("a", "b")
    assert status == 0 and ("means near zero" in out) == (stats == ["mean"])
    assert diff("a", "b", "--rtol", "0")[0] == 1
    assert first(diff("a", "c")[1]) == (2, "x")


def test_one_element_that_rounds_to_zero_is_no_difference(diff):
    log("a", lambda _: {"x": np.append(VALUES, 0)}), log("b", lambda _: {"x": np.append(VALUES, 1e-9)})
    assert diff("a", "b")[0] == 0
    assert "x: zero_fraction" in diff("a", "b", "--tags", "*/zero_fraction")[1]


def test_nan_equals_only_nan(diff):
    for name, bad in {"a": math.nan, "b": math.nan, "c": 0.0, "d": math.inf}.items():
        log(name, lambda step, bad=bad: {"loss": math.nan, "x": np.append(VALUES, bad if step else 0)})
    assert diff("a", "b")[0] == 0
    assert first(diff("a", "c", "--rtol", "9")[1]) == first(diff("d", "a")[1]) == (1, "x")


def test_a_gradient_that_cancels_is_named_and_not_compared(diff):
    def record(noise, size=1e-9):
        gradients = {f"gradients/{name}": VALUES for name in "abc"} | {"gradients/k.bias": VALUES * size * noise}
        return lambda step: gradients | {"weights/k.bias": VALUES * step * noise}

    log("a", record(1)), log("b", record(2)), log("c", record(2, 1e-3)), log("d", record(1, 0)), log("e", record(2, 0))
    status, out, _ = diff("a", "b")
    assert status == 0 and "rounding noise in both runs: gradients/k.bias, weights/k.bias" in out
    assert first(diff("a", "c")[1]) == first(diff("a", "b", "--rtol", "0")[1]) == (0, "gradients/k.bias")
    assert first(diff("d", "e")[1]) == (1, "weights/k.bias")


def test_activation_gradients_may_share_the_factor_of_the_ranks(diff):
    for name, factors in {"one": (1, 1, 1), "four": (4, 4, 4), "bug": (8, 8, 4), "odd": (1.1, 1.1, 1.1)}.items():
        log(name, lambda _, f=factors: {f"activation_gradients/h.{n}": VALUES * f[n] for n in range(3)})
    status, out, _ = diff("one", "four")
    assert status == 0 and "a loss scale: 0.25" in out
    assert first(diff("bug", "one")[1]) == (0, "activation_gradients/h.1")
    assert first(diff("odd", "one")[1]) == (0, "activation_gradients/h.2")


def test_timings_and_cards_are_not_the_answer(diff):
    for seconds, name in enumerate("ab", 1):
        with Summary(name, trainer=0) as summary:
            summary.reduce_ranks("step", seconds, 0)
            summary.reduce_scalar_all("memory", seconds, 0)
            summary.reduce_scalar("eval/runtime", seconds, 0)
            summary.reduce_scalar("_overview/count", seconds, 0)
            summary.reduce_scalar("step/loss", 1, 0)
            summary.report_text("note", name, 0)
    status, out, _ = diff("a", "b")
    assert status == 0 and "1 tag at 1 step" in out and "_overview" not in out
    assert "them: model0/step, model0/rank0/memory, model0/eval/runtime\n" in out and "like: model0/note" in out
    assert first(diff("a", "b", "--tags", "*/step")[1]) == (0, "model0/step")
    assert diff("a", "b", "--tags", "*_overview*")[0] == 2


def test_runs_with_nothing_in_common_or_with_damage_are_never_the_same(diff):
    log("a", lambda _: {"x": 1}), log("tags", lambda _: {"y": 1}), log("steps", lambda _: {"x": 1}, range(5, 9))
    log("damaged", lambda _: {"x": 1}), log("many/1", dict.fromkeys, ()), log("many/2", dict.fromkeys, ())
    (path,) = Path("damaged").iterdir()
    path.write_bytes(without_ending(path.read_bytes())[:-9] + b"x" * 9)
    np.save("t.npy", [1])
    for other, in_out, in_err in [
        ("tags", "1 tag only in tags: y", "a and tags have no number in common"),
        ("steps", "4 steps only in steps: 5 to 8", "no number in common"),
        ("damaged", "2 steps that could be read", "damaged at byte"),
        ("many", "", "many holds several runs, so name one: many/1, many/2"),
        ("many/1", "3 steps only in a", "no number in common"),
        ("t.npy", "", "t.npy: not an event file"),
        ("gone", "", "gone: No such file"),
    ]:
        status, out, err = diff("a", other)
        assert status == 2 and in_out in out and in_err in err, other


def test_urls_other_writers_and_folders_that_hold_more(diff):
    url = f"memory://{uuid.uuid4().hex}"
    log(f"{url}/run", lambda step: {"loss": step, "w": VALUES}, append=False)
    with tensorboardX.SummaryWriter("x") as writer:
        for step in range(3):
            writer.add_scalar("loss", min(step, 1), step)
            writer.add_scalars("parts", {"one": 1}, step)
    status, out, _ = diff(url, "x")
    assert (status, first(out)) == (1, (2, "loss")) and "1 run that the other side lacks: x/parts/one" in out
    np.save("x/dump.npy", [1])
    assert diff("x", "x")[1].startswith("No difference in 1 layer")
    assert diff("x", "x", "--tags", "*")[1].startswith("No difference in 2 tags")


@pytest.mark.parametrize("window", [4096, 0])
def test_only_the_points_that_tensorboard_shows_count(diff, monkeypatch, window):
    monkeypatch.setattr(reader, "_WINDOW_POINTS", window)
    log("a", lambda step: {"x": step, "y": step}, range(99))
    log("resumed", lambda step: {"x": step * (step < 5), "y": step}, range(80))
    assert first(diff("a", "resumed")[1]) == (5, "x")
    log("resumed", lambda step: {"x": step, "y": step}, range(4, 99), resume_step=4)
    assert diff("a", "resumed")[0] == diff("resumed", "a")[0] == 0
    write("by_tag", [(step, tag, step * (step < end)) for tag, end in (("x", 9), ("y", 7)) for step in range(99)])
    assert first(diff("a", "by_tag")[1]) == (7, "y")


def test_the_table_waits_for_a_step_with_layers(diff):
    def record(step, factor):
        layers = {f"activations/{n}": VALUES * (factor if n and step else 1) for n in range(3) if step % 50 == 0}
        return layers | {"vitals/loss": factor if step >= 7 else 1}

    log("a", lambda step: record(step, 1), range(300)), log("b", lambda step: record(step, 2), range(300))
    out = diff("a", "b")[1]
    assert first(out) == (7, "vitals/loss") and "step 50, in the order" in out and "after step 200" in out


def test_a_long_log_takes_little_memory(diff, monkeypatch):
    monkeypatch.setattr(reader, "_WINDOW_POINTS", 100)
    write("a", [(step, tag, 1) for step in range(10_000) for tag in ("loss", "lone")])
    write("b", [(step, "loss", 1) for step in range(10_000)])
    diff("b", "b")
    tracemalloc.start()
    status, peak = diff("a", "b", "--common")[0], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0 and peak < 2.5e6  # Each file has a buffer of 1 MiB.


def test_a_restart_far_on_in_the_file_replaces_a_difference(diff):
    good, tag = range(3000), "x" * 500
    write("a", [(step, tag, 1) for step in good])
    write("b", [*((step, tag, 2) for step in good), *((step, tag, 1) for step in good)])
    assert diff("a", "b")[0] == 0


def test_what_one_run_lacks_is_a_difference(diff):
    log("whole", lambda _: {"loss": 1, "lr": 1}, range(100))
    log("short", lambda _: {"loss": 1, "lr": 1}, range(1))
    log("no_loss", lambda _: {"lr": 1}, range(100))
    log("gap", lambda step: {"lr": 1} if step == 50 else {"loss": 1, "lr": 1}, range(100))
    log("timed", lambda _: {"loss": 1, "lr": 1, "runtime": 1}, range(100))
    with SummaryWriter("histogram") as writer:
        for step in range(100):
            writer.add_scalar("lr", 1, step)
            writer.add_histogram("loss", [1], step)
    for other in ("short", "no_loss", "gap", "histogram"):
        for pair in (("whole", other), (other, "whole")):
            status, out, _ = diff(*pair)
            assert status == 1 and out.startswith("The runs differ") and "Not compared" in out, pair
            status, out, _ = diff(*pair, "--common")
            assert status == 0 and out.startswith("No difference"), pair
    assert diff("whole", "timed")[0] == diff("whole", "no_loss", "--tags", "lr")[0] == 0
    assert "only as float32" in diff("whole", "whole", "--rtol", "0")[1] and "float32" not in diff("whole", "whole")[1]
    np.savez("two.npz", a=[1], b=[2]), np.savez("one.npz", a=[1]), np.savez("other.npz", c=[1])
    assert [diff("two.npz", other, "--common")[0] for other in ("one.npz", "other.npz")] == [0, 2]


def test_the_runs_of_add_scalars_and_add_hparams_are_compared(diff):
    for name, lines, score in [
        ("a", [1, 2], 1),
        ("same", [1, 2], 1),
        ("b", [1, 3], 1),
        ("c", [1], 1),
        ("d", [1, 2], 2),
    ]:
        with SummaryWriter(name) as writer:
            writer.add_scalars("loss", dict(zip(("train", "test"), lines, strict=False)), 4)
            writer.add_hparams({"lr": 1}, {"score": score})
    assert [diff("a", other)[0] for other in ("same", "b", "c", "d")] == [0, 1, 1, 1]
    assert diff("a", "b")[1].startswith("First difference: step 4, loss of loss/test: 2 against 3")
    assert "lacks: a/loss/test" in diff("c", "a")[1] and diff("a", "c", "--common")[0] == 0
