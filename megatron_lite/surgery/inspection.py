"""What a path holds, as plain data. Only manifests, indexes and sizes are read, so it is quick and needs no torch."""

import json
import math
import os
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint import WEIGHT, Checkpoint
from megatron_lite.checkpoint.folder import is_step_folder, refuse_foreign, save_folder_below, steps_in
from megatron_lite.checkpoint.manifest import MANIFEST
from megatron_lite.data.cache import ENTRY_NAME, description_of
from megatron_lite.data.documents import open_documents
from megatron_lite.monitoring.record_format import RECORD_FILE
from megatron_lite.utils.errors import CheckpointError, DataError

INSPECT_VERSION = 1

Facts = dict[str, Any]


def inspect(name: str, eod_id: int | None = None, token_dtype: str | None = None) -> Facts:
    path = Path(name).expanduser()
    if path.name == MANIFEST:
        path = path.parent
    if path.is_dir():
        refuse_foreign(path)
    if not path.is_file() and is_step_folder(path):
        kind, facts = "checkpoint", _checkpoint(Checkpoint.open(path))
    elif path.is_dir() and steps_in(path):
        kind, facts = "save folder", _save_folder(path)
    elif path.is_dir() and (entries := _cache_entries(path)):
        kind, facts = "cache", {"entries": entries, "bytes": sum(each["bytes"] for each in entries)}
    elif inner := save_folder_below(path) or save_folder_below(path / "checkpoints"):
        raise CheckpointError(f"{path} holds save folders. Name one of them, such as {inner}")
    elif any(path.glob(RECORD_FILE)) or any(path.glob(f"*/{RECORD_FILE}")):
        raise DataError(f"{path} holds logs. To see them, run `megatron-lite report {shlex.quote(name)}`.")
    else:
        try:
            kind, facts = "token file", _token_file(os.fspath(path), eod_id, token_dtype)
        except DataError as error:
            raise DataError(f"{error} `inspect` takes a checkpoint, a save folder, token files or a cache.") from None
    return {"version": INSPECT_VERSION, "kind": kind, "path": os.path.abspath(path)} | facts


def _checkpoint(checkpoint: Checkpoint) -> Facts:
    manifest, state = checkpoint.manifest, checkpoint.state
    shapes = {name: shape for name, shape in checkpoint.shapes.items() if WEIGHT in checkpoint.kinds_of(name)}
    return {
        "step": checkpoint.step,
        "parameters": sum(map(math.prod, shapes.values())),
        "tokens": _tokens_trained(checkpoint),
        "bytes": sum(file.size for file in manifest.files.values()),
        "saved_at": manifest.saved_at or None,
        "run_id": state.get("run_id"),
        "parent": state.get("parent"),
        "averaged": state.get("averaged"),
        "world_size": state.get("world_size"),
        "optimizer": state.get("optimizer"),
        "optimizer_state": sorted(checkpoint.optimizer_kinds),
        "ema": _ema(checkpoint),
        "tokenizer": manifest.tokenizer,
        "plugins": sorted({each["plugin"]["source"] for each in state.get("registered", []) if each["plugin"]}),
        "missing_files": [name for name in manifest.files if not (checkpoint.path / name).is_file()],
        "tensors": shapes,
        "config": checkpoint.config,
    }


def _ema(checkpoint: Checkpoint) -> Facts | None:
    if (state := checkpoint.state.get("ema")) is None:
        return None
    return {key: checkpoint.config[f"ema_{key}"] for key in ("decay", "half_life")} | {"updates": state["updates"]}


def _tokens_trained(checkpoint: Checkpoint) -> int | None:
    """From the stored batch segments: [first step, first sample, batch size, sequence length]."""
    if (order := checkpoint.state.get("order")) is None:
        return None
    segments = [each for each in order["strides"] if each[0] <= checkpoint.step]
    ends = [*(each[0] for each in segments[1:]), checkpoint.step + 1]
    return sum(
        (end - first) * samples * (length[0] if any(length) else checkpoint.config["seq_length"])
        for (first, _, samples, *length), end in zip(segments, ends, strict=False)
    )


def _save_folder(folder: Path) -> Facts:
    """The newest readable checkpoint, and a line about each."""
    rows, newest = [], None
    for step, path in steps_in(folder).items():
        try:
            newest = _checkpoint(Checkpoint.open(path))
        except CheckpointError as error:
            rows.append({"step": step, "problem": str(error)})
        else:
            problem = f"{newest['missing_files'][0]} is missing" if newest["missing_files"] else None
            rows.append({key: newest[key] for key in ("step", "tokens", "bytes", "saved_at")} | {"problem": problem})
    if newest is None:
        raise CheckpointError(f"no checkpoint in {folder} can be read: {rows[-1]['problem']}")
    others = sorted({*folder.glob("global_step*")} - {*steps_in(folder).values()})
    return {"checkpoints": rows, "set_aside": [path.name for path in others]} | newest


def _token_file(name: str, eod_id: int | None, dtype: str | None) -> Facts:
    documents = open_documents(name, eod_id, dtype)
    lengths, are_known = documents.lengths, documents.has_boundaries
    facts = {
        "documents": len(documents) if are_known else None,
        "tokens": int(lengths.sum(dtype="int64")),
        "dtype": documents.dtype.name,
        "shortest_document": int(lengths.min()) if are_known and len(lengths) else None,
        "longest_document": int(lengths.max()) if are_known and len(lengths) else None,
        "files": list(map(os.fspath, documents.paths)),
        "bytes": sum(path.stat().st_size for path in documents.paths),
    }
    entry = ENTRY_NAME.match(documents.paths[0].name)
    return facts | (_origin(documents.paths[0].with_name(entry[0])) if entry else {})


def _cache_entries(folder: Path) -> list[Facts]:
    sizes: dict[str, int] = defaultdict(int)
    for path in sorted(folder.iterdir()):
        if (entry := ENTRY_NAME.match(path.name)) and path.suffix != ".lock":
            sizes[entry[0]] += sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())
    return [{"name": name, "bytes": size} | _origin(folder / name) for name, size in sizes.items()]


def _origin(stem: Path) -> Facts:
    """All None for an entry of release 0.1, which did not record it."""
    try:
        described = json.loads(description_of(stem).read_bytes())
    except (OSError, ValueError):
        described = {}
    return {key: described.get(key) for key in ("made_by", "working_dir", "source", "tokenizer")}
