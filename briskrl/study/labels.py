"""Pick a report's settings by some of their words, and rename them."""

import contextlib
import re
from collections.abc import Iterable

from ..common.errors import UserError
from .results import Groups


def _words(name: str) -> set[str]:
    """With numbers in one spelling, so that learning_rate=1e-3 finds learning_rate=0.001."""
    words = set()
    for word in name.split():
        key, sign, value = word.partition("=")
        with contextlib.suppress(ValueError):
            value = repr(float(value))
        words.add(key.replace("-", "_") + sign + value)
    return words


def _by_value(name: str) -> list:
    """A sort key under which 3e-05 comes before 0.001, and 64 before 128."""
    parts = re.split(r"(?<==)(-?\d+\.?\d*(?:e[-+]?\d+)?)", name)  # text and numbers by turns
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def names(groups: Groups) -> list[str]:
    return list(dict.fromkeys(name for group in groups.values() for name in group))


def matching(pattern: str, known: Iterable[str]) -> list[str]:
    """The setting of that name, or else all that have each of its words."""
    known = list(known)
    found = [pattern] if pattern in known else [name for name in known if _words(pattern) <= _words(name)]
    if not found:
        raise UserError(f"No setting has the words {pattern!r}. Choose from: {'; '.join(known)}.")
    return found


def renamed(groups: Groups, words: tuple[str, ...]) -> Groups:
    """`words` are pairs of a pattern and its label. The labelled settings come first, in that order."""
    if len(words) % 2:
        raise UserError("""--labels takes pairs: a setting's words, then its label, as in my_dqn "Ours".""")
    labels: dict[str, str] = {}
    for pattern, label in zip(words[::2], words[1::2]):
        for name in matching(pattern, names(groups)):
            if labels.setdefault(name, label) != label:
                raise UserError(f"{name} would be both {labels[name]!r} and {label!r}. Give more of its words.")
    methods = {name: runs[0].get("label") for group in groups.values() for name, runs in group.items()}
    places = list(dict.fromkeys(methods.values()))  # a study's methods keep their order
    rest = sorted(methods, key=lambda name: (places.index(methods[name]), _by_value(name)))
    labels |= {name: name for name in rest if name not in labels}

    result: Groups = {}
    for env, group in groups.items():
        result[env] = {}
        for name in filter(group.__contains__, labels):
            if labels[name] in result[env]:
                raise UserError(f"Two settings would be {labels[name]!r}, {name} among them. Give more of its words.")
            result[env][labels[name]] = group[name]
    return result
