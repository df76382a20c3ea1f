"""Matmuls in float8, through torchao. Weights, their gradients and checkpoints keep their own formats."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor

from megatron_lite.config.precision import FLOAT8_ALIGNMENT, PrecisionConfig
from megatron_lite.config.section import KeyProblem
from megatron_lite.model.linear import Linear, LinearFunction, Matmuls
from megatron_lite.model.stack import LanguageModel
from megatron_lite.model.sublayer import Sublayer
from megatron_lite.utils.extras import import_extra
from megatron_lite.utils.notices import notice

ALIGNMENT = FLOAT8_ALIGNMENT
OLDEST_CAPABILITY = (8, 9)


class Float8Matmuls(Matmuls):
    """Both operands of each matmul are scaled by their largest magnitudes and cast, at every call.

    torchao's own layer is not split among ranks, and its backward pass has no place for a collective.
    """

    def __init__(self, config: PrecisionConfig) -> None:
        torchao = import_extra("torchao.float8.float8_linear", extra="float8", needed_for="float8_recipe")
        recipe = torchao.Float8LinearConfig.from_recipe_name(config.float8_recipe)
        layer = torchao.Float8Linear(1, 1, device="meta", config=replace(recipe, emulate=config.float8_emulate))

        def cast(role: str, name: str, summed_axis: int) -> Callable[[Tensor], Tensor]:
            settings = getattr(recipe, f"cast_config_{name}")
            if settings.scaling_type is torchao.ScalingType.DISABLED:
                return _as_it_is
            return partial(
                torchao.hp_tensor_to_float8_dynamic,
                float8_dtype=settings.target_dtype,
                linear_mm_config=layer.linear_mm_config,
                gemm_input_role=torchao.GemmInputRole[role],
                scaling_granularity=settings.scaling_granularity,
                axiswise_dim=torchao.get_maybe_axiswise_dim(summed_axis, settings.scaling_granularity),
                round_scales_to_power_of_2=recipe.round_scales_to_power_of_2,
            )

        self._for_output = cast("INPUT", "input", -1), cast("WEIGHT", "weight", 0)
        self._for_input = cast("GRAD_OUTPUT", "grad_output", -1), cast("WEIGHT", "weight_for_grad_input", -1)
        self._for_weight = (
            cast("GRAD_OUTPUT", "grad_output_for_grad_weight", 0),
            cast("INPUT", "input_for_grad_weight", 0),
        )

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return LinearFunction.apply(x.flatten(0, -2), weight, bias, self, None, None).view(*x.shape[:-1], -1)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        left, right = self._for_output
        y = torch.mm(left(x), right(weight.t()))
        return y if bias is None else y + bias

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        left, right = self._for_input
        return torch.mm(left(gradient), right(weight.t()).t())

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        left, right = self._for_weight
        return torch.mm(left(gradient).t(), right(x))


def _as_it_is(x: Tensor) -> Tensor:
    return x


def use_float8(model: LanguageModel, whole: LanguageModel, config: PrecisionConfig) -> None:
    """Convert the chosen layers that `model` holds. They are chosen in `whole`, so that all ranks refuse alike."""
    chosen, matmuls = choose_layers(whole, config.float8_filter, model.tp.size), Float8Matmuls(config)
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and name in chosen:
            layer.matmuls = matmuls


def check_float8_can_run(config: PrecisionConfig, device: torch.device, dtype: torch.dtype, tokens: float) -> None:
    """`tokens` are those that one rank holds of a micro-batch."""
    if config.float8_recipe != "rowwise_with_gw_hp" and tokens % ALIGNMENT:
        raise KeyProblem(
            f"a rank needs a multiple of {ALIGNMENT} tokens, not {tokens:g}", "float8_recipe", "seq_length"
        )
    if config.float8_emulate:
        return
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        raise KeyProblem("it needs an Ada or Hopper GPU or newer; elsewhere set float8_emulate: true", "float8_recipe")
    if config.float8_recipe != "tensorwise" and dtype != torch.bfloat16:
        raise KeyProblem("matmuls with a scale for each row need precision: bfloat16", "float8_recipe", "precision")


def choose_layers(whole: LanguageModel, patterns: tuple[str, ...] | None, ranks: int) -> set[str]:
    """The names of the linear layers that use float8."""
    obstacles = dict(_linear_layers(whole, ranks))
    if patterns is None:
        chosen = {name for name, obstacle in obstacles.items() if not obstacle}
        left_out = {f"{name.split('.', 2)[2]} ({why})": None for name, why in obstacles.items() if why}
        if not chosen:
            raise KeyProblem(f"no layer can use it: {'; '.join(left_out)}", "float8_recipe")
        if left_out:
            notice(f"float8 leaves out {'; '.join(left_out)}")
        return chosen

    chosen = set()
    for pattern in patterns:
        if not (matches := [name for name in obstacles if fnmatchcase(name, pattern)]):
            examples = ", ".join(list(obstacles)[:4])
            raise KeyProblem(f"'{pattern}' matches no linear layer in the decoder, such as {examples}", "float8_filter")
        if name := next(filter(obstacles.get, matches), None):
            raise KeyProblem(f"{name} cannot use float8 ({obstacles[name]}); leave it out", "float8_filter")
        chosen.update(matches)
    return chosen


def _linear_layers(whole: LanguageModel, ranks: int) -> Iterator[tuple[str, str | None]]:
    """Each one's name, and what keeps it from float8."""
    sublayers = (each for each in whole.modules() if isinstance(each, Sublayer))
    fused = {layer: key for each in sublayers for layer, key in each.fused_linears().items()}
    for name, layer in whole.named_modules():
        if (spec := whole.specs.get(f"{name}.weight")) and spec.is_expert:
            yield name, "the experts' grouped matmuls have no float8 form"
        elif isinstance(layer, Linear):
            rows, columns = whole.specs[f"{name}.weight"].sharding.local_shape(ranks)
            if layer.role != "matrix":  # rounding would change which experts a router chooses
                yield name, f"it is a {layer.role}"
            elif layer in fused:
                yield name, f"{fused[layer]} computes it"
            elif rows % ALIGNMENT or columns % ALIGNMENT:
                yield name, f"a rank has {rows} x {columns} of it, and both must be multiples of {ALIGNMENT}"
            else:
                yield name, None
