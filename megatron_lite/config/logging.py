"""What is recorded about a run, and where."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.objectives import FOR_A_LANGUAGE_MODEL
from megatron_lite.config.section import Count, FilePath, KeyProblem, NonNegative, Positive, PositiveOrOff, Section
from megatron_lite.utils.redaction import holds_credential

_USES_WANDB = OnlyIf(lambda keys: keys.use_wandb, "use_wandb is off")
_PROFILES = OnlyIf(lambda keys: keys.profile or keys.memory_profiling, "profile and memory_profiling are off")


class LoggingConfig(Section):
    log_dir: FilePath = "logs/run"
    """The folder of `metrics.jsonl` and `run.json`. By default `logs/<first config's name>`, or one beside it if
    another run needs that. A folder that is given is refused while another job logs there."""

    log_interval: Positive = 100
    """Steps between lines on stderr. `metrics.jsonl` gets every step."""

    tensorboard_dir: FilePath | None = None
    """Also write the metrics to this folder for TensorBoard."""

    use_wandb: bool = False
    """Also send the metrics to Weights & Biases. Without a key or a network they are kept for `wandb sync`."""

    wandb_project: Annotated[str, _USES_WANDB] = "neox"
    """The W&B project."""

    wandb_team: Annotated[str | None, _USES_WANDB] = None
    """The W&B team."""

    wandb_group: Annotated[str | None, _USES_WANDB] = None
    """The W&B group."""

    wandb_run_name: Annotated[str | None, _USES_WANDB] = None
    """The name of the W&B run."""

    wandb_host: Annotated[str | None, _USES_WANDB] = None
    """The address of the W&B server. By default W&B chooses: `$WANDB_BASE_URL`, or that of `wandb login --host`."""

    wall_clock_breakdown: bool = False
    """Log the seconds of each part of a step as `timers/*`."""

    peak_theoretical_tflops: Annotated[float, Field(gt=0)] | None = None
    """One device's peak, for MFU and HFU. Common GPUs are known by name."""

    log_logit_mean: Annotated[bool, FOR_A_LANGUAGE_MODEL] = False
    """Log the mean logit as `train/logit_mean`."""

    log_param_norm: bool = False
    """Log each parameter's norm at every step, as `parameter_norms/<name>`."""

    log_grad_norm: bool = False
    """Log the norm of each parameter's gradient before clipping, as `gradient_norms/<name>`."""

    log_grad_pct_zeros: bool = False
    """Log the percentage of zeros in each parameter's gradient, as `pct_grad_zeros/<name>`."""

    log_optimizer_states: bool = False
    """Log the norms of the optimizer's state for each parameter, as `optimizer_state_norms/<kind>_<name>`."""

    probe_interval: PositiveOrOff = None
    """Every so many steps, write statistics and histograms of all weights, gradients and layer outputs to
    `log_dir/probes`."""

    profile: bool = False
    """Write a trace of the steps from `profile_step_start` to `profile_step_stop` to `log_dir/profile`."""

    memory_profiling: bool = False
    """Record every allocation of those steps, and write a snapshot."""

    profile_step_start: Annotated[Count, _PROFILES] = 10
    """The first step that is profiled."""

    profile_step_stop: Annotated[Positive, _PROFILES] = 12
    """The last step that is profiled."""

    memory_profiling_path: Annotated[
        FilePath | None, OnlyIf(lambda keys: keys.memory_profiling, "memory_profiling is off")
    ] = None
    """The folder of the memory snapshots. By default `log_dir/profile`."""

    stage_name: Annotated[str, Field(min_length=1)] = "main"
    """What `run.json` calls this part of the run. Resuming under another name begins a new stage."""

    track_energy: bool = False
    """Record energy and CO2 in `run.json`, with CodeCarbon and without the network. It needs the `energy` extra."""

    carbon_intensity: NonNegative | str | None = None
    """Grams of CO2 per kWh, or a country's three-letter ISO code. By default the world's average."""

    @field_validator("carbon_intensity", mode="before")
    @classmethod
    def _check_intensity(cls, value: Any) -> Any:
        if isinstance(value, str) and not re.fullmatch(r"[A-Za-z]{3}|None", value):
            if not re.fullmatch(r"[0-9]+\.?[0-9]*", value):
                raise ValueError("give grams per kWh, or a three-letter country code such as FRA")
            return float(value)
        return value

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if (self.profile or self.memory_profiling) and self.profile_step_start > self.profile_step_stop:
            raise KeyProblem("the first step lies after the last", "profile_step_start", "profile_step_stop")
        if self.carbon_intensity is not None and not self.track_energy:
            raise KeyProblem("it needs track_energy: true", "carbon_intensity")
        return self

    @field_validator("wandb_host")
    @classmethod
    def _refuse_credentials(cls, host: str | None) -> str | None:
        if holds_credential(host):
            raise ValueError("this seems to hold a credential, and configs get shared; use $WANDB_API_KEY instead")
        return host
