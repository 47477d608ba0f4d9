"""What only a real GPU can show."""

import warnings

import numpy as np
import pytest
import torch
from helpers import ALL, CASES, VECTOR, benchmark, build, checkpoint, kept, launch, small, toy, train

from briskrl.common.loading import CORE, load

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
CAPTURED = ["--device=cuda", "--compile", "--cudagraphs"]


@pytest.mark.parametrize("mode", ["eager", "cudagraphs", "compile+no_cudagraphs", "compile"])
@pytest.mark.parametrize("case", CASES)
def test_each_combination_matches_the_baseline_in_a_fresh_process(case, mode):
    script, flags = CASES[case]
    result = benchmark("check", script, "--device=cuda", "--updates=64", "--modes", mode, "--", *flags)
    assert result.returncode == 0, result.stderr


def test_noise_and_replay_indices_differ_between_replays():
    module, env, agent = build("sac", *toy("sac"), *CAPTURED)
    policy = module.on_arrays(agent.cuda().explore, agent.args)
    assert len(np.unique([policy(np.zeros((1, 1), np.float32)).copy() for _ in range(100)], axis=0)) == 100
    rows = torch.rand(1000, device="cuda")
    sample = module.speed_up(lambda: rows[torch.randint(1000, (16,), device="cuda")].sum(), agent.args)
    assert len({sample().item() for _ in range(100)}) > 95


@pytest.mark.parametrize("name", [*CORE, *VECTOR])
def test_a_replayed_update_never_waits_for_the_gpu(name, tmp_path):
    module, syncs = load(name), []
    call = module.CudaGraph.__call__

    def watched(graphs, *inputs):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                return call(graphs, *inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                syncs.append([w for w in caught if "called a synchronizing" in str(w.message)])

    module.CudaGraph.__call__ = watched
    train(module, tmp_path, *small(name), *CAPTURED, "--total-timesteps=240")
    assert syncs[-20:] == [[]] * 20


@pytest.mark.parametrize("name", ALL)
def test_resume_under_capture_and_then_without_a_gpu(name, tmp_path):
    flags = [*toy(name), "--device=cuda", "--cudagraphs", "--resume"]
    train(name, "parts", *flags)
    before = checkpoint("parts")["agent"]
    torch.testing.assert_close(train(name, "parts", *flags).state_dict(), before, check_device=False)
    train(name, "parts", *flags, "--total-timesteps=96")
    result = launch(name, "--run-dir=parts", "--resume", "--total-timesteps=120", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "from step 96" in result.stdout and result.returncode == 0, result.stderr


def test_a_resume_puts_the_env_s_state_back_on_the_gpu():
    module = load("ppo_vector")
    runs, given = kept(module, "Run"), []
    module.Envs.state_dict = lambda envs: {"level": torch.ones(1, device="cuda"), "count": torch.ones(1)}
    module.Envs.load_state_dict = lambda envs, state: given.append({key: x.device.type for key, x in state.items()})
    record = module.Run.record
    module.Run.record = lambda run, *inputs: [run.kept.setdefault("x", torch.ones(1).cuda()), record(run, *inputs)]
    for steps in (72, 144):
        train(module, "run", *small("ppo_vector"), "--device=cuda", "--resume", f"--total-timesteps={steps}")
    assert given == [{"level": "cuda", "count": "cpu"}] and runs[1].kept["x"].is_cuda
