"""python -m bench.sync SCRIPT: copy the text that SCRIPT shares with other scripts in algos/ to them.

With --check it changes nothing, and fails if two copies differ.
"""

import ast
import dataclasses
import functools
import sys
from pathlib import Path

import tyro

from briskrl.common import files, loading

SINGLE = "sac td3 dqn ppo dqn_atari ppo_atari ppo_lstm"
VECTOR = "ppo_vector sac_vector"
PIXELS = "dqn_atari ppo_atari"
ALL = f"{SINGLE} {VECTOR}"
RUN = "the run"
RUN_LINE = "# -------- Below is the run:"  # from here to the end, all the scripts are the same text
SHARED = [  # top-level definitions, and the scripts in which they are the same text
    ("speed_up give_up_the_graph one_graph inductor CudaGraph Optimizer use_onednn", ALL),
    ("refuse_host_work", SINGLE),
    ("on_arrays", "sac td3 dqn"),
    ("on_arrays", "ppo dqn_atari ppo_atari ppo_lstm"),
    ("Episodes flat", "sac td3 dqn ppo ppo_lstm"),
    ("Episodes Encoder make_frames channels_first make_game NoOps Serve open_envs suits_threads", PIXELS),
    ("InTurn InThreads play", PIXELS),
    ("use_tf32", f"{PIXELS} {VECTOR}"),
    ("play", "sac td3 dqn ppo ppo_lstm"),
    ("play_episode", "sac td3 dqn dqn_atari"),
    ("in_numpy Array MLP as_numpy", "dqn ppo ppo_lstm"),
    ("Scaled", "sac td3 ppo ppo_atari ppo_lstm"),
    ("from_zero", "dqn dqn_atari ppo ppo_atari ppo_lstm"),
    ("polyak", "sac td3 dqn dqn_atari sac_vector"),
    ("Replay", "sac td3"),
    ("make_env", "sac td3"),
    ("mlp Critics is_plain_mlp batched_forward", "sac td3 sac_vector"),
    ("Actor", "sac sac_vector"),
    ("action_units Normalizer merged gae learn", "ppo ppo_atari ppo_lstm"),
    ("linear annealed_rate", "ppo ppo_atari ppo_lstm ppo_vector"),
    ("make_env Normalizer in_a_graph whole_step Envs as_tensor entries actor_width open_envs prepare_workers", VECTOR),
    ("refuse_host_work as_column unwrap ToEnv Tally start play", VECTOR),
]


@dataclasses.dataclass
class Options:
    script: tyro.conf.Positional[str] = ""  # the one that you edited, such as td3
    check: bool = False  # only list the shared text that differs


_parse = functools.cache(ast.parse)


def definition(source: str, name: str) -> str:
    """The text of the run, or of a top-level function or class with its decorators and comments."""
    if name == RUN:
        return source[source.index(RUN_LINE) :]
    nodes = [node for node in _parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    (node,) = [node for node in nodes if node.name == name]
    first = min(part.lineno for part in [node, *node.decorator_list])
    return "".join(source.splitlines(keepends=True)[first - 1 : node.end_lineno])


def _copies() -> list[tuple[str, list[Path]]]:
    """Each shared piece of text, and the files that hold it."""
    pieces = [(RUN, ALL)] + [(name, sharers) for names, sharers in SHARED for name in names.split()]
    return [(name, [loading.find(sharer) for sharer in sharers.split()]) for name, sharers in pieces]


def differences() -> list[str]:
    """A line for each piece whose copies differ, with the files that differ from the most."""
    lines = []
    for name, paths in _copies():
        texts = [definition(path.read_text(), name) for path in paths]
        usual = max(texts, key=texts.count)
        odd = [path.name for path, text in zip(paths, texts) if text != usual]
        if odd:
            lines.append(f"{name} differs in {', '.join(odd)}")
    return lines


def main(script: str) -> None:
    origin = loading.find(script)
    for name, paths in _copies():
        if origin in paths:
            wanted = definition(origin.read_text(), name)
            for path in paths:
                text = path.read_text()
                files.write(path, text.replace(definition(text, name), wanted))


if __name__ == "__main__":
    options = tyro.cli(Options, description=__doc__)
    if options.script and not options.check:
        main(options.script)
    elif found := differences():
        sys.exit("\n".join([*found, "Name the script whose text is right: python -m bench.sync SCRIPT"]))
    else:
        print("All copies agree.")
