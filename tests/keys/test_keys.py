"""Every key has a row, and every row holds. `table.py` says how to add one."""

import ast
import importlib
import json
import pkgutil
import tempfile
from contextlib import chdir
from fnmatch import filter as matching
from pathlib import Path
from typing import get_origin

import numpy as np
import pytest

from megatron_lite.config.args import sections
from megatron_lite.config.neox_keys import HINTS
from megatron_lite.config.section import inner_section
from megatron_lite.utils.inert_keys import HEADING
from megatron_lite.utils.notices import forget_notices, notices_so_far
from tests.keys.table import ANYTHING_ELSE, Row, ShownBy
from tests.keys.workspace import config, make_inputs
from tests.support import ROOT

MODULES = [each.name for each in pkgutil.iter_modules([str(Path(__file__).with_name("rows"))])]
TABLE = [row for name in MODULES for row in importlib.import_module(f"tests.keys.rows.{name}").ROWS]
ROWS = [row for row in TABLE if isinstance(row, Row)]


class Runs:
    """Makes each run once, and keeps its result and its notices."""

    def __init__(self, folder):
        self._folder, self._done = folder, {}

    def observe(self, row, keys, again=False):
        return row.observation.look(self._outcome(row.observation.run, keys, again)[0])

    def notices(self, row):
        return self._outcome(row.observation.run, row.changed, False)[1]

    def _outcome(self, run, keys, again):
        if (run, json.dumps(keys), again) not in self._done:
            takes_all = hasattr(run, "takes_all")
            own = [row for row in ROWS if row.observation.run is run]
            every = [row.base for row in own] + [row.changed for row in own if not again]
            configs = {json.dumps(each): each for each in (every if takes_all else [keys])}
            with chdir(tempfile.mkdtemp(dir=self._folder)):
                for each in configs.values():
                    make_inputs(each)
                forget_notices()
                results = run(list(configs.values())) if takes_all else [run(keys)]
            for name, result in zip(configs, results, strict=True):
                self._done[run, name, again] = result, notices_so_far()
        return self._done[run, json.dumps(keys), again]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("keys"))


def are_same(first, second):
    if isinstance(first, np.ndarray):
        return first.shape == second.shape and np.allclose(first, second, rtol=1e-5, atol=1e-6)
    return first == second


def each_of(rows):
    return pytest.mark.parametrize(
        "row", [pytest.param(row, id=row.key, marks=[pytest.mark.wide] * row.wide) for row in rows]
    )


@each_of(row for row in ROWS if not row.is_inert)
def test_a_key_has_its_effect(runs, row):
    before, after = runs.observe(row, row.base), runs.observe(row, row.changed)
    assert not are_same(before, after), f"{row.key} is ignored"
    assert row.becomes is ANYTHING_ELSE or after == row.becomes
    assert (
        config(row.changed).inert_keys().get(row.key, "only generate.py").startswith(("only generate.py", "only eval"))
    )


def test_hints_are_named_and_change_nothing(runs):
    for row in (row for row in ROWS if row.is_inert):
        assert are_same(runs.observe(row, row.base), runs.observe(row, row.changed)), row.key
        (notice,) = (each for each in runs.notices(row) if each.startswith(HEADING))
        assert row.key in [key for line in notice.splitlines()[1:] for key in line.strip().split(": ")[0].split(", ")]


@pytest.mark.wide
def test_every_row_would_fail_if_its_key_were_ignored(runs):
    """An observation that varied by itself would pass for an effect."""
    varying = [
        row.key for row in ROWS if not are_same(*(runs.observe(row, row.base, again) for again in (False, True)))
    ]
    assert varying == []


def keys_in(fields, prefix=""):
    """A block stands for the keys inside it."""
    for name, field in fields.items():
        if inner := inner_section(field):
            yield from keys_in(inner.model_fields, f"{prefix}{name}.{'*.' * (get_origin(field.annotation) is dict)}")
        else:
            yield prefix + name


def test_every_key_has_a_row():
    keys = [*(key for section in sections().values() for key in keys_in(section.model_fields)), *HINTS]
    assert [key for key in keys if not matching([row.key for row in TABLE], key)] == [], "see tests/keys/table.py"


@pytest.mark.parametrize("row", [row for row in TABLE if isinstance(row, ShownBy)], ids=lambda row: row.key)
def test_a_test_that_stands_in_for_a_row_sets_the_key(row):
    file, name = row.test.split("::")
    (test,) = (each for each in ast.parse((ROOT / file).read_text()).body if getattr(each, "name", None) == name)
    keywords = [each.arg for each in ast.walk(test) if isinstance(each, ast.keyword)]
    entries = [key.value for each in ast.walk(test) if isinstance(each, ast.Dict) for key in each.keys if key]
    assert row.key.rpartition(".")[2] in keywords + entries
