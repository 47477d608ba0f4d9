"""A peer: PPO on pendulums whose whole round, env included, is one XLA program, in the manner of purejaxrl.

It does ppo_vector.py's work without normalisers, a log, or a bootstrap at time limits.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

_scan: Callable = jax.lax.scan  # mypy can't infer what it returns


def _network(key: Any, sizes: list[int], gain: float) -> list:
    gains = [2**0.5] * (len(sizes) - 2) + [gain]
    keys = jax.random.split(key, len(gains))
    shapes = zip(sizes, sizes[1:])
    return [(jax.nn.initializers.orthogonal(g)(k, s), jnp.zeros(s[1])) for g, k, s in zip(gains, keys, shapes)]


def _forward(layers: list, x: Any) -> Any:
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    weight, bias = layers[-1]
    return (x @ weight + bias)[..., 0]


def _log_prob(params: dict, mean: Any, action: Any) -> Any:
    return jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(params["log_std"]))


def _start(key: Any, count: int) -> tuple:
    angle, speed = jax.random.uniform(key, (2, count), minval=-1)
    return jnp.pi * angle, speed, jnp.zeros(count, int)


def _observe(env: tuple) -> Any:
    angle, speed, _ = env
    return jnp.stack([jnp.cos(angle), jnp.sin(angle), speed], axis=1)


def _step(key: Any, env: tuple, action: Any) -> tuple:
    angle, speed, steps = env
    torque = jnp.clip(action, -2, 2)
    reward = -(((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2)
    speed = jnp.clip(speed + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
    done = steps + 1 == 200
    moved = (angle + 0.05 * speed, speed, steps + 1)
    return jax.tree.map(lambda new, old: jnp.where(done, new, old), _start(key, len(angle)), moved), reward, done


def build(args: Any) -> tuple[Callable, tuple]:
    """One round as a function from a state to the next and the mean reward, and the first state."""
    optimizer = optax.chain(optax.clip_by_global_norm(args.max_grad_norm), optax.adam(args.learning_rate, eps=1e-5))

    def loss(params: dict, batch: tuple) -> Any:
        obs, action, old_log_prob, old_value, advantage, returns = batch
        ratio = jnp.exp(_log_prob(params, _forward(params["actor"], obs), action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        clipped_ratio = jnp.clip(ratio, 1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -jnp.minimum(ratio * advantage, clipped_ratio * advantage).mean()
        value = _forward(params["critic"], obs)
        clipped_value = jnp.clip(value, old_value - args.clip_coef, old_value + args.clip_coef)
        value_loss = 0.5 * jnp.maximum((value - returns) ** 2, (clipped_value - returns) ** 2).mean()
        return policy_loss + args.vf_coef * value_loss - args.ent_coef * params["log_std"]

    def learn(learner: tuple, batch: tuple) -> tuple:
        params, moments = learner
        steps, moments = optimizer.update(jax.grad(loss)(params, batch), moments)
        return (optax.apply_updates(params, steps), moments), None

    def accumulate(later: tuple, now: tuple) -> tuple:
        (advantage, next_value), (reward, done, value) = later, now
        advantage = reward - value + args.gamma * ~done * (next_value + args.gae_lambda * advantage)
        return (advantage, value), advantage

    def one_round(state: tuple) -> tuple:
        learner, env, key = state
        params = learner[0]

        def play(env: tuple, key: Any) -> tuple:
            noise_key, env_key = jax.random.split(key)
            obs = _observe(env)
            mean = _forward(params["actor"], obs)
            action = mean + jnp.exp(params["log_std"]) * jax.random.normal(noise_key, mean.shape)
            env, reward, done = _step(env_key, env, action)
            return env, (obs, action, _log_prob(params, mean, action), _forward(params["critic"], obs), reward, done)

        def epoch(learner: tuple, key: Any) -> tuple:
            order = jax.random.permutation(key, args.num_steps * args.num_envs).reshape(args.num_minibatches, -1)
            return _scan(learn, learner, tuple(x.reshape(-1, *x.shape[2:])[order] for x in data))

        key, play_key, learn_key = jax.random.split(key, 3)
        env, (*seen, value, reward, done) = _scan(play, env, jax.random.split(play_key, args.num_steps))
        last = (jnp.zeros(args.num_envs), _forward(params["critic"], _observe(env)))
        _, advantage = _scan(accumulate, last, (reward, done, value), reverse=True)
        data = (*seen, value, advantage, advantage + value)
        learner, _ = _scan(epoch, learner, jax.random.split(learn_key, args.update_epochs))
        return (learner, env, key), reward.mean()

    keys = jax.random.split(jax.random.PRNGKey(args.seed), 4)
    sizes = [3, *args.hidden_sizes, 1]
    params = {"actor": _network(keys[0], sizes, 0.01), "critic": _network(keys[1], sizes, 1), "log_std": jnp.zeros(())}
    return jax.jit(one_round), ((params, optimizer.init(params)), _start(keys[2], args.num_envs), keys[3])
