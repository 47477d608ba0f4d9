"""Tracking, with the real client offline."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import (
    CORE,
    command,
    counting,
    launch,
    rows,
    toy,
    train,
    wait_for,
    wandb_config,
    wandb_history,
    wandb_records,
)

from bench import scripts

TD3 = "qf1_values qf2_values qf1_loss qf2_loss qf_loss actor_loss"
LOSSES = {
    "td3": TD3,
    "sac": f"{TD3} alpha alpha_loss",
    "dqn": "td_loss q_values",
    "ppo": "value_loss policy_loss entropy old_approx_kl approx_kl clipfrac explained_variance",
}
CHARTS = {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "charts/wall_time"}


@pytest.mark.parametrize("name", CORE)
def test_metric_names_are_cleanrl_s(name, tmp_path):
    train(name, tmp_path, *toy(name))
    wanted = {f"losses/{key}" for key in LOSSES[name].split()} | CHARTS | {"eval/return_mean", "eval/return_std"}
    wanted |= {"eval/episodic_return"}
    wanted |= {"charts/learning_rate"} if name == "ppo" else set()
    assert {key for row in rows(tmp_path) for key in row} >= wanted


def test_a_tracked_run_reads_back_and_continues(tmp_path):
    flags = [*toy("sac"), "--track", "--capture-video", "--resume", "--run-dir=run"]
    for total in (48, 96):
        result = launch("sac", *flags, f"--total-timesteps={total}")
        assert result.returncode == 0, result.stderr
    first, second = sorted((tmp_path / "run" / "wandb").glob("offline-run-*"))
    (run,), (resumed,) = wandb_records(first, "run"), wandb_records(second, "run")
    assert (run.run_id, run.display_name) == (resumed.run_id, resumed.display_name)
    assert run.run_group.startswith("toys_Counter-v0__sac_fast-eager__")
    assert run.display_name.startswith("toys_Counter-v0__sac_fast-eager__1__")
    config = {item.key: json.loads(item.value_json) for c in wandb_records(first, "config") for item in c.update}
    assert config.items() >= {"env_id": "toys:Counter-v0", "exp_name": "sac_fast", "device": "cpu"}.items()
    assert {"torch_version", "gymnasium_version", "numpy_version"} < config.keys()
    assert [(m.glob_name, m.step_metric) for m in wandb_records(first, "metric") if m.glob_name] == [
        ("*", "global_step")
    ]
    history = wandb_history(first) + wandb_history(second)
    logged = [{k: v for k, v in row.items() if k[0] != "_"} for row in history if "charts/wall_time" in row]
    assert logged == rows(tmp_path / "run")
    assert (first / "files" / "script.py").read_text() == scripts.find("sac").read_text()
    assert len(list((tmp_path / "run" / "videos").rglob("*.mp4"))) == 2
    assert next((first / "files").rglob("*.mp4")).stat().st_size > 0


def test_a_stopped_run_is_reported_as_stopped(tmp_path):
    flags = [*toy("dqn"), "--track", "--total-timesteps=1e9", "--save-every=30", "--run-dir=run"]
    with subprocess.Popen(command("dqn", *flags)) as process:
        try:
            wait_for((tmp_path / "run" / "checkpoint.pt").exists)
        finally:
            process.terminate()
    assert wandb_records(next(tmp_path.glob("run/wandb/offline-run-*")), "exit")[0].exit_code == 255


def test_a_mini_tracks_its_rows(tmp_path):
    flags = ["--track", "--run-dir=run", "--total-timesteps=300", "--learning-starts=100", "--log-every=101"]
    assert launch("dqn_mini", *flags).returncode == 0
    tracked, logged = wandb_history(next(tmp_path.glob("run/wandb/offline-run-*"))), rows(tmp_path / "run")
    for key in ("charts/episodic_return", "losses/td_loss"):
        ours, theirs = ([(row["global_step"], row[key]) for row in log if key in row] for log in (logged, tracked))
        assert ours == theirs != []


def test_wandb_is_not_imported_without_track():
    result = launch("dqn", *toy("dqn"), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    assert "gymnasium" in result.stderr and "wandb" not in result.stderr


def test_no_login_says_how_to_log_in_or_go_offline(tmp_path, monkeypatch):
    import wandb

    def init(**_):  # what the client raises with no key and no terminal; the tests never go online
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", init)
    module = scripts.load("dqn")
    with pytest.raises(module.UserError, match="wandb login, or set WANDB_MODE=offline"):
        train(module, tmp_path, *toy("dqn"), "--track")
    train(module, tmp_path, *toy("dqn"))  # the folder is still free


def test_the_project_comes_from_the_environment_unless_a_flag_names_one(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "paper")
    parse = scripts.load("dqn").parse_args
    assert [parse(flags).wandb_project_name for flags in ([], ["--wandb-project-name=mine"])] == ["paper", "mine"]


def tracked(name, *flags):
    """In this process, which spares an import of torch."""
    train(name, "run", *toy(name), "--track", *flags)
    return next(Path("run").glob("wandb/offline-run-*"))


@pytest.mark.parametrize("name", ["ppo_mini", "ppo"])
def test_episodes_that_end_on_one_step_all_arrive_and_the_script_is_registered(name):
    run = tracked(name, "--num-envs=4")
    assert [row["charts/episodic_return"] for row in wandb_history(run) if "charts/episodic_return" in row] == [3] * 16
    assert "script.py" in [file.path for record in wandb_records(run, "files") for file in record.files]


@pytest.mark.parametrize("name", ["dqn_mini", "dqn"])
def test_the_caller_s_run_gets_our_config_and_stays_open(name, tmp_path):
    import wandb

    with wandb.init(config={"theirs": 1}) as theirs:
        train(name, "run", *toy(name), "--track", "--gamma=0.5")
        assert wandb.run is theirs
        theirs.log({"after": 1})
    (run,) = tmp_path.rglob("offline-run-*")
    assert wandb_config(run).items() >= {"theirs": 1, "gamma": 0.5}.items() and wandb_history(run)[-1]["after"] == 1


@pytest.mark.parametrize("name", ["dqn_mini", "dqn", "ppo_vector"])
def test_a_lone_script_s_group_is_one_setting_and_its_names_differ(name, tmp_path):
    module = scripts.load(name)
    flags = counting(name) if "vector" in name else toy(name)
    for i, more in enumerate(["--seed=1", "--seed=2", "--gamma=0.5"]):
        train(module, f"{i}/seed", *flags, "--track", more)
    runs = [wandb_records(run, "run")[0] for run in sorted(tmp_path.rglob("offline-run-*"))]
    assert runs[0].run_group == runs[1].run_group != runs[2].run_group
    assert len({run.display_name for run in runs}) == 3


def test_the_default_project_wins_when_it_is_typed(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "paper")
    assert wandb_records(tracked("dqn", "--wandb-project-name=briskrl"), "run")[0].project == "briskrl"
