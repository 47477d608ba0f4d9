"""Runs on this machine: their progress, and a GPU that they share."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
import shared_gpu
import torch
from helpers import benchmark, checkpoint, column, rewritten, toy, wait_for

from briskrl import command as cli
from briskrl.common.loading import HOME as ROOT
from briskrl.study import local, mps
from briskrl.study.task import Task

STUDY = """
seeds = SEEDS
mode = "eager"
envs = ["shared_gpu:OnGpu-v0"]
methods = [{ label = "DQN", script = "edited.py", flags = { total_timesteps = 120, hidden_sizes = [8] } }]
flags = { learning_starts = 100, eval_episodes = 0 }
evaluate = { episodes = 0 }
"""
ON_THE_CPU = (r"^    set_up\(args\)", r'    args.device = "cpu"\n\g<0>')


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """The stand-in, with its control program on the path. Returns a function that reads its notes."""
    program = tmp_path / "bin" / mps.CONTROL
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {shared_gpu.__file__} "$@"')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("GPU", str(tmp_path))
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", "bin/libcuda.so.1"], input=shared_gpu.DRIVER.encode(), check=True
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(program.parent))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    rewritten("dqn", tmp_path, ON_THE_CPU)
    (notes := tmp_path / "notes.jsonl").touch()
    return lambda key: [note for note in map(json.loads, notes.read_text().splitlines()) if key in note]


def study(runs, *options):
    Path("paper.toml").write_text(STUDY.replace("SEEDS", str([*range(1, runs + 1)])))
    return ["study", "paper.toml", *options]


def folder(seed):
    return Path(f"runs/paper/DQN/shared_gpu_OnGpu-v0/eager/seed-{seed}")


def assert_nothing_is_left(gpu):
    wait_for(lambda: not any(shared_gpu.alive(note[key]) for key in ("run", "daemon") for note in gpu(key)), 20)
    wait_for(lambda: not any(Path(note["CUDA_MPS_PIPE_DIRECTORY"]).exists() for note in gpu("daemon")), 20)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.quick("cuda:0")
def test_a_study_survives_a_killed_run_and_a_ctrl_c(device, gpu):
    words = [ROOT / "benchmark.sh", *study(6, "--jobs=3", f"--device={device}")]
    Path("hold").touch()

    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0) as first:
        try:
            wait_for(lambda: len(gpu("held")) == 3)
            killed = gpu("run")[0]
            os.kill(killed["run"], signal.SIGKILL)
            wait_for(lambda: [note["held"] for note in gpu("held")].count(killed["seed"]) == 2)
        finally:
            os.killpg(first.pid, signal.SIGINT)
        assert first.communicate()[0].endswith("Stopped. The same command goes on from here.\n")
    assert_nothing_is_left(gpu)
    assert min(checkpoint(folder(seed))["global_step"] for seed in (1, 2, 3)) > 0

    Path("hold").unlink()
    out = benchmark(*words[1:], check=True).stdout
    assert re.search(r"^6/6 runs, 720/720 steps, [\d,]+ steps/s, 00:00 left$", out, re.M)
    assert all(checkpoint(folder(seed))["replay"]["count"] == 120 for seed in range(1, 7))
    assert all(sorted({*(steps := column(folder(seed), "global_step")[:-1])}) == steps for seed in range(1, 7))
    assert len(gpu("daemon")) == (0 if device == "cpu" else 3)  # the kill cost one
    assert_nothing_is_left(gpu)


def test_a_killed_sweep_ends_its_daemon_and_its_runs(gpu):
    Path("hold").touch()
    with subprocess.Popen([ROOT / "benchmark.sh", *study(2, "--jobs=2", "--device=cuda:0")]) as sweep:
        try:
            wait_for(lambda: len(gpu("run")) == 2)
        finally:
            sweep.kill()
    (daemon,) = gpu("daemon")
    assert {note["CUDA_MPS_PIPE_DIRECTORY"] for note in gpu("run")} == {daemon["CUDA_MPS_PIPE_DIRECTORY"]}
    assert_nothing_is_left(gpu)


def test_a_run_that_faults_is_found_and_reported_and_its_neighbours_finish(gpu, monkeypatch, capsys):
    monkeypatch.setenv("GPU_CULPRIT", "2")
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        cli.main(study(2, "--jobs=2", "--device=cuda:0"))
    assert re.search(r"(?s)Failed: \S+seed-2/log.txt.*illegal memory access", capsys.readouterr().out)
    assert checkpoint(folder(1))["global_step"] == 120 and [note["seed"] for note in gpu("run")].count("2") <= 5


def test_runs_that_fill_the_memory_go_on_fewer_at_a_time(gpu, monkeypatch, capsys):
    monkeypatch.setenv("GPU_PLACES", "1")
    cli.main(study(2, "--jobs=2", "--device=cuda:0"))
    assert "now 1 at a time on cuda:0" in capsys.readouterr().out
    assert [checkpoint(folder(seed))["global_step"] for seed in (1, 2)] == [120, 120]


def test_a_sweep_finishes_where_the_mps_server_refuses_every_client(gpu, monkeypatch, capsys):
    monkeypatch.setenv("GPU_REFUSES", "1")
    cli.main(study(2, "--jobs=2", "--device=cuda:0"))
    out = capsys.readouterr().out
    assert "take turns" in out and "CUDA error 805; Another user has a server" in out and "share the GPU" not in out
    assert [checkpoint(folder(seed))["global_step"] for seed in (1, 2)] == [120, 120]
    assert_nothing_is_left(gpu)


def fake_task(name, code):
    Path(f"{name}.py").write_text(f"import json, os, signal, sys, time\n{code}")
    return Task(Path(name).resolve(), [f"{name}.py"], steps=1)


@pytest.mark.parametrize(
    ("error", "said"),
    [
        ("Error 807: MPS server is not ready", "share the GPU"),
        ("RESOURCE_EXHAUSTED: no room", "now 1 at a time"),
        ("CUDA driver error: out of memory", "now 1 at a time"),
        ("CUBLAS_STATUS_ALLOC_FAILED", "now 1 at a time"),
    ],
)
def test_a_run_that_the_gpu_turns_away_is_tried_again(error, said, gpu, capsys):
    once = fake_task("a", f"os.path.exists('tried') or (time.sleep(0.2), open('tried', 'w'), sys.exit({error!r}))")
    tasks = [once, fake_task("b", "while not os.path.exists('tried'): time.sleep(0.02)\ntime.sleep(0.3)")]
    local.run_locally(tasks, "cuda:0", 2)
    assert all(task.finished for task in tasks) and said in capsys.readouterr().out
    assert len(gpu("daemon")) == 1 + ("807" in error)


def test_runs_leave_mps_if_it_takes_the_trial_client_and_none_of_them(gpu, capsys):
    code = "os.path.isdir(os.environ['CUDA_MPS_PIPE_DIRECTORY']) and sys.exit('Error 805: MPS client failed')"
    local.run_locally(tasks := [fake_task(name, code) for name in "ab"], "cuda:0", 2)
    assert all(task.finished for task in tasks) and "MPS keeps refusing them" in capsys.readouterr().out


@pytest.mark.parametrize(("jobs", "names"), [(2, {"2", "1"}), (4, {"GPU-22222222", "GPU-11111111"})])
def test_a_run_sees_only_its_own_gpu_which_a_private_daemon_names_by_uuid(jobs, names, gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    tasks = [fake_task(name, "print(os.environ['CUDA_VISIBLE_DEVICES'][:12], sys.argv[-1])") for name in "abcd"]
    local.run_locally(tasks, "cuda", jobs)
    assert {task.last_words for task in tasks} == {f"{name} cuda\n" for name in names}
    assert len({note["CUDA_MPS_PIPE_DIRECTORY"] for note in gpu("daemon")}) == jobs - 2


def test_a_daemon_that_is_there_is_used_and_left(gpu):
    subprocess.run([mps.CONTROL, "-d"], check=True)
    shared = mps.Gpu("0")
    shared.share(), shared.renew(), shared.close()
    assert shared.shared and shared.variables == {"CUDA_VISIBLE_DEVICES": "0"}
    assert [note["call"] for note in gpu("call")] == ["-d", "get_server_list"]
    subprocess.run(mps.CONTROL, input=b"quit", check=True)


@pytest.mark.parametrize("program", ["", "#!/bin/sh\nexit 1"])
def test_without_a_daemon_the_runs_take_turns(program, gpu, monkeypatch, capsys):
    Path("bin", mps.CONTROL).write_text(program)
    if not program:
        monkeypatch.setenv("PATH", "")
    (alone := mps.Gpu("0")).share()
    assert not alone.shared and capsys.readouterr().out.count("take turns") == 1


@pytest.mark.parametrize("signals", [[signal.SIGINT, signal.SIGINT], [signal.SIGKILL]])
def test_a_stuck_run_ends_at_a_later_ctrl_c_or_after_its_sweep_is_killed(signals):
    stuck = "[signal.signal(n, signal.SIG_IGN) for n in (2, 15)]; print(os.getpid(), flush=True); time.sleep(60)"
    task = fake_task("stuck", stuck)
    code = "from pathlib import Path; from briskrl.study import local; local.PATIENCE = 1; local.GRACE = GRACE\n"
    code = code.replace("= GRACE", "= 2" if len(signals) == 1 else "= 300")
    code += "local.run_locally([local.Task(Path('stuck'), ['stuck.py'], steps=1)], 'cpu', 1)"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as sweep:
        wait_for(lambda: task.last_words)
        for i, number in enumerate(signals):
            time.sleep(2.2 * i)
            sweep.send_signal(number)
        wait_for(lambda: not shared_gpu.alive(int(task.last_words)), 15)


def test_a_sweep_trains_its_script_as_it_was_at_the_start(tmp_path):
    Path("beside.py").write_text("WORDS = 'as planned'")
    task = fake_task("a", "import beside; print(beside.WORDS, os.path.basename(__file__))")
    task.source, task.variables = Path("a.py").read_bytes(), {"PYTHONPATH": ""}
    task.command[0] = str(tmp_path / "a.py")
    Path("a.py").write_text("print('edited')")
    local.run_locally([task], "cpu", 1)
    assert task.finished and task.last_words == "as planned a.py\n"


@pytest.mark.parametrize(
    ("jobs", "runs", "slots", "advice"), [(0, 15, [1, 1], True), (0, 2, [1, 1], False), (5, 15, [3, 2], False)]
)
def test_jobs_are_dealt_to_the_gpus_and_waiting_runs_get_advice(jobs, runs, slots, advice, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(local.processes, "cores", lambda: 8)
    assert local._slots("cuda", jobs, [Task(Path(), [])] * runs) == dict(zip(["cuda:0", "cuda:1"], slots))
    assert ("--jobs 8" in capsys.readouterr().out) == advice


def test_a_terminal_gets_one_bar():
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    words = [ROOT / "benchmark.sh", "sweep", "--scripts=dqn", "--modes=eager", "--seeds=1", "--", *toy("dqn")]
    subprocess.run(words, stdout=terminal, check=True)
    assert re.search(r"\r100%\|█+\| 1/1 runs, 48/48 steps", os.read(reader, 10**5).decode())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_real_runs_share_a_real_gpu_through_a_private_daemon(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.getenv("CUDA_VISIBLE_DEVICES", "0"))
    shared = mps.Gpu(mps.visible_name(0))
    shared.share()
    if not shared.keeper:
        pytest.skip(f"needs {mps.CONTROL}, and no daemon of another's")
    env = os.environ | shared.variables
    (server,) = subprocess.check_output(mps.CONTROL, input="get_server_list\n", env=env, text=True).split()
    shared.close()
    wait_for(lambda: not shared_gpu.alive(server), 20)
    out = benchmark("sweep", "--scripts=sac", "--seeds", 1, 2, "--device=cuda:0", "--jobs=2", "--", *toy("sac")).stdout
    assert "through MPS" in out and "All finished" in out
