"""What a policy's networks say beyond the action. Each function takes what the script's heads do."""

import gymnasium as gym
import torch
from torch import Tensor

from ..common.errors import UserError
from ..runs.saved import OpenRun


def offered(run: OpenRun, action_space: gym.Space) -> list[str]:
    """Those that the script declares, and any that an edited Agent defines."""
    names = {*run.script.declared}
    if "log_prob" in names and isinstance(action_space, gym.spaces.Discrete):
        names.add("probabilities")
    return [name for name in ("probabilities", "q_values", "value") if name in names or hasattr(run.agent, name)]


def probabilities(run: OpenRun, obs: Tensor, count: int) -> Tensor:
    """[N, A]."""
    actions = [obs.new_full([len(obs)], i, dtype=torch.long) for i in range(count)]
    return torch.stack([run.script.ask("log_prob", run.agent, obs, action) for action in actions], dim=1).exp()


def value(run: OpenRun, obs: Tensor) -> Tensor:
    """[N], in the env's units of reward."""
    out = run.script.ask("value", run.agent, obs)
    if out.numel() != len(obs):
        raise _edited("value")
    norm = run.script.normalizer(run.agent, "return_normalizer")
    return out.reshape(-1) * (norm.std().item() if norm else 1)


def discrete_q_values(run: OpenRun, obs: Tensor, count: int) -> Tensor:
    """[N, A]."""
    out = run.script.ask("q_values", run.agent, obs)
    if not torch.is_tensor(out) or out.shape != (len(obs), count):
        raise _edited("q_values")
    return out


def critics_q_values(run: OpenRun, obs: Tensor, action: Tensor) -> Tensor:
    """[N, C]."""
    out = run.script.ask("q_values", run.agent, obs, action)
    if out.numel() != len(out) * len(obs):
        raise _edited("q_values")
    return out.reshape(-1, len(obs)).T


def _edited(name: str) -> UserError:
    return UserError(f"This edited network doesn't output its {name} as ours does. Give the Agent a `{name}` method.")
