"""What a policy's networks say beyond the action: probabilities and values, for the agent's own observations."""

from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from . import scripts
from .runs import OpenRun
from .scripts import UserError


def offered(run: OpenRun, action_space: gym.Space) -> list[str]:
    """The algorithm's own, and any that an edited Agent defines."""
    names = ["q_values"]
    if scripts.algorithm(run.module).startswith("ppo"):
        names = ["probabilities", "value"] if isinstance(action_space, gym.spaces.Discrete) else ["value"]
    return [name for name in ("probabilities", "q_values", "value") if name in names or hasattr(run.agent, name)]


def probabilities(run: OpenRun, obs: Tensor, count: int) -> Tensor:
    """[N, A]. For an LSTM, `obs` is its features."""
    agent = run.agent
    actions = [obs.new_full([len(obs)], i, dtype=torch.long) for i in range(count)]
    if scripts.is_mini(run.module):
        log_probs = [agent.score(obs, action)[0] for action in actions]
    else:
        policy = agent(obs)[0] if hasattr(agent, "trunk") else agent.actor(obs)
        log_probs = [policy.log_prob(action) for action in actions]
    return torch.stack(log_probs, dim=1).exp()


def value(run: OpenRun, obs: Tensor) -> Tensor:
    """[N], in the env's units of reward."""
    agent = run.agent
    out = agent(obs)[1] if hasattr(agent, "trunk") else agent.critic(obs).squeeze(-1)
    if out.numel() != len(obs):
        raise _edited("value")
    return out.reshape(-1) * (agent.return_norm.std().item() if run.args.norm_reward else 1)


def discrete_q_values(run: OpenRun, obs: Tensor, count: int) -> Tensor:
    """[N, A]."""
    out: Any = run.agent.q(obs)
    if not torch.is_tensor(out) or out.shape != (len(obs), count):
        raise _edited("q_values")
    return out


def critics_q_values(run: OpenRun, obs: Tensor, action: Tensor) -> Tensor:
    """[N, C]."""
    out = run.agent.critics(obs, action)
    if out.numel() != len(run.agent.critics) * len(obs):
        raise _edited("q_values")
    return out.reshape(-1, len(obs)).T


def _edited(name: str) -> UserError:
    return UserError(f"This edited network doesn't output its {name} as ours does. Give the Agent a `{name}` method.")
