"""sweep --slurm against a real one-node Slurm on loopback."""

import os
import shutil
import socket
import subprocess

import pytest
from helpers import benchmark, checkpoint, rows, toy, wait_for

from briskrl.common.loading import HOME as ROOT

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))) or os.geteuid() != 0,
    reason="needs slurmctld, slurmd, slurm-client and munge, and root",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    host, key = socket.gethostname().split(".")[0], tmp_path / "munge.key"
    key.write_bytes(os.urandom(64))
    key.chmod(0o600)
    (tmp_path / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
AuthInfo=socket={tmp_path}/munge,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
StateSaveLocation={tmp_path}/state
SlurmdSpoolDir={tmp_path}/spool
SlurmctldPidFile={tmp_path}/slurmctld.pid
SlurmdPidFile={tmp_path}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES
""")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", f"--socket={tmp_path}/munge", *files])]
    try:
        wait_for((tmp_path / "munge").exists)
        daemons += [subprocess.Popen([daemon, "-D"]) for daemon in ("slurmctld", "slurmd")]
        wait_for(lambda: "idle" in slurm("sinfo", "-h"), 30)
        yield
        slurm("scancel", "--partition=main")
    finally:
        for daemon in daemons[::-1]:
            daemon.terminate()
            daemon.wait()


def test_an_array_survives_a_time_limit_a_preemption_and_a_failure(cluster, tmp_path):
    words = ["sweep", "--slurm", "--scripts", "dqn", "sac", "--modes=eager", "--seeds=1", "--out=study"]
    flags = ["--", *toy("dqn", "Slow", until=str(tmp_path / "hurry")), "--total-timesteps=3000", "--save-every=30"]
    flags += ["--log-every=10"]
    assert "Slurm refused" in benchmark(*words, "--partition=none", *flags).stderr
    folder = tmp_path / "study/dqn_fast/default/eager/seed-1"

    def started(times):
        log = (folder / "log.txt").read_text() if (folder / "snapshots").exists() else ""
        return log.count("from step") == times and "steps/s" in log.rpartition("from step")[2]

    command = [ROOT / "benchmark.sh", *words, "--partition=main", "--time-limit=10", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as sweep:
        try:
            wait_for(lambda: started(1))
            job = slurm("squeue", "-h", "-o", "%F").split()[0] + "_0"
            slurm("scancel", "--signal=USR2", job)  # the warning that Slurm sends before a time limit
            wait_for(lambda: started(2))
            saved = checkpoint(folder)["global_step"]
            slurm("scontrol", "requeue", job)  # what preemption does
            wait_for(lambda: checkpoint(folder)["global_step"] > saved)
            (tmp_path / "hurry").touch()
            out = sweep.communicate(timeout=180)[0]
        finally:
            sweep.kill()
    assert started(3) and checkpoint(folder)["global_step"] == 3000
    assert "1 of 2 runs failed" in out and "sac_fast/default/eager/seed-1/log.txt" in out
    steps = [row["global_step"] for row in rows(folder, "charts/episodic_return")]
    assert steps == sorted(set(steps))


def test_a_study_trains_on_the_cluster_and_reports_here(cluster, tmp_path):
    (tmp_path / "paper.toml").write_text("""
        seeds = [1]
        mode = "eager"
        envs = ["toys:Counter-v0"]
        methods = [{ label = "DQN", script = "dqn", flags = { total_timesteps = 30, learning_starts = 20 } }]
    """)
    result = benchmark("study", "paper.toml", "--slurm")
    assert result.returncode == 0 and "Submitted job" in result.stdout, result.stderr
    assert "| 3.00" in (tmp_path / "runs/paper/report/paper.md").read_text()
