"""Stable-Baselines3's DQN as a second opinion on ours."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import contents, toy, train

from bench import peer_models, sb3_dqn
from briskrl import command as cli
from briskrl.common.loading import load


def test_the_peer_dqn_gets_our_settings():
    args = sb3_dqn.dqn.parse_args(["--gamma=0.5", "--exploration-fraction=0.3", "--target-network-frequency=7"])
    given = peer_models.settings("dqn", args, env=None)
    assert (given["gamma"], given["exploration_fraction"], given["target_update_interval"]) == (0.5, 0.3, 7)


def test_the_peer_dqn_reports_beside_ours_and_keeps_a_finished_run(tmp_path):
    words = ["sweep", "--scripts", "dqn", sb3_dqn.__file__, "--modes=eager", "--seeds=1", "--", *toy("dqn")]
    cli.main(words)
    cli.main(["report", "runs"])
    ours, peer = json.loads((tmp_path / "results/report/summary.json").read_text())["runs"]
    assert (ours["script"], peer["script"]) == ("dqn_fast", "sb3_dqn")
    assert all(peer[key] == ours[key] for key in ("settings", "steps", "returns", "greedy"))  # any action earns 1 here
    folder = tmp_path / "runs/sweep/sb3_dqn/default/eager/seed-1"
    before = contents(folder)
    with pytest.raises(sb3_dqn.dqn.UserError, match="already holds a run"):
        sb3_dqn.train(sb3_dqn.dqn.parse_args([*toy("dqn"), f"--run-dir={folder}"]))
    assert contents(folder) == before


@pytest.mark.parametrize("squared", [False, True])
def test_the_peer_dqn_trains_on_the_loss_it_is_named_after(squared, tmp_path):
    with (
        mock.patch.object(F, "mse_loss", wraps=F.mse_loss) as mse,
        mock.patch.object(F, "smooth_l1_loss", wraps=F.smooth_l1_loss) as huber,
        mock.patch("torch.nn.utils.clip_grad_norm_") as clip,
    ):
        sb3_dqn.train(sb3_dqn.dqn.parse_args([*toy("dqn"), "--run-dir=run"]), squared)
    name = json.loads((tmp_path / "run/config.json").read_text())["exp_name"]
    assert (mse.called, huber.called) == (squared, not squared)
    assert (name, clip.call_args.args[1]) == (("sb3_dqn_squared", math.inf) if squared else ("sb3_dqn", 10))


def test_ours_reaches_the_peers_weights_from_the_same_actions_and_batches():
    from stable_baselines3 import DQN

    # Episodes end both ways and the ring wraps. No target sync falls on an update, where SB3 syncs first and we second.
    flags = ["--total-timesteps=700", "--train-frequency=7", "--target-network-frequency=101", "--gradient-steps=2"]
    flags += ["--learning-starts=50", "--buffer-size=200", "--eval-episodes=0"]
    flags += ['--env-kwargs={"max_episode_steps": 15}']
    dqn = load("dqn")
    args = dqn.parse_args(flags)
    env = dqn.make_env(args)
    settings = peer_models.settings("dqn", args, env) | {"max_grad_norm": math.inf}
    peer = DQN(
        "MlpPolicy", env, seed=dqn.seed_all(args.seed, 1), device="cpu", **settings
    )  # the seed that we give the env
    start = {name.replace("q_net.", ""): value.clone() for name, value in peer.q_net.state_dict().items()}
    with (
        mock.patch.object(F, "smooth_l1_loss", F.mse_loss),
        mock.patch.object(env, "step", wraps=env.step) as steps,
        mock.patch.object(peer.replay_buffer, "_get_samples", wraps=peer.replay_buffer._get_samples) as batches,
    ):
        peer.learn(args.total_timesteps)

    network, actions = dqn.mlp(4, *args.hidden_sizes, 2), iter(steps.call_args_list)
    network.load_state_dict(start)
    dqn.mlp, dqn.in_numpy = lambda *_: network, lambda *_: lambda obs: np.array(next(actions).args[0])
    flags += ["--start-e=0", "--end-e=0"]
    with mock.patch("torch.randint", side_effect=[torch.as_tensor(call.args[0]) for call in batches.call_args_list]):
        agent = train(dqn, "run", *flags)
    assert (network[0].weight - start["0.weight"]).abs().max() > 1e-2
    for ours, theirs in ((agent.q, peer.q_net), (agent.target_q, peer.q_net_target)):
        torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=1e-4)
