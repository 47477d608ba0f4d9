"""Film an env, in real time."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..common import extras, files
from ..common.observations import in_numpy

_ATARI_FPS = 60


@contextlib.contextmanager
def filming(folder: Path, env: Any) -> Iterator[Callable[[], None]]:
    """A function that adds a picture, to call after each step. Of a vector env, it films the first."""
    extras.need("Filming", "imageio")
    import imageio

    fps, picture = _camera(env)
    path = folder.resolve() / "rl-video-episode-0.mp4"
    with files.whole(path) as draft, imageio.get_writer(draft, fps=fps, macro_block_size=2) as writer:
        yield lambda: writer.append_data(np.asarray(in_numpy(picture())))


def _camera(env: Any) -> tuple[float, Callable[[], Any]]:
    """Steps a second, and a function for the picture."""
    fps = env.metadata.get("render_fps", 30)
    if hasattr(env, "num_envs"):
        return fps, lambda: env.render()[0]
    if not env.has_wrapper_attr("ale") or not env.has_wrapper_attr("frame_skip"):
        return fps, env.render

    # A game draws some things on every other frame, so the agent sees the brighter of the last two.
    game: Any = env.unwrapped
    skip = env.get_wrapper_attr("frame_skip")
    frames: deque = deque(maxlen=min(skip, 2))
    step = game.step

    def watched_step(action: Any) -> Any:
        outcome = step(action)
        frames.append(game.render())
        return outcome

    game.step = watched_step
    return _ATARI_FPS / skip, lambda: np.max(frames, axis=0)
