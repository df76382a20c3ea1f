"""`run.json`: what a run is and what has happened to it, kept current and carried over every resume."""

import time
from pathlib import Path
from typing import Any

import torch

from megatron_lite.config.stored import storable_config
from megatron_lite.monitoring.facts import RunFacts
from megatron_lite.monitoring.log_folder import read_record
from megatron_lite.monitoring.machine import describe_hardware, describe_versions
from megatron_lite.monitoring.record_format import RECORD_FILE, Energy, Event, Record, RunStage
from megatron_lite.utils.files import write_text_atomically
from megatron_lite.utils.notices import notices_so_far
from megatron_lite.utils.redaction import redact_data


class RunRecord:
    def __init__(self, folder: Path, facts: RunFacts, device: torch.device, nodes: int) -> None:
        self._path = folder / RECORD_FILE
        earlier = read_record(folder)
        record = self._record = earlier or Record(version=1, run_id=facts.run_id, parent=facts.parent)
        record.total_steps, record.parameters, record.summary = (
            facts.total_steps,
            facts.parameters,
            redact_data(facts.summary),
        )
        record.versions, record.config = describe_versions(), storable_config(facts.args.resolved())

        name = facts.args.logging.stage_name
        stage = record.stages.pop(name, None) or RunStage(first_step=facts.step, step=facts.step)
        changes = {"resume_count": stage.resume_count + (earlier is not None), "step": facts.step}
        sections = _sections(facts) | {"hardware": describe_hardware(device, nodes)}
        self._before = stage
        self._stage = record.stages[name] = stage.model_copy(update=changes | sections)
        self.add_event("started" if facts.is_new else "resumed", step=facts.step, stage=name)

    def add_event(self, event: str, **details: Any) -> None:
        self._record.events.append(Event(**{"event": event, "time": time.time()} | redact_data(details)))

    def write(self, status: str, step: int, seconds: float, energy: Energy | None) -> None:
        """`seconds` and `energy` count from this start of the run."""
        record, stages = self._record, self._record.stages.values()
        self._stage.step, self._stage.duration_seconds = step, self._before.duration_seconds + seconds
        self._stage.energy = _total([self._before.energy, energy])
        record.status, record.step = status, step
        record.resume_count = sum(stage.resume_count for stage in stages)
        record.duration_seconds = sum(stage.duration_seconds for stage in stages)
        record.energy = _total([stage.energy for stage in stages])
        record.events.sort(key=lambda event: event.time)  # those of background saves arrive late
        record.notes = list(dict.fromkeys([*record.notes, *notices_so_far()]))
        write_text_atomically(self._path, record.model_dump_json(indent=1) + "\n")


def _total(energies: list[Energy | None]) -> Energy | None:
    return sum(filter(None, energies), Energy()) if any(energies) else None


def _sections(facts: RunFacts) -> dict[str, Any]:
    args, sizes = facts.args, facts.sizes
    return {
        "dataset": redact_data(facts.dataset),
        "batch": {
            "micro": sizes.micro,
            "accumulation": sizes.accumulation,
            "replicas": sizes.dp_size,
            "seq_length": sizes.seq_length,
            "samples_per_step": sizes.samples,
            "tokens_per_step": sizes.tokens,
        },
        "model": {"parameters": facts.parameters, "precision": str(facts.dtype).removeprefix("torch.")}
        | {"flops_per_token": facts.flops_at(sizes.seq_length).model}
        | args.model.model_dump(mode="json"),
        "optimizer": args.optimization.model_dump(mode="json") | args.schedule.model_dump(mode="json"),
    }
