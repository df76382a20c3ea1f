"""A row shows that a key has its effect: two configs that differ in it, and something real that differs with them.

To add one, put it in the `ROWS` of any module in `rows/`:

    row("z_loss", 0.1, metric("train/grad_norm"))
    row("kv_lora_rank", 4, LOGITS, base={"attention_config": "mla"})

Every config starts from `workspace.SMALL`. Each is run once, however many rows look at it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

ANYTHING_ELSE = object()


class Observation(NamedTuple):
    run: Callable
    """Is given a config's keys, in a working folder of its own."""
    look: Callable = lambda result: result
    """Takes from its result what is compared. That must not be the config, nor anything that varies by itself."""


@dataclass(frozen=True)
class Row:
    key: str
    value: Any
    observation: Observation
    base: dict = field(default_factory=dict)
    becomes: Any = ANYTHING_ELSE
    wide: bool = False
    beside: dict = field(default_factory=dict)
    """The changes of the rows that share its run."""
    is_inert: bool = False
    """The observation must stay as it is, and the notice must name the key."""

    @property
    def changed(self):
        return self.base | self.beside | {self.key: self.value}


class ShownBy(NamedTuple):
    """In place of a row, where the effect needs a GPU, a server or a compiler: a test that sets the key."""

    key: str
    test: str


def row(key, value, observation, base=None, **options):
    return Row(key, value, observation, base or {}, **options)


def rows(observation, values, base=None, **options):
    """A row for each key of `values`."""
    return [row(key, value, observation, base, **options) for key, value in values.items()]


def in_one_run(*members):
    """Only for rows with one base, and whose observations no other of these keys can change."""
    assert all(each.base == members[0].base for each in members)
    return [replace(each, beside={other.key: other.value for other in members}) for each in members]


def all_at_once(run):
    """Marks a run that is given the configs of all its rows as a list, and returns a list."""
    run.takes_all = True
    return run
