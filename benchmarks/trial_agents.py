"""Reinforcement learning on a cart and pole, and a solver: runs that jump or grow although they are healthy."""

import copy
import math
import statistics
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from lbsummary import Summary
from trial_models import Task, small_network

DISCOUNT = 0.97


class CartPole:
    """A pole to balance. It begins anew when it has fallen."""

    def __init__(self) -> None:
        self.lengths: deque[int] = deque(maxlen=10)  # Of the latest episodes.
        self._begin()

    @property
    def mean_return(self) -> float:
        return statistics.mean(self.lengths) if self.lengths else math.nan

    def push(self, action: int) -> bool:
        """Returns whether the episode has ended."""
        place, speed, angle, spin = self.state.tolist()
        push = (20 * action - 10 + 0.05 * spin**2 * math.sin(angle)) / 1.1
        turn = (9.8 * math.sin(angle) - math.cos(angle) * push) / (0.5 * (4 / 3 - math.cos(angle) ** 2 / 11))
        self.state = self.state + torch.tensor([speed, push - turn * math.cos(angle) / 22, spin, turn]) / 50
        self._length += 1
        has_ended = abs(place + speed / 50) > 2.4 or abs(angle + spin / 50) > 0.21 or self._length == 100
        if has_ended:
            self.lengths.append(self._length)
            self._begin()
        return has_ended

    def _begin(self) -> None:
        self.state, self._length = torch.rand(4) / 10 - 0.05, 0


def rollout(pole: CartPole, policy: nn.Module, length: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The states, actions and discounted returns of so many pushes, or else of one episode."""
    states, actions, ends = [], [], []
    while len(states) != length and (length or not any(ends[-1:])):
        states.append(pole.state)
        with torch.no_grad():
            actions.append(int(policy(pole.state).softmax(0)[1] > torch.rand(())))
        ends.append(pole.push(actions[-1]))
    returns = [0.0]
    for has_ended in reversed(ends):
        returns.append(1.0 if has_ended else 1 + DISCOUNT * returns[-1])
    return torch.stack(states), torch.tensor(actions), torch.tensor(returns[:0:-1])


def reinforce(_task: Task) -> Task:
    def loss(model: nn.Module, episode: tuple[Tensor, ...]) -> Tensor:
        states, actions, returns = episode
        return (functional.cross_entropy(model(states), actions, reduction="none") * (returns - 12)).mean()

    policy = small_network(4, 2)
    return Task(policy, lambda _: rollout(CartPole(), policy), 2e-3, loss=loss, clip=None)


class ActorCritic(nn.Module):
    """The policy's head begins with a gain of 0.01."""

    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = small_network(4, 2), small_network(4, 1)
        nn.init.orthogonal_(self.actor[-1].weight, 0.01)
        nn.init.zeros_(self.actor[-1].bias)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(states), self.critic(states)[:, 0]


class Ppo(Task):
    """A fresh rollout comes every 16 steps."""

    logs_by_itself = True

    def __init__(self, _task: Task) -> None:
        super().__init__(ActorCritic(), self._minibatch, 1e-3, loss=self._loss, clip=0.5)
        self._pole = CartPole()

    def log(self, summary: Summary, step: int) -> None:
        summary.reduce_mean("losses/value_loss", self._value_loss, step)
        summary.reduce_mean("charts/episodic_return", self._pole.mean_return, step)

    def _minibatch(self, step: int) -> list[Tensor]:
        if step % 16 == 0:
            states, actions, returns = rollout(self._pole, self.model.actor, 128)
            with torch.no_grad():
                logits, values = self.model(states)
            surprises = functional.cross_entropy(logits, actions, reduction="none")
            self._rollout = states, actions, returns, surprises, returns - values
        chosen = torch.randperm(128)[:32]
        return [column[chosen] for column in self._rollout]

    def _loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        states, actions, returns, surprises, advantages = batch
        logits, values = model(states)
        ratios = (surprises - functional.cross_entropy(logits, actions, reduction="none")).exp()
        advantages = (advantages - advantages.mean()) / advantages.std()
        self._value_loss = functional.mse_loss(values, returns)
        return self._value_loss / 2 - torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()


class Dqn(Task):
    """The target network is refreshed every 50 steps. The first steps come before an episode has ended."""

    logs_by_itself = True

    def __init__(self, _task: Task) -> None:
        super().__init__(small_network(4, 2), self._replay, 1e-3, loss=self._loss, clip=None)
        self._pole, self._memory = CartPole(), list[tuple[Tensor, ...]]()

    def log(self, summary: Summary, step: int) -> None:
        summary.reduce_mean("charts/average_return", self._pole.mean_return, step)

    def _replay(self, step: int) -> list[Tensor]:
        if step % 50 == 0:
            self._target = copy.deepcopy(self.model)
        for _ in range(4):
            state = self._pole.state
            with torch.no_grad():
                action = torch.randint(2, ()) if torch.rand(()) > step / 500 else self.model(state).argmax()
            has_ended = self._pole.push(int(action))
            self._memory.append((state, action, self._pole.state, torch.tensor(has_ended)))
        drawn = [self._memory[place] for place in torch.randint(len(self._memory), (64,))]
        return [torch.stack(column) for column in zip(*drawn, strict=True)]

    def _loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        states, actions, following, have_ended = batch
        with torch.no_grad():
            targets = 1 + DISCOUNT * self._target(following).amax(1).where(~have_ended, 0)
        return functional.mse_loss(model(states).gather(1, actions[:, None])[:, 0], targets)


class Solver(Task):
    """The Swift-Hohenberg equation on each rank's ring. A pattern grows from noise of 1e-5, and settles near 0.1."""

    logs_by_itself = True

    def __init__(self, _task: Task) -> None:
        super().__init__(None, lambda _: None, 0.0)

    def run(self, summary: Summary, seed: int) -> Iterator[Any]:
        field = np.random.default_rng([seed, dist.get_rank()]).normal(0, 1e-5, 256)
        waves = np.fft.rfftfreq(256, 1 / 256) / 16
        for step in range(self.steps):
            before = field
            field = np.fft.irfft(np.fft.rfft(field - 5 * field**3) / (1 - 5 * (0.0075 - (1 - waves**2) ** 2)))
            summary.reduce_stats("field", field, step)
            summary.reduce_2norm("residual", field - before, step)
            yield None
