"""Run a sweep's tasks as a Slurm job array that survives preemption and time limits."""

import getpass
import shutil
import signal
import subprocess
import time
from typing import Any

from ..common.errors import UserError
from ..common.extras import need
from .progress import Progress
from .task import Task

GRACE = 120  # seconds of warning before the time limit, in which a run saves


class Job:
    def __init__(self, task: Task, device: str) -> None:
        self.task = task
        self.device = device

    def __call__(self) -> None:
        if self.task.finished:  # by another sweep, while this waited
            return
        requeue = signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning would kill the script
        self.process = self.task.start(self.device, {})
        signal.signal(signal.SIGUSR2, requeue)
        self.task.record(self.wait())
        if self.process.returncode == 128 + signal.SIGTERM:  # preempted and saved: stay until Slurm requeues us
            time.sleep(GRACE)
        if self.process.returncode:
            raise RuntimeError(f"The run failed. See {self.task.log}")

    def wait(self) -> int:
        while self.process.poll() is None:  # Popen.wait holds a lock that checkpoint(), a signal handler, needs
            time.sleep(0.2)
        return self.process.returncode

    def checkpoint(self) -> Any:
        """submitit calls this on Slurm's warning or a preemption, and requeues what it returns, if anything."""
        import submitit

        self.process.terminate()
        self.wait()
        return submitit.helpers.DelayedSubmission(Job(self.task, self.device))


def run_on_slurm(everything: list[Task], options: Any) -> None:
    tasks = [task for task in everything if not task.finished]
    need("--slurm", "submitit")
    import submitit

    if not shutil.which("sbatch"):
        raise UserError("--slurm can't find sbatch. Run this on the cluster's login node.")
    executor = submitit.SlurmExecutor(options.out / "slurm", max_num_timeout=1000)
    wanted = {"partition": options.partition, "gpus_per_node": options.gpus}
    wanted["array_parallelism"] = options.jobs or len(tasks)  # submitit would stop at 256
    wanted["mem"] = f"{options.memory_gb}G" if options.memory_gb else None
    executor.update_parameters(
        job_name=options.out.name,
        time=options.time_limit,
        cpus_per_task=max(task.cores for task in tasks),
        signal_delay_s=min(GRACE, 15 * options.time_limit),
        additional_parameters={"requeue": True},
        **{name: value for name, value in wanted.items() if value},
    )
    try:
        with executor.batch():
            jobs = [executor.submit(Job(task, "cuda" if options.gpus else options.device)) for task in tasks]
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the jobs: {str(error).strip()}\nCheck --partition and the limits.") from None
    array = jobs[0].job_id.split("_")[0]
    print(f"Submitted job {array}; Slurm's own logs are in {options.out / 'slurm'}", flush=True)
    try:
        with Progress(everything) as progress:
            while queued(array):
                time.sleep(5)
                progress.look_at(tasks)
    except KeyboardInterrupt:
        raise UserError(f"Stopped waiting. The jobs go on; scancel {array} stops them.") from None


def queued(array: str) -> bool:
    """By squeue, since submitit's own status needs sacct, which some clusters lack."""
    listing = subprocess.run(["squeue", "-h", "-u", getpass.getuser(), "-o", "%F"], capture_output=True, text=True)
    return listing.returncode != 0 or array in listing.stdout.split()  # a busy controller is asked again
