"""Trials of the anomaly rules: real training on 2 ranks under `watch`, with every default.

    torchrun --nproc-per-node 2 benchmarks/anomalies.py [--seeds 6 7] [--models lstm distilgpt2] [--verbose]

trials.py lists the failures and the healthy runs. The rules were tuned on llama, resnet and perceptron with the seeds 0
to 2, so the other models are counted apart. distilgpt2 is downloaded, and runs only if it is named.
"""

import argparse
import contextlib
import io
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

import trial_models as models
from lbsummary import Summary, SummaryWarning
from lbsummary._cli import main
from lbsummary.torch import Anomaly
from timing import print_table
from trials import ALL, FAILURES, HEALTHY, MISTAKES, Failure, Healthy

TUNED_ON = ("llama", "resnet", "perceptron")
GROUPS = ("tuned on", "held out")


def train(task: models.Task, seed: int) -> tuple[list[Anomaly], list[Anomaly]]:
    """On rank 0, the final list, and all that was listed at any time. `lbsummary show` must agree with the first."""
    ever: dict[tuple[Any, ...], Anomaly] = {}  # Later steps may add to an anomaly's evidence.
    with tempfile.TemporaryDirectory() as folder:
        with Summary(folder, overview=task.logs_by_itself, resume_step=task.resume_step) as summary:
            for step, _ in enumerate(task.run(summary, seed)):
                if step % 10 == 9:
                    summary.flush()
                    ever |= {anomaly[:3]: anomaly for anomaly in summary.anomalies}
        with contextlib.redirect_stdout(io.StringIO()):
            assert dist.get_rank() or main(["show", folder]) == bool(summary.anomalies)
    ever |= {anomaly[:3]: anomaly for anomaly in summary.anomalies}
    return summary.anomalies, list(ever.values())


def tasks_of(trial: Failure | Healthy) -> Iterator[tuple[str, str, int, models.Task]]:
    """Each with its group, its model's name and its seed."""
    for name in trial.models:
        architecture, _, setup = name.partition(":")
        for seed in options.seeds if architecture in options.models else ():
            torch.manual_seed(seed)
            task = getattr(models, architecture)()
            task.setup = setup or "ddp"
            yield GROUPS[architecture not in TUNED_ON], name, seed, task


def judged(failure: Failure) -> Iterator[tuple[str, Counter[str]]]:
    for group, name, seed, task in tasks_of(failure):
        failure.plant(task)
        task.steps = max(failure.steps[-1], 30) + 3
        found, _ = train(task, seed)
        is_right = any(
            first.kind in failure.kinds
            and first.step in failure.steps
            and first.rank == failure.rank
            and getattr(task, failure.place, "") in first.name
            for first in found[:1]
        )
        wrong_ranks = sum(one.rank not in (None, failure.rank) for one in found)
        report(not is_right or wrong_ranks, failure.name, name, seed, found)
        yield group, Counter(runs=1, right=is_right, silent=not found, wrong_ranks=wrong_ranks)


def alarms(healthy: Healthy) -> Iterator[tuple[str, Counter[str]]]:
    for group, name, seed, task in tasks_of(healthy):
        task = healthy.prepare(task) or task
        task.steps = healthy.steps
        standing, ever = train(task, seed)
        report(ever, healthy.name, name, seed, ever)
        yield group, Counter(runs=1, steps=task.steps, alarms=len(standing), withdrawn=len(ever) - len(standing))


def report(is_wrong: object, trial: str, model: str, seed: int, found: Sequence[Anomaly]) -> None:
    if is_wrong and options.verbose and dist.get_rank() == 0:
        print(f"{trial}, {model}, seed {seed}:", *found, sep="\n    ", flush=True)


def tabulate(title: str, trials: Sequence[Any], run: Any, columns: dict[str, str]) -> None:
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for trial in (trial for trial in trials if options.only.lower() in trial.name.lower()):
        for group, result in run(trial):
            counts[trial.name][group].update(result)
    counts["All"] = {group: sum((row[group] for row in list(counts.values())), Counter()) for group in GROUPS}
    header = [title, *(f"{label}, {group}" for group in GROUPS for label in columns.values())]
    rows = [[name, *(int(row[group][key]) for group in GROUPS for key in columns)] for name, row in counts.items()]
    if dist.get_rank() == 0:
        print_table(f"Seeds {options.seeds}", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[6])
    parser.add_argument("--models", nargs="+", choices=[*ALL, "distilgpt2"], default=ALL)
    parser.add_argument("--only", default="", help="run the trials with this in their names")
    parser.add_argument("--verbose", action="store_true", help="print each miss and each false alarm")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", SummaryWarning)
    warnings.filterwarnings("error", "the overview has failed", SummaryWarning)
    dist.init_process_group("gloo")
    columns = {"runs": "Runs", "right": "Right", "silent": "Nothing listed", "wrong_ranks": "Wrong ranks"}
    tabulate("Failure", FAILURES, judged, columns)
    tabulate("Mistake", MISTAKES, judged, columns)
    tabulate(
        "Healthy run", HEALTHY, alarms, {"runs": "Runs", "steps": "Steps", "alarms": "Alarms", "withdrawn": "Withdrawn"}
    )
    dist.destroy_process_group()
