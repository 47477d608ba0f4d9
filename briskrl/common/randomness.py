"""Play on fixed seeds without touching the caller's generators."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def seeded(device: str, seed: int) -> Iterator[None]:
    """torch.manual_seed would reach every GPU, so only the CPU and this device are seeded."""
    place = torch.device(device)
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if place.type != "cpu":
            module = torch.get_device_module(place)
            stack.callback(module.set_rng_state, module.get_rng_state(place), place)
            module.set_rng_state(torch.Generator(place).manual_seed(seed).get_state(), place)
        yield
