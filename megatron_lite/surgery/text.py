"""What `inspect` found, as lines for a person."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from megatron_lite.config.layers.patterns import name_of
from megatron_lite.config.periods import describe_period
from megatron_lite.surgery.inspection import Facts
from megatron_lite.utils.units import format_bytes

Entries = Iterator[tuple[str, object]]


def fact_lines(facts: Facts) -> list[str]:
    entries = {"checkpoint": _checkpoint, "save folder": _save_folder, "token file": _token_file, "cache": _cache}
    lines = [(facts["kind"], facts["path"]), *entries[facts["kind"]](facts)]
    return [f"{label:<12} {text:{',' * isinstance(text, int)}}" for label, text in lines if text is not None]


def _checkpoint(facts: Facts) -> Entries:
    config = facts["config"]
    yield "step", facts["step"]
    yield "tokens", facts["tokens"]
    yield "parameters", facts["parameters"]
    mixers = Counter(map(name_of, config.get("attention_config") or ()))
    layers = ", ".join(f"{count} x {name}" for name, count in mixers.items())
    yield "model", f"{layers}; hidden size {config.get('hidden_size')}, vocabulary {config.get('padded_vocab_size')}"
    yield "tokenizer", (facts["tokenizer"] or {}).get("tokenizer_type", "none")
    yield "plugins", ", ".join(facts["plugins"]) or None
    state = ", ".join(facts["optimizer_state"])
    yield "optimizer", f"{facts['optimizer']} ({state})" if state else "no state is saved"
    if ema := facts["ema"]:
        key = f"ema_decay {ema['decay']}" if ema["decay"] else f"ema_half_life {describe_period(ema['half_life'])}"
        yield "average", f"of the weights over {ema['updates']:,} updates, with {key}; --ema uses it"
    yield "run", facts["run_id"] and f"{facts['run_id']}, at world size {facts['world_size']}"
    if parent := facts["parent"]:
        of_run = f" of run {parent['run_id']}" * bool(parent["run_id"])
        how = "fine-tuned" if parent["finetune"] else "branched"
        yield "parent", f"{how} from step {parent['step']:,}{of_run}, {parent['checkpoint']}"
    for index, source in enumerate(facts["averaged"] or ()):
        which = "the running average in " * source.get("ema", False)
        yield "" if index else "mean of", f"{source['weight']:.3g} x {which}{source['checkpoint']}"
    yield "saved", _time(facts["saved_at"])
    yield "size", format_bytes(facts["bytes"])
    yield "MISSING", ", ".join(facts["missing_files"]) or None


def _save_folder(facts: Facts) -> Entries:
    yield from _checkpoint(facts)
    for index, row in enumerate(facts["checkpoints"]):
        about = row["problem"] or f"{format_bytes(row['bytes']):>8}  {_time(row['saved_at']) or ''}"
        yield "" if index else "steps", f"{row['step']:>9,}  {about}".rstrip()
    yield "set aside", ", ".join(facts["set_aside"]) or None


def _token_file(facts: Facts) -> Entries:
    unknown = "unknown, since the file has no index. Give the end-of-document token with --eod-id"
    yield "documents", unknown if facts["documents"] is None else facts["documents"]
    yield "tokens", facts["tokens"]
    yield "dtype", facts["dtype"]
    if facts["longest_document"] is not None:
        mean = facts["tokens"] / facts["documents"]
        yield "lengths", f"{facts['shortest_document']:,} to {facts['longest_document']:,}, {mean:,.0f} on average"
    yield "size", f"{format_bytes(facts['bytes'])} in {len(facts['files']):,} file(s)"
    yield "source", facts.get("source")
    yield "tokenizer", facts.get("tokenizer")


def _cache(facts: Facts) -> Entries:
    yield "size", format_bytes(facts["bytes"])
    for entry in facts["entries"]:
        if entry["source"]:
            about = f"the tokens of {entry['source']}, by {entry['tokenizer']}"
        elif entry["made_by"]:
            about = f"{entry['made_by']} (in {entry['working_dir']})"
        else:
            about = "its source was not recorded"
        yield format_bytes(entry["bytes"]), f"{entry['name']}: {about}"


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else f"{datetime.fromtimestamp(seconds).astimezone():%Y-%m-%d %H:%M %Z}"
