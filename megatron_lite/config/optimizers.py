"""The `optimizer` block: the types that it can name, each with the class of its `params`."""

from typing import Annotated, Any, Literal, Self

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


class MuonParams(AdamParams):
    """The names are those of `torch.optim.Muon`, and DeepSpeed's `muon_lr`. `betas` and `eps` are AdamW's."""

    momentum: Momentum = 0.95
    """The decay rate of the mean gradient that is orthogonalised."""

    nesterov: bool = True
    """Orthogonalise Nesterov's momentum, and not the plain one."""

    ns_steps: Annotated[int, Field(ge=1, lt=100)] = 5
    """Newton-Schulz iterations."""

    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    """An iteration takes each singular value s to a s + b s^3 + c s^5."""

    adjust_lr_fn: Literal["match_rms_adamw", "original"] | None = None
    """The factor on a step. By default `match_rms_adamw`, 0.2 sqrt(max(rows, columns)), with which AdamW's rate suits
    Muon. `original` is sqrt(max(1, rows / columns)), as in DeepSpeed and by default in torch."""

    muon_lr: Annotated[float, Field(gt=0)] | None = None
    """Muon's own peak rate, which the schedule scales like `lr`. By default `lr`. It needs `adjust_lr_fn`."""

    @property
    def rate_ratio(self) -> float:
        return self.muon_lr / self.lr if self.muon_lr else 1.0

    @model_validator(mode="after")
    def _check_own_rate(self) -> Self:
        if self.muon_lr and not self.adjust_lr_fn:
            raise ValueError(
                "muon_lr needs adjust_lr_fn, which says what the rate means: original for a rate such as 0.02 from "
                "DeepSpeed or torch, or match_rms_adamw for one like AdamW's"
            )
        if self.muon_lr and not self.lr:
            raise ValueError("muon_lr follows the schedule of lr, so lr must be above 0")
        return self


OPTIMIZER_TYPES: dict[str, type[OptimizerParams]] = {
    **dict.fromkeys((*_ADAM_NAMES, "lion", "sgd"), BuiltInParams),
    "muon": MuonParams,
}

_DEEPSPEED_MUON_KEYS = {
    "adam_lr": "Write AdamW's rate as lr, and Muon's as muon_lr",
    "ns_method": "Remove it: the iteration is the standard one, which DeepSpeed's gram equals but for rounding",
}

_UNREAD = {"adam": ["momentum"], "lion": ["eps", "momentum"], "sgd": ["betas", "eps"]}


def add_optimizer_type(name: str, params: type[OptimizerParams]) -> None:
    if isinstance(name, str) and "-" in name:
        raise ValueError(f"a config's hyphens are read as underscores, so name the optimizer '{_canonical(name)}'")
    register("optimizer", name, params, OPTIMIZER_TYPES)


def declares_key(optimizer_type: object, key: str) -> bool:
    return key in OPTIMIZER_TYPES.get(_canonical(str(optimizer_type)), OptimizerParams).model_fields


class OptimizerChoice(Section):
    type: str = "adam"
    """`adam`, `muon`, `lion`, `sgd`, or one that a plugin registers. `adam`, `adamw`, `cpu_adam` and `cpu_torch_adam`
    are all AdamW; where it runs is set by `zero_optimization.offload_optimizer`."""

    params: SerializeAsAny[BuiltInParams] = Field(default={}, validate_default=True)
    """The optimizer's own settings. Muon has more, below. A plugin's has `lr`, and the keys that it declares."""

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
                advice = _DEEPSPEED_MUON_KEYS.get(key, advice) if params is MuonParams else advice
                raise ValueError(f"{name} has no key '{key}'. {advice}")
        return params.model_validate(given)

    @model_validator(mode="after")
    def _check_parameters_apply(self) -> Self:
        if given := [name for name in _UNREAD.get(self.family, ()) if getattr(self.params, name) is not None]:
            raise ValueError(f"{self.type} has no params.{given[0]}; remove it")
        return self


def _canonical(name: str) -> str:
    return name.strip().lower().replace("-", "_")
