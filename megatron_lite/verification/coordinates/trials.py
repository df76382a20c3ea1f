"""From a run's config to one small config for each width."""

from typing import Any

import psutil
import torch

from megatron_lite.checkpoint import peek_start
from megatron_lite.config import NeoXArgs
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.precision import PrecisionConfig
from megatron_lite.config.schedule import BatchSizes, ScheduleConfig
from megatron_lite.config.section import KeyProblem
from megatron_lite.data import load_tokenizer
from megatron_lite.model import Build, LanguageModel
from megatron_lite.training.job import with_vocabulary
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.inert_keys import point_out_inert_keys
from megatron_lite.utils.notices import notice, say
from megatron_lite.utils.units import format_bytes
from megatron_lite.verification.isolation import isolated
from megatron_lite.verification.sizing import Sizing

STEPS = 4
_FEWEST_LAYERS, _MOST_ROWS, _LONGEST = 2, 4, 2048
_NARROWEST = 64
_WARMUP = 25  # at the peak rate, activations can multiply with each step, which magnifies chance differences
_BYTES_PER_PARAMETER = 16  # the weight, its gradient and two moments


def trials_for(args: NeoXArgs, device: torch.device) -> dict[int, NeoXArgs]:
    """By width. Each is checked before the first is trained."""
    small = _in_one_process(isolated(args))
    with args.explaining():
        if not small.optimization.choice.params.lr:
            raise KeyProblem("at a rate of 0 nothing changes, so there is nothing to check", "coord_check", "optimizer")
    point_out_inert_keys()
    for sublayer in args.model.sublayers:
        for message in sublayer.config.notices(args.kernels):
            notice(message)
    tokenizer = load_tokenizer(args.tokenizer, demo=args.data.is_demo)
    if not tokenizer.settings.templates and (start := peek_start(args.checkpoint)):  # the trials load nothing
        stored = start.checkpoint.load_tokenizer() or tokenizer
        small = small.with_keys(chat_template=stored.settings.templates.get("default"))
    small = _shrunk(with_vocabulary(small, tokenizer))

    if widths := args.coordinates.coord_check_widths:
        found = [_first_valid(small, [width]) for width in widths]
    else:
        wanted = (factor * (args.model.mup_base_hidden_size or _NARROWEST) for factor in (1, 2, 4, 8))
        found = [_first_valid(small, list(range(width, 2 * width))) for width in wanted]
    _check_memory(found[-1], device)
    trials = {each.model.hidden_size: each for each in found}
    say(
        f"coordinate check: {STEPS} steps of {small.batch_sizes(1).tokens:,} tokens, with {small.model.num_layers} "
        f"layer(s), at the widths {', '.join(map(str, trials))}"
    )
    return trials


def _in_one_process(args: NeoXArgs) -> NeoXArgs:
    """In fp32 and without dropout, as the first steps of a warm-up."""
    unset = [key for section in (LayoutConfig, PrecisionConfig, ScheduleConfig) for key in section.model_fields]
    unset += [*args.run.budget_keys, "load", "iteration", "finetune", "reinitialize", "compile", "kahan_summation"]
    unset += ["batch_size_schedule", "curriculum_learning", "ema_decay", "ema_half_life"]
    unset += ["zero_stage", "loss_scale", "loss_scale_window", "hysteresis", "min_scale"]  # copies of those keys
    keys: dict[str, Any] = {"train_iters": STEPS, "lr_decay_style": "constant", "warmup_iters": _WARMUP}
    keys |= {"train_batch_size": None, "batch_size": None, "gradient_accumulation_steps": 1}
    keys["train_micro_batch_size_per_gpu"] = _MOST_ROWS
    keys["lora"] = args.adaptation.lora and args.adaptation.lora.model_dump() | {"dropout": 0.0}
    alone = args.with_keys(**dict.fromkeys(unset) | keys | args.model.keys_without_dropout())
    alone.check_trainable(1)
    return alone


def _shrunk(args: NeoXArgs) -> NeoXArgs:
    """One layer of each kind, and a small batch. Neither changes how anything grows with the width."""
    model = args.model
    firsts = {model.first_like(depth) for depth in range(model.num_layers)}
    by_need = sorted(range(model.num_layers), key=lambda depth: depth not in firsts)
    length = min(_LONGEST, args.batch_sizes(1).seq_length)  # a shorter one would cut the answers off conversations
    sizes = BatchSizes(_MOST_ROWS if length <= _LONGEST // 2 else 2, 1, 1, length)  # KTO needs 2
    return Sizing(sorted(by_need[: max(_FEWEST_LAYERS, len(firsts))]), sizes, sizes.micro, "cpu").apply(args)


def _first_valid(args: NeoXArgs, widths: list[int]) -> NeoXArgs:
    errors = []
    for width in widths:
        try:
            return _at_width(args, width)
        except ConfigError as error:
            errors.append(error)
    raise ConfigError(
        f"the coordinate check cannot build this model at width {widths[0]}. Give coord_check_widths at which it can. "
        f"At that width: {errors[0]}"
    )


def _at_width(args: NeoXArgs, width: int) -> NeoXArgs:
    layers = args.model.keys_in_layers(lambda layer: layer.sizes_at(width))
    return args.with_keys(hidden_size=width, **args.model.sizes_at(width), **layers)


def _check_memory(widest: NeoXArgs, device: torch.device) -> None:
    needed = _BYTES_PER_PARAMETER * LanguageModel(Build(widest.model)).parameter_count
    memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().total
    if needed > memory:
        raise ConfigError(
            f"at width {widest.model.hidden_size:,} the coordinate check needs over {format_bytes(needed)}, and one "
            f"process has {format_bytes(memory)}. Set coord_check_widths to narrower ones"
        )
