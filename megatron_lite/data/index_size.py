"""How large the indexes of a run become, and what is done about those that are too large."""

from megatron_lite.data.source import Source
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.machine import host_memory
from megatron_lite.utils.notices import notice
from megatron_lite.utils.units import format_bytes

MANY_PASSES = 100
LARGE_INDEX = 500_000_000  # bytes


def index_bytes(source: Source, seq_length: int, pack_impl: str, samples: int | None) -> tuple[float, float]:
    """The least size of an order that holds so many samples, or one pass, and the passes that it spans."""
    documents, tokens = len(source.file), source.file.token_count
    if pack_impl in ("unpacked", "prepacked"):
        per_pass = float(documents)
    else:
        per_pass = tokens / seq_length if pack_impl == "packed" else min(documents, tokens / seq_length)
    passes = 1.0 if samples is None or pack_impl == "prepacked" else max(1.0, samples / per_pass)
    return passes * (4 * documents + 12 * per_pass), passes


def samples_to_plan(source: Source, seq_length: int, pack_impl: str, samples: int) -> int | None:
    """`samples`, or None for one pass at a time where an index of the whole run would be vast for a small dataset.

    This must not depend on the machine, since it decides the order.
    """
    size, passes = index_bytes(source, seq_length, pack_impl, samples)
    if passes <= MANY_PASSES or size <= LARGE_INDEX:
        return samples
    notice(
        f"one index of all {passes:,.0f} passes over {source.name} would take {format_bytes(size)}, so a run that "
        "starts on it shuffles each pass by itself. GPT-NeoX shuffles the passes together, in another order"
    )
    return None


def require_memory(size: float, what: str) -> None:
    if size > (available := host_memory()):
        raise DataError(
            f"{what} needs {format_bytes(size)} of memory, and a process can have {format_bytes(available)} here. "
            "Shorten the run (train_iters, train_tokens, eval_iters), raise seq_length, or build the caches on a "
            "larger machine with `megatron-lite train --prepare-only`."
        )
