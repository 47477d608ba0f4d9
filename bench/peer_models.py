"""Build a Stable-Baselines3, sb3-contrib, SBX or RLtools model from our settings, through its public API."""

import importlib
import os
import re
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np


def settings(algo: str, args: Any, env: Any) -> dict[str, Any]:
    from stable_baselines3.common.noise import NormalActionNoise

    policy: dict[str, Any] = {"net_arch": list(args.hidden_sizes)}
    if algo.startswith("ppo"):
        if algo == "ppo_lstm":
            policy |= {"lstm_hidden_size": args.lstm_size, "shared_lstm": True, "enable_critic_lstm": False}
        return {
            "n_steps": args.num_steps,
            "batch_size": args.num_steps * args.num_envs // args.num_minibatches,
            "n_epochs": args.update_epochs,
            "learning_rate": args.learning_rate,
            "clip_range": args.clip_coef,
            "ent_coef": args.ent_coef,
            "policy_kwargs": {} if "atari" in algo else policy,
        }
    same_name = ("buffer_size", "batch_size", "learning_starts", "gradient_steps", "gamma", "tau")
    common = {name: getattr(args, name) for name in same_name}
    common |= {"train_freq": args.train_frequency, "policy_kwargs": {} if "atari" in algo else policy}
    if algo == "td3":
        std = np.full(env.action_space.shape, args.exploration_noise)
        return common | {"policy_delay": args.policy_frequency, "action_noise": NormalActionNoise(0 * std, std)}
    if algo.startswith("dqn"):
        common |= {"exploration_initial_eps": args.start_e, "exploration_final_eps": args.end_e}
        common["exploration_fraction"] = args.exploration_fraction
        if getattr(args, "num_envs", 1) > 1:  # its train_freq counts steps of all the envs
            common |= {"train_freq": 1, "gradient_steps": args.gradient_steps * args.num_envs // args.train_frequency}
        return common | {"target_update_interval": args.target_network_frequency, "learning_rate": args.learning_rate}
    return common


def _rltools_settings(algo: str, args: Any) -> dict[str, Any]:
    """Its layers have one width, and its counts include the output layer."""
    (width,) = set(args.hidden_sizes)
    network = {"HIDDEN_DIM": width, "NUM_LAYERS": len(args.hidden_sizes) + 1}
    if algo == "ppo":
        network["ACTIVATION_FUNCTION"] = "TANH"
        own = {
            "N_ENVIRONMENTS": args.num_envs,
            "ON_POLICY_RUNNER_STEPS_PER_ENV": args.num_steps,
            "BATCH_SIZE": args.num_steps * args.num_envs // args.num_minibatches,
            "N_EPOCHS": args.update_epochs,
            "NORMALIZE_OBSERVATIONS": args.norm_obs,
            "ACTION_ENTROPY_COEFFICIENT": args.ent_coef,
            "OPTIMIZER_ALPHA": args.learning_rate,
            "STEP_LIMIT": 10**6,
        }
    else:
        network["BATCH_SIZE"] = args.batch_size
        own = {
            "ACTOR_TRAINING_INTERVAL": args.policy_frequency,
            "N_WARMUP_STEPS": args.learning_starts,
            "REPLAY_BUFFER_CAP": args.buffer_size,
            "STEP_LIMIT": 10**9,
        }
    return own | {f"{part}_{name}": value for part in ("ACTOR", "CRITIC") for name, value in network.items()}


def _run_rltools(wrap: Callable[[gym.Env], gym.Env], algo: str, args: Any) -> None:
    """It refuses to share a process with torch."""
    import rltools

    def make() -> gym.Env:
        env: Any = gym.make(args.env_id)
        if (env.action_space.high != 1).any():
            env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
        return wrap(env)

    name = "briskrl_" + re.sub(r"\W", "_", args.env_id)  # of its cached build
    build = getattr(rltools, algo.upper())
    state = build(make, enable_evaluation=False, interface_name=name, **_rltools_settings(algo, args)).State(args.seed)
    while not state.step():
        pass


def _ticking(envs: Any, tick: Any) -> Any:
    send = envs.step_async
    envs.step_async = lambda actions: tick(envs.num_envs) or send(actions)
    return envs


def run_peer(
    wrap: Callable[[gym.Env], gym.Env], peer: str, algo: str, args: Any, tick: Any = None, **more: Any
) -> None:
    """Train for args.total_timesteps. `tick` hears of steps in subprocesses, and `more` goes to the model."""
    if peer == "rltools":
        return _run_rltools(wrap, algo, args)
    os.environ["JAX_PLATFORMS"] = args.device.split(":")[0]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the GPU from the other contestants
    import torch
    from stable_baselines3.common import atari_wrappers, monitor, vec_env

    def make() -> gym.Env:
        if "atari" in algo:
            env = gym.make(f"ale_py:{args.env_id}", frameskip=1, repeat_action_probability=0.0)
            return atari_wrappers.AtariWrapper(monitor.Monitor(env))
        return monitor.Monitor(gym.make(args.env_id))

    torch.set_num_threads(args.num_threads)
    count = getattr(args, "num_envs", 1)
    if getattr(args, "subprocesses", False):  # where `wrap` can't see the envs
        env: Any = _ticking(vec_env.SubprocVecEnv([make] * count), tick)
    else:
        env = vec_env.DummyVecEnv([lambda: wrap(make())] * count)
    if "atari" in algo:
        env = vec_env.VecFrameStack(env, 4)
    if getattr(args, "norm_obs", False):
        env = vec_env.VecNormalize(env)
    kwargs = settings(algo, args, env) | more
    if algo == "ppo_lstm":
        model = importlib.import_module("sb3_contrib").RecurrentPPO("MlpLstmPolicy", env, device=args.device, **kwargs)
    else:
        library = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[peer])
        policy = "CnnPolicy" if "atari" in algo else "MlpPolicy"
        model = getattr(library, algo[:3].upper())(policy, env, device=args.device, **kwargs)
    model.learn(args.total_timesteps)
