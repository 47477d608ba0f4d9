"""A run holds up under the habits of people's envs, shells and programs."""

import contextlib
import json
import signal
import subprocess
import time
from pathlib import Path

import pytest
import toys
from helpers import (
    at,
    checkpoint,
    column,
    command,
    contents,
    counting,
    first_return,
    refusal,
    rewritten,
    small,
    toy,
    train,
    wandb_history,
    wrapped,
)

from briskrl.check import standin
from briskrl.common.loading import load
from briskrl.policy.policy import Policy


def on_toy(name, env, **kwargs):
    return [*small(name), *toy(name, env, **kwargs)[:4], "--eval-episodes=1"]


@pytest.mark.parametrize("name", ["dqn", "ppo", "ppo_vector"])
def test_a_run_stays_where_it_was_typed_when_its_env_changes_folder(name, tmp_path, monkeypatch):
    train(name, "run", *on_toy(name, "Wanderer"))
    monkeypatch.chdir(tmp_path)
    agent = train(name, "next", *on_toy(name, "Wanderer"), "--init-from=run")
    assert agent.run_dir == tmp_path / "next" and checkpoint(tmp_path / "run")["global_step"] >= 48
    assert not [*tmp_path.glob("simulator/**/*.pt")]


def test_a_run_that_keeps_crashing_finishes_under_resume_in_a_loop(monkeypatch):
    module, clock = load("dqn"), iter(range(10**9))
    monkeypatch.setattr(module, "time", type("Clock", (), {"time": lambda: next(clock) / 50, "time_ns": time.time_ns}))
    for _ in range(100):  # a launch lasts about a second, which is far short of the usual minute between saves
        with contextlib.suppress(OSError):
            train(module, "run", *toy("dqn", "Flaky"), "--total-timesteps=600", "--eval-episodes=0", "--resume")
            break
    assert checkpoint("run")["global_step"] == checkpoint("run")["replay"]["count"] == 600


def test_a_helper_that_the_env_forked_can_be_terminated():
    train("dqn", "run", *toy("dqn", "Forker"))
    assert column("run", "eval/return_mean") == [3]


def test_ctrl_c_once_a_second_gives_up_on_a_stuck_step(monkeypatch):
    module, now = load("dqn"), [0]
    monkeypatch.setattr(module, "time", type("Clock", (), {"time": lambda: now[0]}))
    stop = module.Stop()
    with contextlib.ExitStack() as run, pytest.raises(KeyboardInterrupt):
        stop.listen(run)
        for now[0] in range(9):
            signal.raise_signal(signal.SIGINT)
    assert now == [3]


@pytest.mark.parametrize("name", ["dqn", "ppo", "dqn_atari", "ppo_vector", "sac_vector"])
def test_every_layer_s_state_reaches_a_resume_an_evaluation_and_a_policy_s_env(name):
    flags = [*on_toy(name, "TwoStates"), "--num-envs=2"][: -1 if name == "dqn" else None]
    train(name, "run", *flags, "--eval-every=36")
    done = len(column("run", "charts/episodic_return"))
    train(name, "run", "--resume", "--total-timesteps=144")
    assert {*column("run", "charts/episodic_return")[done:]} == {*column("run", "eval/return_mean")[1:]} == {330}
    policy = Policy("run")
    assert first_return(policy) == 330
    env = policy.make_env()
    assert env.step(policy(env.reset()[0]))[1] == 110


def test_a_state_in_subprocesses_is_refused():
    assert "can't be saved" in refusal("ppo_vector", *on_toy("ppo_vector", "Levelled", vectorization_mode="async"))


def test_a_resume_keeps_the_scale_of_normalize_reward(tmp_path):
    script = wrapped("dqn", tmp_path, "gym.wrappers.NormalizeReward(env)")
    train(script, "run", *toy("dqn", end="terminated"), "--total-timesteps=300")
    train(script, "run", "--resume", "--total-timesteps=303")
    rewards = checkpoint("run")["replay"]["rows"][:, 2].tolist()
    assert rewards[300:] == pytest.approx(rewards[297:300], rel=0.02)


def test_another_program_s_checkpoint_and_log_are_not_overwritten():
    Path("refused").mkdir()
    for name in ("checkpoint.pt", "metrics.jsonl"):
        Path("refused", name).write_text("theirs")
    assert "other weights" in refusal("dqn", *toy("dqn"), "--resume")
    assert contents("refused") == {"checkpoint.pt": b"theirs", "metrics.jsonl": b"theirs"}


def test_a_folder_whose_first_start_failed_can_be_used_again():
    assert "Can't read" in refusal("dqn", *toy("dqn"), "--init-from=nowhere", folder="run")
    assert train("dqn", "run", *toy("dqn")).recent_return == 3


def test_flags_that_are_dicts_dataclasses_or_paths_resume(tmp_path):
    fields = "    weights: dict[str, float] = dataclasses.field(default_factory=dict)\n    notes: Path | None = None\n"
    fields += "    inner: Inner = dataclasses.field(default_factory=Inner)\n"
    inner = "@dataclasses.dataclass\nclass Inner:\n    sizes: tuple[int, ...] = (1,)\n\n\n"
    script = rewritten("dqn", tmp_path, (r"^(?=    gamma: )", fields), (r"^(?=@dataclasses.dataclass\n)", inner))
    own = ["--weights", "a", "0.5", "--notes=a/b", "--inner.sizes", "2", "3"]
    train(script, "run", *toy("dqn"), *own)
    for total, typed in [(60, []), (72, own)]:
        args = train(script, "run", "--resume", f"--total-timesteps={total}", *typed).args
        assert (args.weights, args.notes, args.inner.sizes) == ({"a": 0.5}, Path("a/b"), (2, 3))
    assert Policy("run").run.args.inner.sizes == (2, 3)


def test_an_init_from_that_a_resume_ignores_is_not_recorded():
    train("dqn", "run", *toy("dqn"))
    train("dqn", "run", "--resume", "--init-from=nowhere", "--total-timesteps=60")
    assert json.loads(Path("run/config.json").read_text())["init_from"] is None


def test_a_cut_evaluation_says_so_and_each_episode_is_a_new_game(capsys):
    train("dqn", "run", *toy("dqn", "StubbornLives"), "--eval-episodes=3", "--eval-max-steps=5")
    assert column("run", "eval/episodic_return") + column("run", "eval/cut") == [5, 5, 5, 3]
    assert "with 3 of 3 episodes cut at --eval-max-steps" in capsys.readouterr().out
    train("ppo_vector", "many", *counting("ppo"), "--eval-episodes=6", "--eval-max-steps=3")
    assert column("many", "eval/cut") == [2]  # the episodes of four steps


def test_a_histogram_reaches_wandb(tmp_path):
    line = "run.write(step, {'w': sys.modules['wandb'].Histogram([1, 1, 5], num_bins=2)})"
    train(rewritten("dqn", tmp_path, at(5, line)), "run", *toy("dqn"), "--track")
    history = wandb_history(next(tmp_path.glob("run/wandb/offline-run-*")))
    assert [row["w.values"] for row in history if "w.values" in row] == [[2, 1]]


@pytest.mark.parametrize("name", ["ppo", "ppo_atari"])
def test_envs_are_closed_when_a_later_one_or_the_folder_is_refused(name):
    assert "no licence" in refusal(name, *toy(name, "Counted"), "--num-envs=3") and toys.Counted.open == 0
    Path("refused").mkdir()
    Path("refused/weights.pt").touch()
    assert "other weights" in refusal(name, *toy(name, "Counted"), "--num-envs=2") and toys.Counted.open == 0


def in_dqn(tmp_path, init, line):
    edits = (r"^( +)(?=self\.optimizer = )", rf"\1{init}\n\1"), (r"^( +)(?=loss\.backward)", rf"\1{line}\n\1")
    return rewritten("dqn", tmp_path, *edits)


def test_a_tensor_that_an_update_rebinds_is_named(tmp_path):
    script = in_dqn(
        tmp_path, "self.top = torch.zeros(()); KEPT.clear()", "self.top = torch.maximum(self.top, reward.max())"
    )
    module = load(
        rewritten(
            script, tmp_path, (r"^( +)run\.record", r"\1agent.top = agent.top.clone(); KEPT.append(agent.top)\n\g<0>")
        )
    )
    module.KEPT = []  # so that no address comes back
    with standin.fake_cuda():
        assert refusal(module, *toy("dqn"), "--cudagraphs").startswith("self.top is a new tensor at every call")


def test_a_second_compile_says_what_changed(tmp_path, capsys, trace_only):
    script = in_dqn(tmp_path, "self.frozen = copy.deepcopy(self.q)", "loss = loss + self.frozen(obs).mean()")
    train(script, "run", *toy("dqn"), "--compile")
    (said,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Tracing update again")]
    assert "frozen" in said and ".grad" in said


def test_a_closed_pipe_ends_the_run_quietly_and_saved():
    words = command("dqn", *toy("dqn"), "--total-timesteps=1e9", "--log-every=100", "--run-dir=run")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 143)
    assert checkpoint("run")["global_step"] == column("run", "global_step")[-1] >= 100
