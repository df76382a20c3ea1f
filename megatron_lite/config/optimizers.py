"""The `optimizer` block: the types that it can name, each with the class of its `params`."""

from typing import Annotated, Any, Self

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from megatron_lite.config.section import NonNegative, Section
from megatron_lite.config.spelling import nearest_key
from megatron_lite.plugins.registry import register

Momentum = Annotated[float, Field(ge=0, lt=1)]

_ADAM_NAMES = ("adam", "adamw", "cpu_adam", "cpu_torch_adam")


class OptimizerParams(Section):
    """The base of an optimizer's keys."""

    lr: NonNegative = 1e-3
    """The peak learning rate."""

    @model_validator(mode="before")
    @classmethod
    def _point_to_weight_decay(cls, given: Any) -> Any:
        if isinstance(given, dict) and "weight_decay" in given:
            raise ValueError("weight_decay belongs at the top level of the config; move it there")
        return given


class AdamParams(OptimizerParams):
    betas: tuple[Momentum, Momentum] | None = None
    """Adam's or Lion's decay rates. By default (0.9, 0.999) and (0.9, 0.99)."""

    eps: Annotated[float, Field(gt=0)] | None = None
    """Added to Adam's denominator. By default 1e-8."""


class BuiltInParams(AdamParams):
    momentum: Momentum | None = None
    """SGD's momentum. By default none."""


OPTIMIZER_TYPES: dict[str, type[OptimizerParams]] = dict.fromkeys((*_ADAM_NAMES, "lion", "sgd"), BuiltInParams)

_UNREAD = {"adam": ["momentum"], "lion": ["eps", "momentum"], "sgd": ["betas", "eps"]}


def add_optimizer_type(name: str, params: type[OptimizerParams]) -> None:
    if isinstance(name, str) and "-" in name:
        raise ValueError(f"a config's hyphens are read as underscores, so name the optimizer '{_canonical(name)}'")
    register("optimizer", name, params, OPTIMIZER_TYPES)


class OptimizerChoice(Section):
    type: str = "adam"
    """`adam`, `lion`, `sgd`, or one that a plugin registers. `adam`, `adamw`, `cpu_adam` and `cpu_torch_adam` are all
    AdamW; where it runs is set by `zero_optimization.offload_optimizer`."""

    params: SerializeAsAny[BuiltInParams] = Field(default={}, validate_default=True)
    """The optimizer's own settings. A plugin's optimizer has `lr`, and the keys that it declares."""

    @property
    def family(self) -> str:
        return "adam" if self.type in _ADAM_NAMES else self.type

    @field_validator("type")
    @classmethod
    def _check_type(cls, name: str) -> str:
        if _canonical(name) not in OPTIMIZER_TYPES:
            known = ", ".join(OPTIMIZER_TYPES)
            raise ValueError(f"should be one of {known}, not {name!r:.60}. For a plugin's optimizer, pass --plugin")
        return _canonical(name)

    @field_validator("params", mode="wrap")
    @classmethod
    def _read_as_its_type(cls, given: Any, _: Any, info: ValidationInfo) -> Any:
        if (name := info.data.get("type")) is None:  # that has been reported
            return OptimizerParams()
        params = OPTIMIZER_TYPES[name]
        if params is not BuiltInParams and isinstance(given, dict):  # a message would suggest the built-in keys
            for key in (key for key in given if key not in params.model_fields and key != "weight_decay"):
                nearest = nearest_key(str(key), params.model_fields)
                advice = f"Did you mean '{nearest}'?" if nearest else f"Its keys are {', '.join(params.model_fields)}"
                raise ValueError(f"{name} has no key '{key}'. {advice}")
        return params.model_validate(given)

    @model_validator(mode="after")
    def _check_parameters_apply(self) -> Self:
        if given := [name for name in _UNREAD.get(self.family, ()) if getattr(self.params, name) is not None]:
            raise ValueError(f"{self.type} has no params.{given[0]}; remove it")
        return self


def _canonical(name: str) -> str:
    return name.strip().lower().replace("-", "_")
