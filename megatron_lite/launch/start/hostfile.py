"""Hostfiles, and the keys that choose among their hosts and slots."""

import os
import re
from pathlib import Path

from megatron_lite.config.launch import HOST_NAME, LaunchConfig
from megatron_lite.config.limits import RANKS
from megatron_lite.config.reader import read_text
from megatron_lite.config.syntax import without_wrapping
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice

Slots = dict[str, list[int]]
"""The GPU numbers to use on each host, in the order of the ranks."""

_DEFAULT_HOSTFILE = Path("/job/hostfile")
_LINE = re.compile(
    rf"({HOST_NAME})(?:(?:\s+slots\s*=\s*|:)([0-9]{{1,4}})(?:\s+max[-_]slots\s*=\s*[0-9]+)?)?", re.IGNORECASE
)


def find_hostfile(config: LaunchConfig) -> Path | None:
    named = config.hostfile or os.environ.get("DLTS_HOSTFILE")
    path = Path(named) if named else _DEFAULT_HOSTFILE
    if os.path.exists(path):
        return path
    if named:
        notice(f"the hostfile {path} does not exist, so the job runs on this machine")
    return None


def read_hostfile(path: Path) -> Slots:
    """A file of bare host names, as `scontrol show hostnames` and PBS write, gives each no slots."""
    entries = [line.partition("#")[0].strip() for line in without_wrapping(read_text(path)).split("\n")]
    lines = [(number, entry, _LINE.fullmatch(entry)) for number, entry in enumerate(entries, start=1) if entry]
    has_counts = any(match and match[2] for _, _, match in lines)
    counts: dict[str, int] = {}
    for number, entry, match in lines:
        if match is None or (has_counts and int(match[2] or 0) == 0):
            advice = ". Give each host of a range its own line" if "[" in entry else ""
            raise ConfigError(
                f"{path}, line {number}: write HOST slots=N, with N at least 1 and below 10,000, "
                f"not {entry[:80]!r}{advice}"
            )
        host, count = match[1], int(match[2] or 0)
        if counts.get(host, count) != count:
            raise ConfigError(f"{path}, line {number}: {host} is listed twice, with other slots; keep one line")
        if host in counts and has_counts:
            notice(f"{path}, line {number}: {host} is listed twice, and is used once")
        counts[host] = count
    if not counts:
        raise ConfigError(f"{path} lists no host; add lines such as: node1 slots=8")
    if sum(counts.values()) > RANKS.most:
        raise ConfigError(f"{path}: the sum of the slots, {RANKS.excess(sum(counts.values()))}")
    return {host: list(range(count)) for host, count in counts.items()}


def select_slots(config: LaunchConfig, available: Slots) -> Slots:
    if not any(available.values()):
        if config.num_gpus is None:
            raise ConfigError("the hostfile names only hosts. Write HOST slots=N on each line, or set num_gpus")
        available = {host: list(range(config.num_gpus)) for host in available}
    if config.include:
        named = _parse_selection("include", config.include, available)
        return {host: named[host] for host in available if host in named}
    if config.exclude:
        named = _parse_selection("exclude", config.exclude, available)
        left = {host: [slot for slot in slots if slot not in named.get(host, ())] for host, slots in available.items()}
        if not any(left.values()):
            raise ConfigError(f"exclude: {config.exclude} leaves no slot to run on")
        return {host: slots for host, slots in left.items() if slots}
    if config.num_nodes and config.num_nodes > len(available):
        raise ConfigError(f"num_nodes is {config.num_nodes}, but the only hosts are {', '.join(available)}")
    chosen = dict(list(available.items())[: config.num_nodes])
    for host, slots in chosen.items():
        if config.num_gpus and config.num_gpus > len(slots):
            raise ConfigError(f"num_gpus is {config.num_gpus}, but {host} has only {len(slots)} slots")
    return {host: slots[: config.num_gpus] for host, slots in chosen.items()}


def _parse_selection(key: str, selection: str, available: Slots) -> Slots:
    named: Slots = {}
    for entry in selection.split("@"):
        host, _, numbers = entry.partition(":")
        if host not in available:
            raise ConfigError(f"{key} names {host}, but the only hosts are {', '.join(available)}")
        slots = [int(number) for number in numbers.split(",")] if numbers else available[host]
        if max(slots) >= len(available[host]):
            raise ConfigError(f"{key} names slot {max(slots)} of {host}, whose slots are 0 to {available[host][-1]}")
        named[host] = sorted({*named.get(host, ()), *slots})
    return named
