"""python -m bench.sync SCRIPT: copy the text that SCRIPT shares with other scripts in algos/ to them.

With --check it changes nothing, and fails if two copies differ.
"""

import ast
import dataclasses
import functools
import sys
from pathlib import Path

import tyro

from . import loading

MINIS = "sac_mini td3_mini dqn_mini ppo_mini"
FULL = "sac td3 dqn ppo dqn_atari ppo_atari ppo_lstm"
VECTOR = "ppo_vector sac_vector"
ALL = f"{MINIS} {VECTOR} {FULL}"
FOOT = "the foot"
SHARED = [  # top-level definitions, and the scripts in which they are the same text. So is the full scripts' foot.
    ("Optimizer CudaGraph _sibling_modules _require", ALL),
    ("speed_up _trace_whole _mend_dynamo _trace_in_pieces _advice _compile _rewrite_linears", ALL),
    ("_refusing_hooks _at_fixed_addresses", ALL),
    ("_takes_arrays _apply _on_arrays", "dqn_mini ppo_mini"),
    ("numpy_forward _as_numpy", f"dqn_mini ppo_mini {FULL}"),
    ("has_onednn _onednn_gains onednn_matmuls", f"sac_mini td3_mini {FULL}"),
    ("_trained_by _unedited", "sac_mini td3_mini sac td3"),
    ("_batched_forward _on_arrays", "sac_mini td3_mini"),
    ("_batched_forward _stacked_weights", "sac td3"),
    ("tune_cpu _set_up _unseeding _seed Log UserError _explain _whole_number parse_args", f"{MINIS} {VECTOR}"),
    ("_training_env _Adapter _open_log", MINIS),
    ("Envs _as_tensor _is_privileged _actor_dim _VectorLog _choose_matmuls", VECTOR),
    ("mlp Actor Critics polyak _trained_by _batched_forward _unedited", "sac_mini sac_vector"),
    ("linear action_units", "ppo_mini ppo_vector"),
    ("polyak", "sac_mini td3_mini dqn_mini sac td3 dqn dqn_atari"),
    ("Replay", "sac_mini td3_mini dqn_mini"),
    ("make_env mlp Critics train", "sac_mini td3_mini"),
    ("_MLP", "dqn_mini ppo_mini"),
    ("Actor", "td3_mini td3"),
    ("QNetwork Critics make_env", "sac td3"),
    ("mlp _warn_of_waste", "sac td3 dqn dqn_atari"),
    ("Batch Replay", "sac td3 dqn"),
    ("pick epsilon_at", "dqn dqn_atari"),
    ("linear action_units", "ppo_mini ppo ppo_atari ppo_lstm"),
    ("Categorical Gaussian gae discounted Normalizer _keep_action_units", "ppo ppo_atari ppo_lstm"),
    ("Actor _host_copy Critic mlp make_env", "ppo ppo_lstm"),
    ("Encoder AtariRules atari_settings make_envs _Serve", "ppo_atari dqn_atari"),
]


@dataclasses.dataclass
class Options:
    script: tyro.conf.Positional[str] = ""  # the one that you edited, such as td3 or sac_mini
    check: bool = False  # only list the shared text that differs


_parse = functools.cache(ast.parse)


def definition(source: str, name: str) -> str:
    """The text of the foot, or of a top-level function or class with its decorators and comments."""
    if name == FOOT:
        return source[source.index(loading.FOOT) :]
    nodes = [node for node in _parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    (node,) = [node for node in nodes if node.name == name]
    first = min(part.lineno for part in [node, *node.decorator_list])
    return "".join(source.splitlines(keepends=True)[first - 1 : node.end_lineno])


def _copies() -> list[tuple[str, list[Path]]]:
    """Each shared piece of text, and the files that hold it."""
    pieces = [(FOOT, FULL)] + [(name, sharers) for names, sharers in SHARED for name in names.split()]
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
                path.write_text(text.replace(definition(text, name), wanted))


if __name__ == "__main__":
    options = tyro.cli(Options, description=__doc__)
    if options.script and not options.check:
        main(options.script)
    elif found := differences():
        sys.exit("\n".join([*found, "Name the script whose text is right: python -m bench.sync SCRIPT"]))
    else:
        print("All copies agree.")
