"""Simulators that step in batches, as Gymnasium vector envs: --env-id briskrl.simulators:envpool/HalfCheetah-v4.

It also has small ordinary envs that need memory or pixels. Importing this registers the ids.
A simulator itself is imported only when one of its envs is made.
"""

import gymnasium as gym

_TOYS = {  # each one's entry point, and the return that solves it
    "Cue-v0": ("Cue", 0.9),
    "Catch-v0": ("Catch", 0.9),
    "Slide-v0": ("Slide", 0.6),
    "BlindCartPole-v0": ("blind_cartpole", 400),
}

_ADAPTERS = {"envpool": "pool:EnvPool", "playground": "playground:Playground", "torch": "pendulum:Pendulums"}
_CONTROL_SUITE = """
    AcrobotSwingup AcrobotSwingupSparse BallInCup CartpoleBalance CartpoleBalanceSparse CartpoleSwingup
    CartpoleSwingupSparse CheetahRun FingerSpin FingerTurnEasy FingerTurnHard FishSwim HopperHop HopperStand
    HumanoidRun HumanoidStand HumanoidWalk PendulumSwingup PointMass ReacherEasy ReacherHard SwimmerSwimmer6
    WalkerRun WalkerStand WalkerWalk
"""


def register(simulator: str, task: str, reward_threshold: float | None = None) -> None:
    """Give one of the simulator's tasks the id SIMULATOR/TASK."""
    if f"{simulator}/{task}" not in gym.registry:
        adapter = f"{__name__}.{_ADAPTERS[simulator]}"
        kwargs = {"task": task} if simulator != "torch" else {}
        gym.register(f"{simulator}/{task}", None, reward_threshold, vector_entry_point=adapter, kwargs=kwargs)


for _spec in list(gym.registry.values()):  # EnvPool's tasks have Gymnasium's names, but its Taxi is older
    _is_stock = not _spec.namespace and str(_spec.entry_point).startswith("gymnasium.envs")
    if _is_stock and _spec.version is not None and _spec.id != "Taxi-v4":
        register("envpool", _spec.id, _spec.reward_threshold)
for _task in _CONTROL_SUITE.split():
    register("playground", _task)
register("torch", "Pendulum-v1")
for _id, (_name, _threshold) in _TOYS.items():
    if _id not in gym.registry:
        gym.register(_id, f"{__name__}.toys:{_name}", reward_threshold=_threshold)
