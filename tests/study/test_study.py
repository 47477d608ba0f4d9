"""One file trains, evaluates and reports, and a slip in it is named before any run starts."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import launch, wandb_config, wandb_history, wandb_records

from briskrl import command as cli
from briskrl.common.loading import HOME as ROOT
from briskrl.common.loading import find

STUDY = """
seeds = [1, 2]
mode = "eager"
flags = { total_timesteps = 6e1, learning_starts = 50, save_every = 30, hidden_sizes = [8] }

[[envs]]
id = "toys:Counter-v0"
flags = { env_kwargs = { n = 5 } }

[[methods]]
label = "DQN, 50% & more"
script = "dqn"

[[methods]]
label = "Ablation"
script = "mine.py"
grid = { gamma = [0.5, 0.9] }

[evaluate]
episodes = 1
"""


@pytest.fixture
def study(tmp_path):
    """Writes the file, in a folder of its own, and runs it."""
    (tmp_path / "paper").mkdir()
    shutil.copy(find("dqn"), "paper/mine.py")

    def run(text, *options):
        Path("paper/paper.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        cli.main(["study", "paper/paper.toml", *options])

    return run


def test_a_tracked_study_and_its_rerun(study, tmp_path, capsys):
    study(STUDY.replace("[1, 2]", "[1]"), "--track")
    study(STUDY, "--track")
    out = capsys.readouterr().out
    assert "6 runs: 3 finished, 3 to go" in out and "12 saved steps: 6 evaluated, 6 to go" in out
    study(STUDY, "--track")
    assert capsys.readouterr().out.count(", 0 to go") == 2

    summary = json.loads(Path("runs/paper/report/summary.json").read_text())
    labels = ["DQN, 50% & more", "Ablation gamma=0.5", "Ablation gamma=0.9"]
    assert [(row["setting"], row["seeds"], row["mean"]) for row in summary["rows"]] == [(x, 2, 5) for x in labels]
    assert Path("runs/paper/report/steps.pdf").read_bytes().startswith(b"%PDF")

    groups, names = {}, set()
    for folder in tmp_path.rglob("offline-run-*"):
        run, config = wandb_records(folder, "run")[0], wandb_config(folder)
        names.add(run.display_name)
        groups.setdefault(run.run_group, []).append((run.job_type, config["gamma"], config["seed"]))
        if run.display_name.endswith("__eval"):
            assert [(row["global_step"], row["eval/return_mean"]) for row in wandb_history(folder)] == [
                (30, 5),
                (60, 5),
            ]
        assert "paper" in run.tags and (run.job_type != "Ablation" or f"gamma={config['gamma']}" in run.tags)
    settings = [("Ablation", 0.5), ("Ablation", 0.9), (labels[0], 0.99)]
    assert sorted(map(sorted, groups.values())) == [[(*x, seed) for seed in (1, 1, 2, 2)] for x in settings]
    assert len(names) == 12


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds =", "seed =", "unknown field `seed`. Did you mean seeds?"),
        ("[1, 2]", "[1, 1]", "repeated entry among its seeds"),
        ("[1, 2]", "2", "Expected `array`, got `int` - at `seeds`"),
        ("save_every = 30", 'double_q = "false"', 'flags, double_q is "false". Write true or false'),
        ("save_every = 30", "learning_rate = 1, learning-rate = 2", "flags gives learning_rate twice"),
        ("episodes = 1", '[report]\nmetric = "eval/return_men"', "report, metric: no script logs eval/return_men. Did"),
        ("learning_starts", "learning_start", "flags: dqn_fast.py has no flag learning_start. Did you mean"),
        ("learning_starts = 50", 'learning_starts = "soon"', "method 'DQN, 50% & more', on 'toys:Counter-v0'"),
        ("0.9]", "9]", "method 'Ablation', on 'toys:Counter-v0': --gamma is 9"),
        ("[0.5, 0.9]", "0.5", "grid, gamma is 0.5. Write a list"),
        ("gamma =", "seed =", "the study owns. Use seeds"),
        ('"mine.py"', '"mien.py"', "method 'Ablation'"),
        ('label = "Ablation"', "", "missing required field `label` - at `methods[1]`"),
        ("Counter", "Countre", "env 'toys:Countre-v0'"),
        ('"eager"', '"compiled"', "compiled"),
        ("[[envs]]", "[[envs]]\ntuned = true", "isn't tuned for toys:Counter-v0"),
        ("episodes = 1", "episodes = -1", "evaluate: --episodes is -1"),
        ("episodes = 1", '[report]\nband = "std"', "'std' - at `report.band`"),
        ("episodes = 1", '[report]\nagainst = "Ablatoin"', "Did you mean Ablation?"),
        ('"eager"', "“eager”", "line 3"),
    ],
)
def test_a_slip_is_refused_with_its_place_before_any_run(old, new, message, study):
    with pytest.raises(SystemExit, match=re.escape(message)) as error:
        study(STUDY.replace(old, new))
    assert "paper.toml" in str(error.value) and "\n" not in str(error.value) and not Path("runs").exists()


def test_the_file_as_people_save_it(study, capsys):
    study(STUDY, "--dry-run")
    clean = capsys.readouterr().out
    assert clean.count("to go") == 6
    for text in (STUDY.encode("utf-8-sig"), STUDY.replace("\n", "\r\n"), STUDY.replace("_timesteps", "-timesteps")):
        study(text, "--dry-run")
        assert capsys.readouterr().out == clean
    with pytest.raises(SystemExit, match="isn't UTF-8"):
        study(STUDY.encode("utf-16"))


def test_the_example_in_the_docs_plans(study, capsys):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.S)
    shutil.copy(find("ppo"), "paper/my_ppo.py")
    study(text, "--dry-run")
    assert capsys.readouterr().out.count("to go") == 18


def test_a_stored_study_file_plans_on_today_s_scripts_and_ids(study, capsys):
    text = STUDY.replace('"dqn"', '"dqn_mini"').replace("toys:Counter-v0", "briskrl.bench.envs:Cue-v0")
    study(text, "--dry-run")
    out = capsys.readouterr().out
    assert out.count("--env-id=briskrl.simulators:Cue-v0") == out.count("to go") == 6


PLANS = {"tuned": 39, "mujoco": 15, "sac": 15, "td3": 7, "defaults": 18, "memory": 12}
PLANS |= {"vector-ppo": 15, "vector-sac": 9, "pong": 1, "td3-hopper": 5}


@pytest.mark.parametrize(("name", "runs"), PLANS.items())
def test_the_studies_behind_the_results_plan(name, runs, capsys):
    cli.main(["study", str(ROOT / "studies" / f"{name}.toml"), "--dry-run"])
    assert capsys.readouterr().out.count("to go") == runs


@pytest.mark.parametrize("release", ["5-format-3", "4-vector"])
@pytest.mark.quick("5-format-3")
def test_a_seed_is_added_to_a_study_of_an_earlier_release(release, study):
    text = """
        seeds = [1]
        mode = "eager"
        envs = ["toys:Counter-v0"]
        methods = [{ label = "DQN", script = "SCRIPT", flags = { total_timesteps = 30, learning_starts = 20 } }]
    """
    folder = Path("runs/paper/DQN/toys_Counter-v0/eager/seed-1").resolve()
    shutil.copy(ROOT / "tests/stored" / release / "dqn_fast/script.py", "dqn_fast.py")
    flags = ["--env-id=toys:Counter-v0", "--total-timesteps=30", "--learning-starts=20", f"--run-dir={folder}"]
    assert launch("dqn_fast.py", *flags).returncode == 0
    with pytest.raises(SystemExit, match=re.escape(f"give {folder}/script.py as the script")):
        study(text.replace("SCRIPT", "dqn"))
    study(text.replace("SCRIPT", f"{folder}/script.py").replace("[1]", "[1, 2]"))
    (row,) = json.loads(Path("runs/paper/report/summary.json").read_text())["rows"]
    assert (row["setting"], row["seeds"], row["mean"]) == ("DQN", 2, 3)


def test_a_study_evaluates_and_reports_at_its_epsilon(study):
    study("""
        seeds = [1]
        mode = "eager"
        envs = ["toys:Counter-v0"]
        methods = [{ label = "DQN", script = "dqn", flags = { total_timesteps = 30, learning_starts = 20 } }]
        evaluate = { episodes = 2, epsilon = 0.05 }
    """)
    (run,) = json.loads(Path("runs/paper/report/summary.json").read_text())["runs"]
    assert (run["metric"], run["final"]) == ("eval-epsilon=0.05/return_mean", 3)
