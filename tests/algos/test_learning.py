"""Each algorithm learns a small task."""

import pytest
from helpers import recent_return, rows, train

AIM = "--env-id toys:Aim-v0 --hidden-sizes 32 32 --learning-starts 200 --total-timesteps 1500 --batch-size 64"
CUE = (
    '--env-id briskrl.simulators:Cue-v0 --env-kwargs {"delay":3} --hidden-sizes 16 --learning-rate 5e-3 --num-steps 32'
)
CATCH = "--env-id briskrl.simulators:Catch-v0 --frame-stack 1 --hidden-sizes 64 --learning-rate 1e-3"
TASKS = {  # flags, and the greedy return to beat
    "sac": (f"{AIM} --policy-lr 3e-3 --q-lr 3e-3", -0.3),
    "td3": (f"{AIM} --learning-rate 3e-3", -0.3),
    "dqn": (f'{AIM} --env-kwargs {{"discrete":true}} --train-frequency 1 --target-network-frequency 50', -0.3),
    "ppo": ("--total-timesteps 20000 --learning-rate 2e-3 --numpy-policy", 150),
    "ppo box": (
        "--env-id toys:Aim-v0 --total-timesteps 5000 --num-steps 256 --num-minibatches 2 --learning-rate 3e-3",
        -0.3,
    ),
    "ppo_lstm": (f"{CUE} --total-timesteps 6000 --seq-len 8 --lstm-size 16", 0.99),
    "ppo_atari": (f"{CATCH} --total-timesteps 4096 --num-steps 16", 0.8),
    "dqn_atari": (
        f"{CATCH} --total-timesteps 3000 --learning-starts 300 --buffer-size 5000 --target-network-frequency 100"
        " --num-envs 8",
        0.8,
    ),
}


def greedy_return(name, flags, folder):
    train(name, folder, *flags.split(), "--eval-episodes=50")
    return rows(folder, "eval/return_mean")[-1]["eval/return_mean"]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.quick("sac", "td3", "dqn", "ppo box", "ppo_lstm", "*_atari")
def test_learns(task, tmp_path):
    flags, bar = TASKS[task]
    assert greedy_return(task.split()[0], flags, tmp_path) > bar


def test_the_cue_needs_memory(tmp_path):
    assert greedy_return("ppo", f"{CUE} --total-timesteps 6000", tmp_path) < 0.5


@pytest.mark.parametrize("name", ["sac", "td3", "ppo", "ppo_lstm"])
@pytest.mark.quick("td3", "ppo")
def test_actions_are_learnt_whatever_their_units(name, tmp_path):
    flags = "--total-timesteps 300 --learning-starts 50 --batch-size 32 --hidden-sizes 16"
    flags += {"sac": " --q-lr 2e-2 --policy-lr 2e-2 --no-autotune --alpha 0.005", "td3": " --learning-rate 1e-2"}.get(
        name[:3], ""
    )
    if "ppo" in name:
        flags = "--total-timesteps 1024 --num-steps 64 --num-minibatches 1 --learning-rate 2e-2 --hidden-sizes 16"
        flags += " --seq-len 1 --lstm-size 4" * ("lstm" in name)
    returns = []
    for low, high in [(-1, 1), (15, 30), (-500, 500)]:
        train(
            name,
            str(low),
            "--env-id=toys:Thermostat-v0",
            f'--env-kwargs={{"low": {low}, "high": {high}}}',
            *flags.split(),
        )
        returns.append(recent_return(tmp_path / str(low)))
    assert min(returns) > -0.12
