"""What the command says when it can't go on."""

import re
import sys

import pytest

from bench.__main__ import main


@pytest.mark.parametrize("words", ["nope", "check nope", "check dqn --modes nope", "report .", "peers --cases nope"])
def test_bad_commands_get_a_message(words):
    with pytest.raises(SystemExit, match="^error: "):
        main(words.split())


@pytest.mark.parametrize(("words", "module", "extra"), [("report .", "scipy", "bench"), ("export .", "onnx", "export")])
def test_a_missing_extra_is_named(words, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=re.escape(f"pip install 'briskrl[{extra}]'")):
        main(words.split())
