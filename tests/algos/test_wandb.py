"""Tracking, with the real client offline."""

from pathlib import Path

import pytest
from helpers import (
    CORE,
    counting,
    launch,
    rows,
    toy,
    train,
    wandb_config,
    wandb_history,
    wandb_records,
)

from briskrl.common.loading import find, load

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
    flags = [*toy("sac"), "--track", "--resume", "--run-dir=run"]
    for total in (48, 96):
        result = launch("sac", *flags, f"--total-timesteps={total}")
        assert result.returncode == 0, result.stderr
    first, second = sorted((tmp_path / "run" / "wandb").glob("offline-run-*"))
    (run,), (resumed,) = wandb_records(first, "run"), wandb_records(second, "run")
    names = [(x.run_id, x.display_name, x.run_group) for x in (run, resumed)]
    assert names[0] == names[1] and run.run_group.startswith("toys:Counter-v0__sac_fast__")
    assert wandb_config(first).items() >= {"env_id": "toys:Counter-v0", "exp_name": "sac_fast"}.items()
    assert [(m.glob_name, m.step_metric) for m in wandb_records(first, "metric") if m.glob_name] == [
        ("*", "global_step")
    ]
    history = wandb_history(first) + wandb_history(second)
    logged = [{k: v for k, v in row.items() if k[0] != "_"} for row in history if "charts/wall_time" in row]
    assert logged == rows(tmp_path / "run")
    assert (first / "files" / "script.py").read_text() == find("sac").read_text()


def test_no_login_says_how_to_log_in_or_go_offline(tmp_path, monkeypatch):
    import wandb

    def init(**_):  # what the client raises with no key and no terminal; the tests never go online
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", init)
    module = load("dqn")
    with pytest.raises(module.UserError, match="wandb login, or set WANDB_MODE=offline"):
        train(module, tmp_path, *toy("dqn"), "--track")
    train(module, tmp_path, *toy("dqn"))  # the folder is still free


def tracked(name, *flags):
    """In this process, which spares an import of torch."""
    train(name, "run", *toy(name), "--track", *flags)
    return next(Path("run").glob("wandb/offline-run-*"))


@pytest.mark.parametrize("name", ["ppo"])
def test_episodes_that_end_on_one_step_all_arrive_and_the_script_is_registered(name):
    run = tracked(name, "--num-envs=4")
    assert [row["charts/episodic_return"] for row in wandb_history(run) if "charts/episodic_return" in row] == [3] * 16
    assert "script.py" in [file.path for record in wandb_records(run, "files") for file in record.files]


@pytest.mark.parametrize("name", ["dqn"])
def test_the_caller_s_run_gets_our_config_and_stays_open(name, tmp_path):
    import wandb

    with wandb.init(config={"theirs": 1}) as theirs:
        train(name, "run", *toy(name), "--track", "--gamma=0.5")
        assert wandb.run is theirs
        theirs.log({"after": 1})
    (run,) = tmp_path.rglob("offline-run-*")
    assert wandb_config(run).items() >= {"theirs": 1, "gamma": 0.5}.items() and wandb_history(run)[-1]["after"] == 1


@pytest.mark.parametrize("name", ["dqn", "ppo_vector"])
def test_a_lone_script_s_group_is_one_setting_and_its_names_differ(name, tmp_path):
    module = load(name)
    flags = counting(name) if "vector" in name else toy(name)
    for i, more in enumerate(["--seed=1", "--seed=2", "--gamma=0.5"]):
        train(module, f"{i}/seed", *flags, "--track", more)
    runs = [wandb_records(run, "run")[0] for run in sorted(tmp_path.rglob("offline-run-*"))]
    assert runs[0].run_group == runs[1].run_group != runs[2].run_group
    assert len({run.display_name for run in runs}) == 3


@pytest.mark.parametrize(("flags", "project"), [([], "paper"), (["--wandb-project-name=briskrl"], "briskrl")])
def test_the_project_comes_from_the_environment_unless_a_flag_names_one(flags, project, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "paper")
    (run,) = wandb_records(tracked("dqn", *flags, "--wandb-entity=lab"), "run")
    assert (run.project, run.entity) == (project, "lab")
