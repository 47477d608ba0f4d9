"""Brax's PPO on a task of MuJoCo Playground, from our settings, and that task's physics with no learning."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax


def run_physics(tick: Callable[[int], None], args: Any) -> None:
    """Through our adapter, with the same actions at every step."""
    envs: Any = gym.make_vec(args.env_id, args.num_envs, **args.env_kwargs)
    envs.reset(seed=args.seed)
    actions = jax.device_put(envs.action_space.sample(), envs.device)
    while True:
        tick(args.num_envs * args.num_steps)
        for _ in range(args.num_steps):
            outcome = envs.step(actions)
        jax.block_until_ready(outcome)


def run_brax(tick: Callable[[int], None], args: Any) -> None:
    """With our networks, rollout and minibatches. It reports after each rollout, and is timed from outside."""
    from brax.training.agents.ppo import networks, train
    from mujoco_playground import registry, wrapper

    if "device_put_replicated" not in vars(jax):  # which JAX has dropped, and Brax 0.14 calls
        vars(jax)["device_put_replicated"] = lambda tree, _: jax.tree.map(lambda x: jax.numpy.asarray(x)[None], tree)
    jax.config.update("jax_default_matmul_precision", "float32")
    env = registry.load(args.env_id.rpartition("/")[2], config_overrides=args.env_kwargs)
    size = args.num_envs * args.num_steps
    unroll = 30
    rounds = 10_000
    widths = {"policy_hidden_layer_sizes": args.hidden_sizes, "value_hidden_layer_sizes": args.hidden_sizes}
    tick(size)
    train.train(
        env,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        network_factory=functools.partial(networks.make_ppo_networks, activation=jax.nn.tanh, **widths),
        num_timesteps=size * rounds,
        num_evals=rounds + 1,
        run_evals=False,
        progress_fn=lambda steps, _: tick(size) if steps else None,
        episode_length=1000,
        num_envs=args.num_envs,
        unroll_length=unroll,
        num_minibatches=args.num_minibatches,
        batch_size=size // unroll // args.num_minibatches,
        num_updates_per_batch=args.update_epochs,
        normalize_observations=args.norm_obs,
        learning_rate=args.learning_rate,
        max_grad_norm=args.max_grad_norm,
    )
