"""What is minimised, by which optimizer, and what guards the updates."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.section import ONE_OR_MANY, Count, KeyProblem, NonNegative, PositiveOrOff, Section

Momentum = Annotated[float, Field(ge=0, lt=1)]
ParameterKind = Literal["embedding", "head", "matrix", "norm", "bias", "state"]

_ADAM_NAMES = ("adam", "adamw", "cpu_adam", "cpu_torch_adam")


_DECAYS = OnlyIf(lambda keys: keys.weight_decay, "weight_decay is 0")


class LossConfig(Section):
    eod_mask_loss: bool = False
    """Leave out of the loss the positions whose input is the end-of-document token."""

    masked_target_ids: Annotated[tuple[Count, ...], ONE_OR_MANY] = ()
    """Leave out of the loss the positions whose target is one of these ids."""

    document_masking: bool = False
    """Keep the documents of a packed row apart: attention does not cross a boundary, and Mamba starts afresh there."""

    z_loss: NonNegative = 0.0
    """Adds this times the squared log-sum-exp of the logits to the objective. It is logged apart, as `train/z_loss`."""


class OptimizerParameters(Section):
    lr: NonNegative = 1e-3
    """The peak learning rate."""

    betas: tuple[Momentum, Momentum] | None = None
    """Adam's or Lion's decay rates. By default (0.9, 0.999) and (0.9, 0.99)."""

    eps: Annotated[float, Field(gt=0)] | None = None
    """Added to Adam's denominator. By default 1e-8."""

    momentum: Momentum | None = None
    """SGD's momentum. By default none."""

    @model_validator(mode="before")
    @classmethod
    def _point_to_weight_decay(cls, given: Any) -> Any:
        if isinstance(given, dict) and "weight_decay" in given:
            raise ValueError("weight_decay belongs at the top level of the config; move it there")
        return given


class OptimizerChoice(Section):
    type: Literal["adam", "adamw", "cpu_adam", "cpu_torch_adam", "lion", "sgd"] = "adam"
    """The four Adams are all AdamW. Where it runs is set by `zero_optimization.offload_optimizer`."""

    params: OptimizerParameters = OptimizerParameters()
    """The optimizer's own settings."""

    @property
    def family(self) -> str:
        return "adam" if self.type in _ADAM_NAMES else self.type

    @model_validator(mode="after")
    def _check_parameters_apply(self) -> Self:
        unread = {"adam": ["momentum"], "lion": ["eps", "momentum"], "sgd": ["betas", "eps"]}[self.family]
        if given := [name for name in unread if getattr(self.params, name) is not None]:
            raise ValueError(f"{self.type} has no params.{given[0]}; remove it")
        return self


class OptimizerConfig(Section):
    optimizer: OptimizerChoice | None = None
    """The optimizer. Needed for training."""

    weight_decay: NonNegative = 0.1
    """Decoupled weight decay: a step multiplies a weight by 1 - learning rate x this."""

    no_weight_decay: Annotated[tuple[ParameterKind, ...], ONE_OR_MANY, _DECAYS] = ("norm", "bias", "state")
    """The kinds of parameter that do not decay. `state` is Mamba's `A_log` and `D`; a tied head counts as
    `embedding`. `[]` decays everything."""

    gradient_clipping: NonNegative = 1.0
    """Scale the gradient down to this global norm. 0 turns clipping off."""

    kahan_summation: bool = False
    """With `pure_bf16` and Adam, carry the rounding error of each update and weight decay into the next step."""

    @property
    def choice(self) -> OptimizerChoice:
        assert self.optimizer is not None, "check_trainable() comes first"
        return self.optimizer


class GuardConfig(Section):
    skip_spikes: bool = False
    """Skip the update of a step that is a spike, or whose loss or gradient is not finite. The run stops if that
    lasts."""

    rollback_after_spikes: PositiveOrOff = None
    """After this many spikes in a row, go back to the newest checkpoint from before them, and pass over their
    batches. It implies `skip_spikes`."""

    spike_threshold: Annotated[float, Field(gt=0)] = 6.0
    """A step is a spike when its loss or gradient norm lies this many standard deviations above the recent mean."""

    spike_window: Annotated[int, Field(ge=4)] = 128
    """How many good steps make up that mean. Steps are judged once half as many have been seen."""

    max_rollbacks: Annotated[
        Count, OnlyIf(lambda keys: keys.rollback_after_spikes, "rollback_after_spikes is not set")
    ] = 3
    """Stop the run instead of rolling back more often than this."""

    @property
    def skips(self) -> bool:
        return self.skip_spikes or self.rollback_after_spikes is not None

    @model_validator(mode="after")
    def _check_a_guard_is_on(self) -> Self:
        tuned = [key for key in ("spike_threshold", "spike_window") if getattr(self, key) != self.default_of(key)]
        if tuned and not self.skips:
            raise KeyProblem("no guard is on; set skip_spikes or rollback_after_spikes", *tuned)
        return self
