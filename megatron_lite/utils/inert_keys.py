"""Collects the keys that have no effect, from wherever start-up finds them, for one notice."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from megatron_lite.utils.notices import notice, notices_so_far
from megatron_lite.utils.redaction import redact

HEADING = "these keys have no effect in this run:"

_reasons: dict[str, str] = {}


def add_inert_keys(reasons: Mapping[str, str]) -> None:
    """The first reason that is given for a key stays."""
    for key, reason in reasons.items():
        _reasons.setdefault(key, reason)


def take_inert_keys() -> dict[str, str]:
    reasons = dict(_reasons)
    _reasons.clear()
    return reasons


def point_out_inert_keys(more: Iterable[tuple[str, str]] = ()) -> None:
    """One line for each reason. Silent if an earlier notice has named them all, as when `verify` starts over."""
    add_inert_keys(dict(more))
    keys_by_reason = defaultdict(list)
    for key, reason in take_inert_keys().items():
        keys_by_reason[reason].append(key)
    lines = [redact(f"  {', '.join(keys)}: {reason}") for reason, keys in keys_by_reason.items()]
    if not {line for each in notices_so_far() for line in each.splitlines()}.issuperset(lines):
        notice("\n".join([HEADING, *lines]))
