"""A plan as lines for a person."""

import json
from collections.abc import Iterator
from typing import Any

from megatron_lite.utils.units import format_bytes, format_duration

SHOWN_LAYOUTS = 8

_LAYOUT = (
    "tensor {tensor}, pipeline {pipeline}, data {data}, ZeRO {zero}, "
    "{micro_batch} samples x {accumulation} accumulated, recomputation: {recomputation}"
)
_ROW = "{tensor:>6} {pipeline:>8} {data:>5} {zero:>4} {micro_batch:>11}  {recomputation:<13} {memory:>8} {step:>8}"


def plan_lines(plan: dict[str, Any]) -> list[str]:
    return [f"{label:<16} {text}" for label, text in _entries(plan)] + list(_ranking(plan))


def _entries(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    flops, tokens, steps = plan["flops_per_token"], plan["tokens_per_step"], plan["steps"]
    yield "parameters", f"{plan['parameters']:,}"
    if tokens:
        yield "tokens per step", f"{tokens:,} at world size {plan['world_size']}"
    if steps:
        yield "steps", f"{steps:,}, for {steps * tokens:,} tokens and {steps * tokens * flops['model']:.3g} FLOPs"
    repeated = f", or {flops['hardware']:.3g} with recomputation" * (flops["hardware"] > flops["model"])
    yield "FLOPs per token", f"{flops['model']:.3g}{repeated}"
    yield "checkpoint", format_bytes(plan["checkpoint_bytes"])
    hint = "" if plan["time"] else ". Name a GPU with --gpu for estimated times and layouts"
    yield "device", f"{plan['world_size']:,} x {plan['device']} in {plan['precision']}{hint}"
    if not tokens:
        yield "memory", "unknown without seq_length and a batch size"
        return

    memory, peak, usable = plan["memory"], plan["peak_memory_bytes"], plan["usable_memory_bytes"]
    yield "layout", _LAYOUT.format(**plan["layout"])
    stage = f" of stage {memory['pipeline_stage']}" * (plan["layout"]["pipeline"] > 1)
    verdict = f", which {'fits' if plan['fits'] else 'DOES NOT FIT'} in {format_bytes(usable)}" if usable else ""
    yield "memory per rank", f"{format_bytes(peak)} at {memory['moment']}{stage}{verdict}"
    yield "", sizes_in_words(memory["bytes"] | {"besides, on the host": memory["offloaded_bytes"]})
    if plan["fits"] is False:
        yield "to make it fit", remedy_in_words(plan["keys_that_fit"])
    yield "sent per step", sizes_in_words(plan["sent_bytes_per_step"]) or "nothing"
    if time := plan["time"]:
        parts = ", ".join(f"{name.replace('_', ' ')} {each:.3g} s" for name, each in time["parts"].items() if each)
        utilization = f"MFU {time['model_flops_utilization']:.0f}%"
        yield "time per step", f"an estimated {time['step_seconds']:.3g} s ({parts}), {utilization}"
        if seconds := time["run_seconds"]:
            hours = seconds * plan["world_size"] / 3600
            yield "time of the run", f"an estimated {format_duration(seconds)}, {hours:,.0f} GPU hours"
        for index, assumption in enumerate(time["assumptions"]):
            yield "" if index else "assuming", assumption


def sizes_in_words(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size)


def remedy_in_words(keys: dict[str, Any] | None) -> str:
    if keys is None:
        return "no micro-batch fits, even with recomputation, so the model must be divided further"
    recomputing = " with full recomputation" * any(key.startswith("checkpoint_") for key in keys)
    micro = keys["train_micro_batch_size_per_gpu"]
    return f"a micro-batch of {micro}{recomputing} fits, and this keeps the global batch: {_flags(keys)}"


def _flags(keys: dict[str, Any]) -> str:
    return " ".join(f"--set {key}={json.dumps(value)}" for key, value in keys.items())


def _ranking(plan: dict[str, Any]) -> Iterator[str]:
    if (layouts := plan["layouts"]) is None:
        return
    yield ""
    if not layouts:
        yield (
            "No layout fits. Raise --world-size, offload the optimizer (--set zero_optimization.cpu_offload=true), "
            "or if activations are much of the peak, shorten seq_length."
        )
        return
    usable = format_bytes(plan["usable_memory_bytes"])
    yield f"The fastest of the {len(layouts)} layouts that fit in {usable}, with their estimated times:"
    headings = {key: key.replace("_", "-") for key in (*layouts[0], "memory", "step")}
    yield _ROW.format(**headings | {"zero": "ZeRO"})
    for each in layouts[:SHOWN_LAYOUTS]:
        yield _ROW.format(**each, memory=format_bytes(each["peak_memory_bytes"]), step=f"{each['step_seconds']:.3g} s")
    yield f"For the first: {_flags(layouts[0]['keys'])}"
