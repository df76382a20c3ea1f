"""Runs that differ only in their seeds are one group, which is drawn as one line."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_lite.config.bookkeeping import BOOKKEEPING_KEYS
from megatron_lite.monitoring.report.runs import Run
from megatron_lite.monitoring.report.styles import Style, styles_for

SEED_KEYS = ("seed", "init_seed", "data_seed")
VARIANT = "variant"


@dataclass(eq=False)
class RunGroup:
    label: str
    runs: list[Run]
    settings: dict[str, Any]
    """What was swept, without the seeds. Outside a sweep, the keys in which the groups differ."""
    style: Style

    @property
    def is_finished(self) -> bool:
        return self.runs[0].status == "finished"

    def finals(self, metric: str) -> np.ndarray | None:
        """Each seed's last value. None if one has none, as after a divergence, since the rest would look too good."""
        values = [run.final(metric) for run in self.runs]
        return None if None in values else np.array(values)


def group_seeds(runs: list[Run]) -> list[RunGroup]:
    members: dict[str, list[Run]] = defaultdict(list)
    for position, run in enumerate(runs):
        # A seed that is behind stands alone: it would cut the mean short, or make it jump.
        key = as_text([training_config(run), _swept(run), run.status, run.step])
        is_repeat = any(_seeds(other) == _seeds(run) for other in members.get(key, ()))
        members[str(position) if is_repeat or run.record is None else key].append(run)
    groups = list(members.values())
    settings = [_swept(first) for first, *_ in groups]
    labels = [describe(swept) or _common_name(group) for swept, group in zip(settings, groups, strict=True)]
    if not any(settings):
        settings = _independent_differences([training_config(first) for first, *_ in groups])
    return [
        RunGroup(label if labels.count(label) == 1 else _told_apart(label, group), group, swept, style)
        for label, group, swept, style in zip(labels, groups, settings, styles_for(settings), strict=True)
    ]


def training_config(run: Run) -> dict[str, Any]:
    """By dotted keys, without seeds and bookkeeping. The checkpoint that it began from stands for `load`."""
    if run.record is None:
        return {}
    left_out = {*BOOKKEEPING_KEYS, *SEED_KEYS, "load", "iteration"}
    config = dict(dotted({key: value for key, value in run.record.config.items() if key not in left_out}))
    return config | ({"parent": run.record.parent.checkpoint} if run.record.parent else {})


def differing_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def describe(settings: Mapping[str, Any], equals: str = "=", separator: str = ", ") -> str:
    """As in `mamba, lr=0.001`: a dotted key is shortened to its last part, where that is unambiguous."""
    ends = [key.rpartition(".")[2] for key in settings]
    return separator.join(
        as_text(value) if key == VARIANT else f"{end if ends.count(end) == 1 else key}{equals}{as_text(value)}"
        for end, (key, value) in zip(ends, settings.items(), strict=True)
    )


def dotted(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _swept(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.settings.items() if key not in SEED_KEYS}


def _seeds(run: Run) -> list[Any]:
    return [run.record.config.get(key) for key in SEED_KEYS] if run.record else []


def _common_name(runs: list[Run]) -> str:
    """`wide-seed1` and `wide-seed2` give `wide`."""
    if len(runs) == 1:
        return runs[0].name
    shared = os.path.commonprefix([run.name for run in runs])  # noqa: RUF071 (of names, not paths)
    return re.sub(r"([\W_]+s(eed)?|^seed)?[\W_]*\d*$", "", shared) or f"{runs[0].name} and {len(runs) - 1} more"


def _told_apart(label: str, runs: list[Run]) -> str:
    return runs[0].name if len(runs) == 1 else f"{label} ({len(runs)} seeds, step {runs[0].step:,})"


def _independent_differences(configs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keys that change together, such as `lr` and `min_lr`, count once. Those that are no numbers come first."""
    by_pattern: dict[tuple[int, ...], str] = {}
    for key in differing_keys(configs):
        values = [as_text(config.get(key)) for config in configs]
        by_pattern.setdefault(tuple(map(values.index, values)), key)
    keys = sorted(by_pattern.values(), key=lambda key: type(configs[0].get(key)) in (int, float))
    return [{key: config.get(key) for key in keys} for config in configs]
