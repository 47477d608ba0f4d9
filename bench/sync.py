"""python -m bench.sync [SCRIPT]: copy the text that SCRIPT (sac by default) shares with others in algos/ to them."""

import ast
import sys

from . import scripts

MINIS = "sac_mini td3_mini dqn_mini ppo_mini"
FULL = "sac td3 dqn ppo dqn_atari ppo_atari ppo_lstm"
SHARED = [  # top-level definitions, and the scripts in which they are the same text. So is the full scripts' foot.
    ("Optimizer speed_up CudaGraph", f"{MINIS} {FULL}"),
    ("numpy_forward _as_numpy", f"dqn_mini ppo_mini {FULL}"),
    ("Log", MINIS),
    ("polyak", "sac_mini td3_mini dqn_mini sac td3 dqn dqn_atari"),
    ("Replay mlp", "sac_mini td3_mini dqn_mini"),
    ("make_env Critics tune_cpu", "sac_mini td3_mini"),
    ("Actor", "td3_mini td3"),
    ("QNetwork Critics make_env", "sac td3"),
    ("mlp", "sac td3 dqn dqn_atari"),
    ("Batch Replay", "sac td3 dqn"),
    ("pick epsilon_at", "dqn dqn_atari"),
    ("linear action_units", "ppo_mini ppo ppo_atari ppo_lstm"),
    ("Categorical Gaussian gae discounted Normalizer", "ppo ppo_atari ppo_lstm"),
    ("Actor Critic mlp make_env", "ppo ppo_lstm"),
    ("Encoder AtariRules atari_settings make_envs _Serve", "ppo_atari dqn_atari"),
]


def definition(source: str, name: str) -> str:
    """The text of a top-level function or class, with its decorators and comments."""
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    (node,) = [node for node in nodes if node.name == name]
    first = min(part.lineno for part in [node, *node.decorator_list])
    return "".join(source.splitlines(keepends=True)[first - 1 : node.end_lineno])


def main(script: str) -> None:
    origin = scripts.find(script)
    source = origin.read_text()
    if scripts.FOOT in source:
        for path in map(scripts.find, FULL.split()):
            path.write_text(path.read_text().split(scripts.FOOT)[0] + scripts.FOOT + source.split(scripts.FOOT)[1])
    for names, sharers in SHARED:
        paths = [scripts.find(sharer) for sharer in sharers.split()]
        for path in paths if origin in paths else ():
            for name in names.split():
                text = path.read_text()
                path.write_text(text.replace(definition(text, name), definition(source, name)))


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "sac")
