"""What is minimised, by which optimizer, and what guards the updates."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from megatron_lite.config.conditions import EVALUATES, HOLDS_OUT, OnlyIf
from megatron_lite.config.objectives import LANGUAGE_MODEL, PREFERENCE_DATA, ExampleKind, objective_names
from megatron_lite.config.optimizers import OptimizerChoice
from megatron_lite.config.schedule import Period, parse_period
from megatron_lite.config.section import ONE_OR_MANY, Count, KeyProblem, NonNegative, PositiveOrOff, Section

ParameterKind = Literal["embedding", "head", "matrix", "router", "norm", "bias", "state"]


_DECAYS = OnlyIf(lambda keys: keys.weight_decay, "weight_decay is 0")
_PREDICTS = OnlyIf(lambda keys: keys.train_impl != "rm", "a reward model predicts no tokens")
_HAS_Z_LOSS = OnlyIf(lambda keys: keys.train_impl in (LANGUAGE_MODEL, "rm"), "train_impl is another objective")
_AVERAGES = OnlyIf(lambda keys: keys.keeps_ema, "neither ema_decay nor ema_half_life is set")


class LossConfig(Section):
    train_impl: str = LANGUAGE_MODEL
    """The objective: `normal` is next-token prediction, and `dpo`, `kto` and `rm` learn from preferences. A plugin
    can add others."""

    eod_mask_loss: Annotated[bool, _PREDICTS] = False
    """Leave out of the loss the positions whose input is the end-of-document token."""

    masked_target_ids: Annotated[tuple[Count, ...], ONE_OR_MANY, _PREDICTS] = ()
    """Leave out of the loss the positions whose target is one of these ids."""

    document_masking: bool = False
    """Keep the documents of a packed row apart: attention does not cross a boundary, and Mamba starts afresh there."""

    z_loss: Annotated[NonNegative, _HAS_Z_LOSS] = 0.0
    """Adds this times the squared log-sum-exp of the logits to the objective. It is logged apart, as `train/z_loss`.
    For a reward model, it weighs the squared rewards."""

    @property
    def examples(self) -> ExampleKind | None:
        return PREFERENCE_DATA.get(self.train_impl)

    @property
    def sequences_per_sample(self) -> int:
        return self.examples.sequences if self.examples else 1

    @field_validator("train_impl")
    @classmethod
    def _check_objective(cls, name: str) -> str:
        if name.lower() not in (names := objective_names()):
            raise ValueError(f"there is no such objective. Use {' or '.join(names)}, or load it with --plugin")
        return name.lower()


class OptimizerConfig(Section):
    optimizer: OptimizerChoice | None = None
    """The optimizer. Needed for training."""

    weight_decay: NonNegative = 0.1
    """Decoupled weight decay: a step multiplies a weight by 1 - learning rate x this."""

    no_weight_decay: Annotated[tuple[ParameterKind, ...], ONE_OR_MANY, _DECAYS] = ("norm", "bias", "state")
    """The roles of parameter that do not decay. `state` is Mamba's `A_log` and `D`; a tied head counts as
    `embedding`, and a convolution as `matrix`. `[]` decays everything."""

    gradient_clipping: NonNegative = 1.0
    """Scale the gradient down to this global norm. 0 turns clipping off."""

    kahan_summation: bool = False
    """With `pure_bf16` and Adam, carry the rounding error of each update and weight decay into the next step."""

    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a running average of the weights, in which each update multiplies the share of the earlier ones by this."""

    ema_half_life: Period | None = None
    """In place of `ema_decay`: the steps, or an amount such as `1e9 tokens` or `2%`, over which that share halves."""

    validate_ema: Annotated[bool, _AVERAGES, EVALUATES, HOLDS_OUT] = True
    """Repeat each validation and the test with the average, as `validation_ema/lm_loss` and so on."""

    @property
    def keeps_ema(self) -> bool:
        return self.ema_decay is not None or self.ema_half_life is not None

    @field_validator("ema_half_life", mode="before")
    @classmethod
    def _check_it_is_no_decay(cls, half_life: Any) -> Any:
        if isinstance(half_life, float) and 0 < half_life < 1:
            raise ValueError(f"for a decay per update, set ema_decay: {half_life}. A share of the run is written as 2%")
        return half_life

    @model_validator(mode="after")
    def _check_one_decay(self) -> Self:
        if self.ema_half_life is not None and self.ema_decay is not None:
            raise KeyProblem("both set the running average's decay; keep one", "ema_decay", "ema_half_life")
        if self.ema_half_life is not None and not parse_period(self.ema_half_life)[0]:
            raise KeyProblem("it must be above 0; to keep no average, remove it", "ema_half_life")
        return self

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
