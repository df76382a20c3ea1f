"""The stored form of `run.json`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

RECORD_FILE = "run.json"


class Energy(BaseModel):
    kwh: float = 0.0
    estimated_kwh: float = 0.0
    """The part that no meter has measured."""
    co2_kg: float = 0.0
    """Always an estimate: the energy times the grid's carbon intensity."""
    tracked_seconds: float = 0.0
    notes: list[str] = Field(default_factory=list)
    """What is estimated, and how."""

    def __add__(self, other: "Energy | None") -> "Energy":
        if other is None:
            return self
        sums = {name: value + getattr(other, name) for name, value in self}
        return Energy(**sums | {"notes": list(dict.fromkeys(sums["notes"]))})


class Event(BaseModel):
    model_config = ConfigDict(extra="allow")

    event: str
    time: float
    step: int | None = None


class Parent(BaseModel):
    """The checkpoint from which a branch or a fine-tune began."""

    run_id: str | None
    """None for an imported model."""
    checkpoint: str
    step: int
    finetune: bool
    """If so the run counts its steps from 0; a branch counts on from `step`."""


class RunStage(BaseModel):
    """The starts of a run that share a `stage_name`. The sections describe the latest of them."""

    first_step: int
    step: int
    resume_count: int = 0
    duration_seconds: float = 0.0
    energy: Energy | None = None
    hardware: dict[str, Any] = Field(default_factory=dict)
    dataset: dict[str, Any] = Field(default_factory=dict)
    batch: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)
    optimizer: dict[str, Any] = Field(default_factory=dict)


class Record(BaseModel):
    """Counts, durations and energy are sums over the stages."""

    version: Literal[1]
    run_id: str
    parent: Parent | None = None
    status: str = "running"
    step: int = 0
    total_steps: int = 0
    resume_count: int = 0
    duration_seconds: float = 0.0
    energy: Energy | None = None
    parameters: int = 0
    summary: dict[str, str] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)
    stages: dict[str, RunStage] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    events: list[Event] = Field(default_factory=list)
    config: dict[str, Any] = Field(default_factory=dict)
