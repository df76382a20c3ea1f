"""Hostfiles, and the keys that choose among their hosts and slots."""

import codecs
import os
import re
from pathlib import Path

from megatron_lite.config.launch import HOST_NAME, LaunchConfig
from megatron_lite.errors import ConfigError
from megatron_lite.notices import notice

Slots = dict[str, list[int]]
"""The GPU numbers to use on each host, in the order of the ranks."""

_DEFAULT_HOSTFILE = Path("/job/hostfile")
_LINE = re.compile(rf"({HOST_NAME})\s+slots\s*=\s*([0-9]{{1,4}})", re.IGNORECASE)


def find_hostfile(config: LaunchConfig) -> Path | None:
    named = config.hostfile or os.environ.get("DLTS_HOSTFILE")
    path = Path(named) if named else _DEFAULT_HOSTFILE
    if os.path.exists(path):
        return path
    if named:
        notice(f"the hostfile {path} does not exist, so the job runs on this machine")
    return None


def read_hostfile(path: Path) -> Slots:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path}: cannot read this hostfile as UTF-8 text: {error}") from error
    slots: Slots = {}
    for number, line in enumerate(text.splitlines(), start=1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        match = _LINE.fullmatch(entry)
        if match is None or int(match[2]) == 0:
            raise ConfigError(f"{path}, line {number}: write HOST slots=N, with N at least 1, not {entry[:80]!r}")
        if match[1] in slots:
            raise ConfigError(f"{path}, line {number}: {match[1]} is listed twice; keep one line")
        slots[match[1]] = list(range(int(match[2])))
    if not slots:
        raise ConfigError(f"{path} lists no host; add lines such as: node1 slots=8")
    return slots


def select_slots(config: LaunchConfig, available: Slots) -> Slots:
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
