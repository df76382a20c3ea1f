"""A plan as lines for a person. The time and the memory come first."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from megatron_lite.utils.units import format_bytes, format_duration

SHOWN_LAYOUTS = 5
SHOWN_SAVINGS = 4

_LAYOUT = (
    "TP {tensor}, PP {pipeline}, {cp}DP {data}{ep}, ZeRO {zero}, "
    "micro-batch {micro_batch} x {accumulation} accumulated, activation checkpointing: {recomputation}"
)
_STEP_SIZE = "{batch_size:,} x {seq_length:,} tokens from step {from_step:,}"
_ROW = "{tensor:>3} {pipeline:>3} {data:>5} {zero:>4} {micro_batch:>11}  {recomputation:<13} {memory:>8} {step:>8}"
_HEADINGS = " TP  PP    DP ZeRO micro-batch  checkpointing   memory     step"

Entries = Iterator[tuple[str, str]]


def plan_lines(plan: dict[str, Any]) -> list[str]:
    paragraphs = [
        [f"{label:<16} {text}" for label, text in entries(plan)] for entries in (_answer, _matches, _details)
    ] + [list(_ranking(plan))]
    return [line for lines in paragraphs if lines for line in (*lines, "")][:-1]


def _answer(plan: dict[str, Any]) -> Entries:
    tokens, steps, time = plan["tokens_per_step"], plan["steps"], plan["time"]
    active = f", of which {plan['active_parameters']:,} are active" * (plan["active_parameters"] < plan["parameters"])
    yield "parameters", f"{plan['parameters']:,}{active}"
    yield "layers", " + ".join(f"{count} {name}" for name, count in plan["layers"].items())
    hint = "" if time or plan["usable_memory_bytes"] else ". Name a GPU with --gpu for estimated times and layouts"
    yield "device", f"{plan['world_size']:,} x {plan['device']} in {plan['precision']}{hint}"
    if not tokens:
        yield "memory", "unknown without seq_length and a batch size"
        return
    yield "tokens per step", f"{'up to ' * bool(plan['step_sizes'])}{tokens:,} at world size {plan['world_size']}"
    if steps:
        dropped = f"; the curriculum drops {plan['dropped_tokens']:,} more" * bool(plan["dropped_tokens"])
        yield "steps", f"{steps:,}, for {plan['tokens']:,} tokens and {plan['flops']:.3g} FLOPs{dropped}"
    if sizes := plan["step_sizes"]:
        first, last = (_STEP_SIZE.format_map(each) for each in (sizes[0], sizes[-1]))
        between = f", {len(sizes) - 2:,} more size(s)" * (len(sizes) > 2)
        yield "step sizes", first + between + f", {last}" * (len(sizes) > 1)
    if time:
        if seconds := time["run_seconds"]:
            hours = f", {seconds * plan['world_size'] / 3600:,.0f} GPU hours" * (plan["device"] != "cpu")
            yield "time of the run", f"an estimated {format_duration(seconds)}{hours}"
        speed = f"{time['tokens_per_sec_per_gpu']:,.0f} tokens/s per rank"
        utilization = f", MFU {mfu:.0f}%" if (mfu := time["model_flops_utilization"]) else ""
        yield "time per step", f"an estimated {time['step_seconds']:.3g} s, {speed}{utilization}"

    if not plan["memory"]:
        return
    usable = plan["usable_memory_bytes"]
    verdict = f", which {'fits' if plan['fits'] else 'DOES NOT FIT'} in {format_bytes(usable)}" if usable else ""
    yield "memory per rank", f"{format_bytes(plan['peak_memory_bytes'])}{verdict}"
    if plan["fits"] is False:
        yield "to make it fit", remedy_in_words(plan["keys_that_fit"])
    for index, saving in enumerate(plan["memory_savings"][:SHOWN_SAVINGS]):
        cost = f" and {saving['step_seconds']:.3g} s a step" if time else ""
        text = f"{format_bytes(saving['peak_memory_bytes'])}{cost} with {_flags(saving['keys'])}"
        yield "" if index else "to save memory", text


def _matches(plan: dict[str, Any]) -> Entries:
    for match in plan["matches"]:
        quantity, dimension = match["matches"], "width" if match["varies"] == "hidden_size" else "depth"
        sizes = {
            "parameters": f"{match['parameters']:,} parameters",
            "flops_per_token": f"{match['flops_per_token']:.3g} FLOPs per token",
        }
        matched, error = sizes.pop(quantity), match[quantity] / match["target"] - 1
        yield f"nearest {dimension}", f"{matched} ({error:+.1%}) and {sizes.popitem()[1]}, with"
        yield "", _flags(match["keys"]) or "the config as it is"


def _details(plan: dict[str, Any]) -> Entries:
    flops = plan["flops_per_token"]
    repeated = f", or {flops['hardware']:.3g} with activation checkpointing" * (flops["hardware"] > flops["model"])
    yield "FLOPs per token", f"{flops['model']:.3g}{repeated}"
    yield "checkpoint", format_bytes(plan["checkpoint_bytes"])
    if not (memory := plan["memory"]):
        return
    cp, ep = plan["layout"]["context"], plan["layout"]["expert"]
    yield "layout", _LAYOUT.format(**plan["layout"], cp=f"CP {cp}, " * (cp > 1), ep=f" with EP {ep}" * (ep > 1))
    stage = f" of pipeline stage {memory['pipeline_stage']}" * (plan["layout"]["pipeline"] > 1)
    kinds = sizes_in_words(memory["bytes"] | {"besides, on the host": memory["offloaded_bytes"]})
    yield "peak memory", f"at {memory['moment']}{stage}: {kinds}"
    yield "sent per step", sizes_in_words(plan["sent_bytes_per_step"]) or "nothing"
    if time := plan["time"]:
        for label, parts in (("a step's parts", time["parts"]), ("its compute", time["compute_seconds"])):
            yield (
                label,
                ", ".join(f"{name.replace('pipeline_', 'pipeline ')} {s:.3g} s" for name, s in parts.items() if s),
            )
        for index, assumption in enumerate(time["assumptions"]):
            yield "" if index else "assuming", assumption


def sizes_in_words(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size)


def remedy_in_words(keys: dict[str, Any] | None) -> str:
    if keys is None:
        return "no micro-batch fits, even with activation checkpointing, so the model must be divided further"
    checkpointing = " with full activation checkpointing" * any(key.startswith("checkpoint_") for key in keys)
    micro = keys["train_micro_batch_size_per_gpu"]
    return f"a micro-batch of {micro}{checkpointing} fits, and this keeps the global batch: {_flags(keys)}"


def _flags(keys: dict[str, Any]) -> str:
    return " ".join(f"--set {shlex.quote(f'{key}={json.dumps(value)}')}" for key, value in keys.items())


def _ranking(plan: dict[str, Any]) -> Iterator[str]:
    if (layouts := plan["layouts"]) is None:
        return
    if not layouts:
        yield (
            "No layout fits. Raise --world-size, offload the optimizer (--set zero_optimization.cpu_offload=true), "
            "or if activations are much of the peak, shorten seq_length."
        )
        return
    usable = format_bytes(plan["usable_memory_bytes"])
    yield f"The fastest of the {len(layouts)} layouts that fit in {usable}, with their estimated times:"
    has_experts = plan["active_parameters"] < plan["parameters"]
    has_context = any(each["context"] > 1 for each in layouts[:SHOWN_LAYOUTS])
    yield " EP " * has_experts + " CP " * has_context + _HEADINGS
    for each in layouts[:SHOWN_LAYOUTS]:
        row = _ROW.format(**each, memory=format_bytes(each["peak_memory_bytes"]), step=f"{each['step_seconds']:.3g} s")
        yield f"{each['expert']:>3} " * has_experts + f"{each['context']:>3} " * has_context + row
    yield f"For the first: {_flags(layouts[0]['keys'])}"
