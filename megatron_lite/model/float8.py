"""Matrix products in float8, through torchao. Weights, their gradients and checkpoints keep their own formats."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from megatron_lite.config.precision import PrecisionConfig
from megatron_lite.config.section import KeyProblem
from megatron_lite.extras import import_extra
from megatron_lite.model.linear import Linear
from megatron_lite.model.mamba import MambaMixer
from megatron_lite.model.stack import LanguageModel
from megatron_lite.notices import notice

ALIGNMENT = 16
OLDEST_CAPABILITY = (8, 9)


class Float8Product:
    """Stands in for `F.linear`. Both operands are scaled by their largest magnitudes and cast, at every call."""

    def __init__(self, config: PrecisionConfig) -> None:
        torchao = import_extra("torchao.float8.float8_linear", extra="float8", needed_for="float8_recipe")
        recipe = torchao.Float8LinearConfig.from_recipe_name(config.float8_recipe)
        # torchao swaps `nn.Linear` modules for its own. Ours are split among ranks, so only its product is taken.
        layer = torchao.Float8Linear(1, 1, device="meta", config=replace(recipe, emulate=config.float8_emulate))
        self._multiply, self._settings = torchao.matmul_with_hp_or_float8_args, (layer.linear_mm_config, layer.config)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self._multiply.apply(x, weight.t(), *self._settings)
        return y if bias is None else y + bias


def use_float8(model: LanguageModel, whole: LanguageModel, config: PrecisionConfig) -> None:
    """Convert the chosen layers that `model` holds. They are chosen in `whole`, so that all ranks refuse alike."""
    chosen, product = _choose(whole, config.float8_filter, model.tensor.size), Float8Product(config)
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and name in chosen:
            layer.product = product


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
        raise KeyProblem("products with a scale for each row need precision: bfloat16", "float8_recipe", "precision")


def _choose(whole: LanguageModel, patterns: tuple[str, ...] | None, ranks: int) -> set[str]:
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
            raise KeyProblem(f"'{pattern}' matches no linear layer of a block, such as {examples}", "float8_filter")
        if name := next(filter(obstacles.get, matches), None):
            raise KeyProblem(f"{name} cannot use float8 ({obstacles[name]}); leave it out", "float8_filter")
        chosen.update(matches)
    return chosen


def _linear_layers(whole: LanguageModel, ranks: int) -> Iterator[tuple[str, str | None]]:
    """Each one's name, and what keeps it from float8."""
    for name, layer in whole.named_modules():
        if isinstance(layer, Linear):
            rows, columns = whole.specs[f"{name}.weight"].sharding.local_shape(ranks)
            if _is_fused_away(whole.get_submodule(name.rpartition(".")[0]), layer):
                yield name, "mamba_inner_func_fusion computes it"
            elif rows % ALIGNMENT or columns % ALIGNMENT:
                yield name, f"a rank has {rows} x {columns} of it, and both must be multiples of {ALIGNMENT}"
            else:
                yield name, None


def _is_fused_away(parent: nn.Module, layer: Linear) -> bool:
    return isinstance(parent, MambaMixer) and parent.inner is not None and layer is not parent.in_proj
