"""The speeds that the project aims for, beside those that were measured."""

from collections.abc import Iterator
from typing import Any

from benchmarks.gpu.runner import Job

RATES = {
    "mamba-160m": ("H100", 200_000),
    "pythia-1b": ("H100", 75_000),
    "recipes/llama-670m": ("H200", 105_000),
    "recipes/lingua-1b": ("H100", 45_000),
}
"""Tokens per second on one such card."""


def compare_with_aims(jobs: list[Job], card: str) -> Iterator[dict[str, Any]]:
    """`met` is None where a figure is missing, or the card is another."""

    def rates(stage: str, model: str) -> dict[str, float]:
        passed = (job for job in jobs if (job.stage, job.subject, job.status) == (stage, model, "passed"))
        return {job.variant: job.result["tokens_per_second"] for job in passed}

    def row(model: str, aim: str, wanted: float | None, applies: bool) -> dict[str, Any]:
        measured = rates("speed", model).get("")
        met = measured >= wanted if applies and measured and wanted else None
        return {"model": model, "aim": aim, "wanted": wanted, "measured": measured, "met": met}

    for model, (name, rate) in RATES.items():
        yield row(model, f"on an {name}", rate, name in card.split())
    yield row("mamba-160m", "ahead of mamba-ssm", rates("peers", "mamba-160m").get("mamba-ssm"), bool(card))
    peers = rates("peers", "mamba2-130m")
    fastest = max(peers, key=peers.__getitem__, default="")
    yield row("mamba2-130m", f"level with the fastest peer ({fastest or 'none ran'})", peers.get(fastest), bool(card))
