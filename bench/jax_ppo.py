"""A peer: PPO on pendulums, or on bench/robot.py's joints, whose whole round, env included, is one XLA program.

Like purejaxrl, it does ppo_vector.py's work without normalisers, a log, or a bootstrap at time limits.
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
    return x @ weight + bias


def _value(params: dict, obs: Any) -> Any:
    return _forward(params["critic"], obs)[..., 0]


def _log_prob(params: dict, mean: Any, action: Any) -> Any:
    return jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(params["log_std"])).sum(-1)


def _start(key: Any, shape: tuple[int, int]) -> tuple:
    """The shape is envs by joints."""
    angle, speed = jax.random.uniform(key, (2, *shape), minval=-1)
    return jnp.pi * angle, speed, jnp.zeros(shape, int)


def _observe(env: tuple) -> Any:
    angle, speed, _ = env
    columns = [jnp.cos(angle), jnp.sin(angle), speed]
    if angle.shape[1] > 1:
        columns += [columns[0] * speed, columns[1] * speed]
    return jnp.stack(columns, axis=-1).reshape(len(angle), -1)


def _step(key: Any, env: tuple, action: Any) -> tuple:
    angle, speed, steps = env
    torque = jnp.clip(action, -2, 2)
    reward = -(((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2)
    speed = jnp.clip(speed + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
    done = steps + 1 == 200
    moved = (angle + 0.05 * speed, speed, steps + 1)
    env = jax.tree.map(lambda new, old: jnp.where(done, new, old), _start(key, angle.shape), moved)
    return env, reward.mean(1), done[:, 0]


def build(args: Any, joints: int) -> tuple[Callable, tuple]:
    """One round as a function from a state to the next and the mean reward, and the first state."""
    optimizer = optax.chain(optax.clip_by_global_norm(args.max_grad_norm), optax.adam(args.learning_rate, eps=1e-5))

    def loss(params: dict, batch: tuple) -> Any:
        obs, action, old_log_prob, old_value, advantage, returns = batch
        ratio = jnp.exp(_log_prob(params, _forward(params["actor"], obs), action) - old_log_prob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        clipped_ratio = jnp.clip(ratio, 1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -jnp.minimum(ratio * advantage, clipped_ratio * advantage).mean()
        value = _value(params, obs)
        clipped_value = jnp.clip(value, old_value - args.clip_coef, old_value + args.clip_coef)
        value_loss = 0.5 * jnp.maximum((value - returns) ** 2, (clipped_value - returns) ** 2).mean()
        return policy_loss + args.vf_coef * value_loss - args.ent_coef * params["log_std"].sum()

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
            return env, (obs, action, _log_prob(params, mean, action), _value(params, obs), reward, done)

        def epoch(learner: tuple, key: Any) -> tuple:
            order = jax.random.permutation(key, args.num_steps * args.num_envs).reshape(args.num_minibatches, -1)
            return _scan(learn, learner, tuple(x.reshape(-1, *x.shape[2:])[order] for x in data))

        key, play_key, learn_key = jax.random.split(key, 3)
        env, (*seen, value, reward, done) = _scan(play, env, jax.random.split(play_key, args.num_steps))
        last = (jnp.zeros(args.num_envs), _value(params, _observe(env)))
        _, advantage = _scan(accumulate, last, (reward, done, value), reverse=True)
        data = (*seen, value, advantage, advantage + value)
        learner, _ = _scan(epoch, learner, jax.random.split(learn_key, args.update_epochs))
        return (learner, env, key), reward.mean()

    keys = jax.random.split(jax.random.PRNGKey(args.seed), 4)
    env = _start(keys[2], (args.num_envs, joints))
    sizes = [_observe(env).shape[1], *args.hidden_sizes]
    params: dict = {"actor": _network(keys[0], [*sizes, joints], 0.01), "critic": _network(keys[1], [*sizes, 1], 1)}
    params |= {"log_std": jnp.zeros(joints)}
    return jax.jit(one_round), ((params, optimizer.init(params)), env, keys[3])
