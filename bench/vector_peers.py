"""Train a peer on a batched env, from our settings. Each tells `tick` of its env steps first."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from . import peer_models

Tick = Callable[[int], None]


def run(tick: Tick, peer: str, args: Any) -> None:
    os.environ["JAX_PLATFORMS"] = args.device.split(":")[0]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if peer == "jax":
        return _run_jax(tick, args)
    if peer in ("brax", "physics alone"):
        from . import playground_peers

        return (playground_peers.run_brax if peer == "brax" else playground_peers.run_physics)(tick, args)
    import torch

    torch.set_num_threads(args.num_threads)
    envs = gym.make_vec(args.env_id, args.num_envs, device=args.device)
    if peer.startswith("rsl_rl"):
        return _run_rsl_rl(tick, envs, args, compiled=peer.endswith("compiled"))
    _run_stable_baselines(tick, envs, args, {"sb3": "stable_baselines3", "sbx": "sbx"}[peer])


def _run_jax(tick: Tick, args: Any) -> None:
    from . import jax_ppo

    one_round, state = jax_ppo.build(args, joints=20 if "robot" in args.env_id else 1)
    while True:
        tick(args.num_steps * args.num_envs)
        state, reward = one_round(state)
        reward.block_until_ready()


def _run_rsl_rl(tick: Tick, envs: Any, args: Any, compiled: bool) -> None:
    """With no log."""
    from rsl_rl.env import VecEnv
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class Env(VecEnv):
        num_envs = args.num_envs
        num_actions = envs.single_action_space.shape[0]
        device = args.device
        cfg: dict = {}
        obs, _ = envs.reset(seed=args.seed)

        def get_observations(self) -> Any:
            return TensorDict({"policy": self.obs}, [self.num_envs])

        def step(self, actions: Any) -> tuple:
            tick(self.num_envs)
            self.obs, reward, _, truncated, _ = envs.step(actions)
            return self.get_observations(), reward, truncated, {"time_outs": truncated}

    network = {"class_name": "MLPModel", "hidden_dims": args.hidden_sizes, "activation": "tanh"}
    network["obs_normalization"] = args.norm_obs
    config = {
        "num_steps_per_env": args.num_steps,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": args.update_epochs,
            "num_mini_batches": args.num_minibatches,
            "learning_rate": args.learning_rate,
            "entropy_coef": args.ent_coef,
            "schedule": "fixed",
            "normalize_advantage_per_mini_batch": True,
        },
        "torch_compile_mode": "default" if compiled else None,
    }
    OnPolicyRunner(Env(), config, device=args.device).learn(10**9)


def _run_stable_baselines(tick: Tick, envs: Any, args: Any, library: str) -> None:
    import torch
    from stable_baselines3.common.vec_env import VecEnv

    class Env(VecEnv):
        def reset(self) -> Any:
            return envs.reset(seed=args.seed)[0].cpu().numpy()

        def step_async(self, actions: np.ndarray) -> None:
            tick(self.num_envs)
            self.outcome = envs.step(torch.as_tensor(actions, device=args.device))

        def step_wait(self) -> tuple:
            obs, reward, _, truncated = (x.cpu().numpy() for x in self.outcome[:4])
            infos: list[dict] = [{} for _ in obs]
            if truncated.any():
                finals = self.outcome[4]["final_obs"].cpu().numpy()
                infos = [{"terminal_observation": final, "TimeLimit.truncated": True} for final in finals]
            return obs, reward, truncated, infos

        def get_attr(self, *_: Any, **__: Any) -> list:
            return [None] * self.num_envs

        close = set_attr = env_method = env_is_wrapped = get_attr  # type: ignore[assignment]

    env = Env(args.num_envs, envs.single_observation_space, envs.single_action_space)
    settings = peer_models.settings("sac", args, env)
    importlib.import_module(library).SAC("MlpPolicy", env, device=args.device, **settings).learn(args.total_timesteps)
