"""The commands of docs/preferences.md, as they stand there."""

import math
import re
import runpy
import shlex
from pathlib import Path

import pytest

from tests.support import ROOT, python, series

pytestmark = [pytest.mark.slow, pytest.mark.wide]

GUIDE = (ROOT / "docs/preferences.md").read_text().partition("\n## Data")[0]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def test_from_pretraining_to_a_chat_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for text in blocks("yaml"):
        Path(text.split()[1]).write_text(text)
    for program, *arguments in map(shlex.split, "".join(blocks("sh")).splitlines()):
        if program == "python":
            runpy.run_path(str(ROOT / arguments[0]))
        else:
            python("-m", "megatron_lite", *arguments, fresh=False)

    assert series("logs/chat")[-1] < 0.5 < series("logs/tiny")[-1] < series("logs/tiny")[0] / 1.5
    assert series("logs/dpo", "train/loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert series("logs/dpo", "validation/accuracy")[-1] > 0.9

    exec(*blocks("python"))
    assert capsys.readouterr().out.split() == ["Y", "N"]
