"""Stable-Baselines3's TD3 as a second opinion on our whole loop."""

from unittest import mock

import torch
from helpers import train
from stable_baselines3 import TD3

from bench import peer_models
from briskrl.common.loading import load


def test_ours_reaches_the_peers_weights_from_the_same_actions_and_batches():
    # Episodes end both ways, the ring wraps, and the smoothing noise is often clipped.
    flags = ["--env-id=Hopper-v4", '--env-kwargs={"max_episode_steps": 20}', "--eval-episodes=0"]
    flags += ["--total-timesteps=300", "--learning-starts=0", "--buffer-size=200", "--batch-size=32"]
    flags += ["--hidden-sizes", "16", "16", "--exploration-noise=1", "--noise-clip=0.1", "--tau=0.05"]
    td3 = load("td3")
    args = td3.parse_args(flags)
    env = td3.make_env(args)
    settings = peer_models.settings("td3", args, env) | {"learning_rate": args.learning_rate, "target_noise_clip": 0.1}
    peer = TD3("MlpPolicy", env, seed=td3.seed_all(args.seed, 1), device="cpu", **settings)  # our env's seed
    networks = [td3.mlp(11, 16, 16, 3), td3.mlp(14, 16, 16, 1), td3.mlp(14, 16, 16, 1)]
    for ours, theirs in zip(networks, [peer.actor.mu, *peer.critic.q_networks]):
        ours.load_state_dict(theirs.state_dict())
    start = networks[0][0].weight.detach().clone()
    torch.manual_seed(0)  # only the smoothing noise draws from torch
    with (
        mock.patch.object(env, "step", wraps=env.step) as steps,
        mock.patch.object(peer.replay_buffer, "_get_samples", wraps=peer.replay_buffer._get_samples) as batches,
    ):
        peer.learn(args.total_timesteps)
    assert peer.replay_buffer.dones.sum() > peer.replay_buffer.timeouts.sum() > 0

    # Our update comes before the env's step, so one more step gives the same updates on the same rows.
    first, *actions = [call.args[0][None] for call in steps.call_args_list]
    actions.append(first)

    def explore(obs):
        if len(actions) == args.total_timesteps:
            torch.manual_seed(0)
        return actions.pop(0)

    td3.mlp = mock.Mock(side_effect=networks)
    td3.on_arrays = lambda *_: explore
    with (
        mock.patch("torch.randint", side_effect=[torch.as_tensor(call.args[0]) for call in batches.call_args_list]),
        mock.patch("numpy.random.default_rng", return_value=mock.Mock(uniform=lambda *_: first[0])),
    ):
        agent = train(td3, "run", *flags, "--total-timesteps=301")
    assert (networks[0][0].weight - start).abs().max() > 1e-2
    ours = torch.nn.ModuleList([agent.actor, agent.critics, agent.target_actor, agent.target_critics])
    theirs = torch.nn.ModuleList([peer.actor, peer.critic, peer.actor_target, peer.critic_target])
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=1e-5)
