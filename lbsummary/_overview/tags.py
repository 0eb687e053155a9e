"""What tags say about their tensors and numbers."""

import enum
import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._stats.statistics import is_offered

WEIGHTS, ATTENTION, ACTIVATIONS = "weights", "attention", "activations"
ACTIVATION_GRADIENTS, GRADIENTS, UPDATES, OPTIMIZER = "activation_gradients", "gradients", "updates", "optimizer"
TENSORS = "tensors"  # The family of all that is no layer's.
FORWARD = (WEIGHTS, ATTENTION, ACTIVATIONS)

LOSS, GRADIENT_NORM, TOTAL_NORM = "vitals/loss", "vitals/gradient_2norm", "gradients/total_2norm"
BATCH = "batch"  # The vital sign that is 1 over the size of the first output.

# The first of these words decides, as a parameter may itself be called `weights`. It must be a word of its own, as
# `loss_weights/aux` is no layer's.
_PER_LAYER = re.compile(
    r"(.*?)(?<!\w)(weights|activations|activation_gradients|gradients|updates|optimizer"
    r"|attention(?=/[^/]+/(?:max_logit|entropy)$))/(?!total_2norm$)(.+)",
    re.DOTALL,
)
_BLOCK = re.compile(r".*?\b\d+\.")
_NUMBER = re.compile(r"(\d{1,30})")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PHRASES = {"cross entropy": "loss", "crossentropy": "loss", "gradnorm": "grad norm", "gnorm": "grad norm"}


class Tensor(NamedTuple):
    """The parts of a tag such as `eval/activations/blocks.3.relu`. A tag that is no layer's is all name."""

    prefix: str
    family: str
    name: str

    @property
    def tag(self) -> str:
        return f"{self.prefix}{self.family}/{self.name}" if self.is_of_a_layer else self.name

    @property
    def is_of_a_layer(self) -> bool:
        return self.family != TENSORS

    @property
    def layer(self) -> str:
        """The module that made the activation, or that owns the parameter."""
        return self.name if self.family in (ACTIVATIONS, ACTIVATION_GRADIENTS) else owner_of(self.name)

    @property
    def is_expert(self) -> bool:
        return "expert" in self.name.lower()


class Meaning(enum.Enum):
    """What a number is, going by the words of its tag."""

    LOSS = "loss losses nll mse mae rmse bce ce xent perplexity ppl"
    GRADIENT_NORM = "norm norms"  # After a word for gradients.
    SETTING = (  # Or a counter or a time. All these jump or grow on purpose.
        "scale scaler scaling weight weights coef coeff coefficient factor lr rate alpha beta epsilon temperature "
        "count counter total num size step steps epoch iteration tokens samples flops flos bytes memory "
        "time seconds secs ms duration"
    )
    OTHER = "kl entropy frac fraction clipfrac ratio variance values acc accuracy return returns reward rewards"


_MEANINGS = {word: meaning for meaning in Meaning for word in meaning.value.split()}
_OF_GRADIENTS = {"grad", "grads", "gradient", "gradients"}
_OF_EPISODES = {"return", "returns", "reward", "rewards", "rew", "episode", "episodes", "episodic", "ep"}
_OF_MOVING_TARGETS = {"value", "vf", "critic", "td", "q", "qf", "policy", "pg", "actor", "surrogate", "bellman"}
_QUALIFIERS = {"total", "step", "epoch", "iteration", "tokens", "samples"}  # As in `loss/total` and `loss_step`.


@functools.lru_cache(2**16)
def tensor_of(tag: str, known_prefix: str = "") -> Tensor:
    """For a tag without its statistic.

    `known_prefix` is that of the watcher that wrote the tag, which may end in the middle of a word.
    """
    if match := _PER_LAYER.fullmatch(tag[len(known_prefix) :]):
        return Tensor(known_prefix + match[1], match[2], match[3])
    return Tensor("", TENSORS, tag)


def group_of(tag: str) -> str | None:
    """What a tag shares with those of all other layers, such as `eval/activations/`. None if it is not a layer's."""
    tensor = tensor_of(tag)
    return f"{tensor.prefix}{tensor.family}/" if tensor.is_of_a_layer else None


def owner_of(parameter: str) -> str:
    """The name of the module that has a parameter."""
    return parameter[: max(parameter.rfind("."), parameter.rfind("/"), 0)]


def block_of(name: str) -> str:
    """The outermost numbered module that a name lies in, such as `encoder.layers.3.`, or nothing."""
    return match[0] if (match := _BLOCK.match(name + ".")) else ""


def is_alphabetical(names: Iterable[str]) -> bool:
    """Whether names or paths are as `jax.jit` sorts them, which says nothing of the order of computing."""
    paths = [name.split("/") for name in names]
    return paths == sorted(paths)


def by_number(name: str) -> list[Any]:
    """A sort key under which `Dense_7` comes before `Dense_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(name))]


def split_statistic(tag: str) -> tuple[str, str]:
    """The tensor's tag and the statistic's name, which is empty if the tag does not end in one."""
    tensor, _, statistic = tag.rpartition("/")
    return (tensor, statistic) if tensor and is_offered(statistic) else (tag, "")


@functools.lru_cache(2**16)
def meaning_of(tag: str) -> Meaning:
    """The last word that says anything decides, so `weighted_loss` is a loss and `loss_weight` is none."""
    words = _words_of(tag)
    if "best" in words or "num" in words:  # The best so far begins at a placeholder, and only moves one way.
        return Meaning.SETTING
    has_loss = any(_MEANINGS.get(word) is Meaning.LOSS for word in words)
    for word in reversed(words):
        meaning = _MEANINGS.get(word)
        if meaning is Meaning.GRADIENT_NORM and _OF_GRADIENTS.isdisjoint(words):
            return Meaning.OTHER
        if meaning is not None and not (has_loss and word in _QUALIFIERS):
            return meaning
    return Meaning.OTHER


def is_of_episodes(tag: str) -> bool:
    """Whether it is a mean over finished episodes, of which a step may have none."""
    return not _OF_EPISODES.isdisjoint(_words_of(tag))


def has_a_moving_target(tag: str) -> bool:
    """Whether it is a loss of reinforcement learning."""
    return not _OF_MOVING_TARGETS.isdisjoint(_words_of(tag))


def _words_of(tag: str) -> list[str]:
    text = " ".join(_WORD.findall(tag)).lower()
    for phrase, plainer in _PHRASES.items():
        text = text.replace(phrase, plainer)
    return text.split()
