"""Number formats, and the kernels that work on them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.section import ONE_OR_MANY, KeyProblem, NonNegative, Positive, Section

Precision = Literal["fp32", "fp16", "bfloat16"]

FLOAT8_ALIGNMENT = 16
"""Each side of a float8 matmul is a multiple of this."""

_IN_16_BITS = OnlyIf(lambda keys: keys.format != "fp32", "the precision is fp32")
_SCALES = OnlyIf(lambda keys: keys.section is keys.fp16 and keys.format == "fp16", "only fp16 training scales the loss")
_IS_DYNAMIC = OnlyIf(lambda keys: not keys.loss_scale, "loss_scale is fixed")


def _spell_out(value: Any) -> Any:
    spellings = {"bf16": "bfloat16", "float16": "fp16", "float32": "fp32"}
    return spellings.get(value.lower(), value) if isinstance(value, str) else value


class HalfPrecision(Section):
    enabled: bool | None = None
    """Train in this format. The same as setting `precision`."""

    loss_scale: Annotated[NonNegative, _SCALES] = 0
    """A fixed loss scale, or 0 for a dynamic one. Like the next four it concerns fp16 only."""

    initial_scale_power: Annotated[int, Field(ge=0, le=100), _SCALES, _IS_DYNAMIC] = 16
    """A dynamic scale starts at 2 to this power."""

    loss_scale_window: Annotated[Positive, _SCALES, _IS_DYNAMIC] = 1000
    """It doubles after this many steps without an overflow."""

    hysteresis: Annotated[Positive, _SCALES, _IS_DYNAMIC] = 2
    """It halves from this overflow on, counted since it last doubled."""

    min_loss_scale: Annotated[float, Field(gt=0), _SCALES, _IS_DYNAMIC] = 1
    """An overflow at this scale ends the run."""

    @model_validator(mode="before")
    @classmethod
    def _drop_labels(cls, given: Any) -> Any:
        """GPT-NeoX's configs restate the format in keys that nothing reads."""
        if not isinstance(given, dict):
            return given
        is_on = given.get("enabled") is not False
        if is_on and str(given.get("type")).lower() in ("bfloat16", "bf16") and "bf16" not in given:
            raise ValueError(
                "`type: bfloat16` is ambiguous: under fp16, GPT-NeoX ignores it and trains in fp16. "
                "Remove it to train in fp16 as GPT-NeoX does, or replace the whole block by `precision: bfloat16`"
            )
        return {key: value for key, value in given.items() if key not in ("fp16", "bf16", "type", "auto_cast")}


class DataTypes(Section):
    grad_accum_dtype: Annotated[Precision | None, BeforeValidator(_spell_out), _IN_16_BITS] = None
    """The dtype in which gradients are accumulated over micro-batches. By default that of the model."""


class PrecisionConfig(Section):
    precision: Annotated[Precision | None, BeforeValidator(_spell_out)] = None
    """The dtype of the model. With 16 bits the optimizer keeps fp32 master weights. By default fp32."""

    fp16: HalfPrecision = HalfPrecision()
    """fp16 and its loss scaling."""

    bf16: HalfPrecision = HalfPrecision()
    """bfloat16. It takes the keys of `fp16`, but needs no loss scaling."""

    pure_bf16: bool = False
    """With bfloat16, keep no fp32 master weights: the optimizer's weights and moments are bf16 too."""

    force_precision: Annotated[bool, _IN_16_BITS] = False
    """Keep 16 bits on a CPU, where they are many times slower than fp32."""

    fp32_allreduce: Annotated[bool, _IN_16_BITS] = False
    """Reduce gradients across the data-parallel ranks in fp32."""

    data_types: DataTypes = DataTypes()
    """Passed on to DeepSpeed."""

    allow_tf32: bool = False
    """Let a GPU round the inputs of fp32 matmuls to TF32."""

    float8_recipe: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None = None
    """Run the decoder's linear layers in float8, with one scale for each tensor or for each row.
    `rowwise_with_gw_hp` keeps the weights' gradients out of float8. It needs the `float8` extra."""

    float8_filter: Annotated[Annotated[tuple[str, ...], Field(min_length=1)] | None, ONE_OR_MANY] = None
    """Patterns, such as `*.mlp.*`, of the layers that use float8. By default all that can."""

    float8_emulate: bool = False
    """Round to float8, but multiply in fp32. It runs on any device, and is slower than no float8."""

    @property
    def format(self) -> Precision:
        return self.precision or ("fp16" if self.fp16.enabled else "bfloat16" if self.bf16.enabled else "fp32")

    @model_validator(mode="after")
    def _check_one_format(self) -> Self:
        for key, name in (("fp16", "fp16"), ("bf16", "bfloat16")):
            block = getattr(self, key)
            if block.enabled and self.format != name:
                raise KeyProblem(
                    f"{key}.enabled contradicts the format {self.format}; keep one, or set {key}.enabled to false",
                    key,
                    "precision" if self.precision else "fp16",
                )
            if block.enabled is None and block != HalfPrecision() and self.precision is None:
                raise KeyProblem(f"{key} needs `enabled: true` or `enabled: false`", key)
        if self.data_types.grad_accum_dtype not in (None, "fp32", self.format):
            raise KeyProblem(f"grad_accum_dtype must be fp32 or the model's format, {self.format}", "data_types")
        if self.pure_bf16 and (self.format != "bfloat16" or self.data_types.grad_accum_dtype == "fp32"):
            raise KeyProblem("it needs precision: bfloat16, and gradients added up in that", "pure_bf16", "data_types")
        if self.float8_recipe is None and (self.float8_filter or self.float8_emulate):
            raise KeyProblem("it needs float8_recipe", "float8_filter" if self.float8_filter else "float8_emulate")
        return self


class KernelConfig(Section):
    kernel_backends: dict[str, str] = Field(default_factory=dict)
    """Forces backends, as in `{selective_scan: triton}`. `megatron-lite doctor` lists them. On a GPU where no fused
    scan works, a run is refused unless this names an unfused one."""

    compile: bool = False
    """Compile each layer with `torch.compile`. On a CPU that needs a C++ compiler."""
