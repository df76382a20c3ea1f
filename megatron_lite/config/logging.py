"""What is recorded about a run, and where."""

import re
from typing import Annotated

from pydantic import Field, field_validator

from megatron_lite.config.section import FilePath, Positive, Section


class LoggingConfig(Section):
    log_dir: FilePath = "logs/run"
    """The folder of `metrics.jsonl` and `run.json`. By default `logs/<first config's name>`."""

    log_interval: Positive = 100
    """Steps between lines on stderr. `metrics.jsonl` gets every step."""

    tensorboard_dir: FilePath | None = None
    """Also write the metrics to this folder for TensorBoard."""

    use_wandb: bool = False
    """Also send the metrics to Weights & Biases. Without a key or a network they are kept for `wandb sync`."""

    wandb_project: str = "neox"
    """The W&B project."""

    wandb_team: str | None = None
    """The W&B team."""

    wandb_group: str | None = None
    """The W&B group."""

    wandb_run_name: str | None = None
    """The name of the W&B run."""

    wandb_host: str | None = None
    """The address of the W&B server."""

    wall_clock_breakdown: bool = False
    """Log the seconds of each part of a step as `timers/*`."""

    peak_theoretical_tflops: Annotated[float, Field(gt=0)] | None = None
    """One device's peak, for MFU and HFU. Common GPUs are known by name."""

    log_logit_mean: bool = False
    """Log the mean logit as `train/logit_mean`."""

    @field_validator("wandb_host")
    @classmethod
    def _refuse_credentials(cls, host: str | None) -> str | None:
        if host and re.search(r"[@?]", host):
            raise ValueError("this seems to hold a credential, and configs are stored; use $WANDB_API_KEY instead")
        return host
