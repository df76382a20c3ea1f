"""Say before the first step that a run is not going to fit. Only a rank knows its device, so this runs in one."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from megatron_lite import training
from megatron_lite.config import NeoXArgs
from megatron_lite.data import load_tokenizer
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.linear import matmul_flops
from megatron_lite.planning.fitting import keys_that_fit
from megatron_lite.planning.hardware import GIBIBYTE, USABLE_SHARE
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.refusal import capacity_of_a_rank, refusal_for, require_room_for_batch
from megatron_lite.planning.text import remedy_in_words, sizes_in_words
from megatron_lite.planning.workload import ModelStatistics, Workload
from megatron_lite.plugins.loading import plugin_options
from megatron_lite.training.job import with_vocabulary
from megatron_lite.training.loop import Outcome
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice
from megatron_lite.utils.units import format_bytes

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_VOCABULARY = 1 << 18  # until the tokenizer is read


def train(args: NeoXArgs, device: torch.device, stop_requested: Callable[[], str | None]) -> Outcome:
    """What the `train` verb runs on each rank."""
    if dist.get_rank() == 0:
        sizes, capacity = args.batch.largest(args.batch_sizes(dist.get_world_size())), capacity_of_a_rank(args, device)
        require_room_for_batch(args, sizes.micro * sizes.accumulation)
        warn_unless_it_fits(args, device, dist.get_world_size(), min(capacity, _memory_of_a_rank(device)), capacity)
    return training.train(args, device, stop_requested)


def warn_unless_it_fits(
    args: NeoXArgs, device: torch.device, world_size: int, available: int, capacity: float = math.inf
) -> None:
    """A run that is sure to need more than `capacity` is refused."""
    if _far_too_high_a_guess(args, world_size) < available:
        return
    try:
        if args.model.padded_vocab_size is None:
            args = with_vocabulary(args, load_tokenizer(args.tokenizer, demo=args.data.is_demo))
        work = Workload.of(ModelStatistics(args, device), args, world_size)
        if (memory := peak_memory(work)).total <= available:
            return
        keys = keys_that_fit(work, available)
    except UserError:  # the trainer is about to report it
        return
    except Exception as error:  # a block whose shapes depend on values cannot be traced, and may yet train
        notice(f"the run's memory could not be planned ({type(error).__name__}: {str(error).partition(chr(10))[0]})")
        return
    if refusal := refusal_for(args, memory, capacity):
        raise UserError(f"{refusal}. By the plan, {remedy_in_words(keys)}")
    search = f"megatron-lite plan CONFIG --world-size {world_size} --memory {available / USABLE_SHARE / GIBIBYTE:.3g}"
    search += plugin_options()
    notice(
        f"THIS RUN MAY NOT FIT: a rank is planned to need {format_bytes(memory.total)} "
        f"({sizes_in_words(memory.kinds)}), and has {format_bytes(available)}. By the plan, {remedy_in_words(keys)}"
        + f". `{search}` ranks the layouts that fit"
        * (keys is None and device.type == "cuda")
    )


def _far_too_high_a_guess(args: NeoXArgs, world_size: int) -> float:
    """Spares a small run the second that tracing takes."""
    sizes = args.batch_sizes(world_size)
    model = LanguageModel(Build(args.model.with_keys(padded_vocab_size=args.model.padded_vocab_size or _VOCABULARY)))
    specs = [spec for name, spec in model.specs.items() if name.startswith("blocks.")]
    outputs = sum(math.prod(spec.shape[: 1 + spec.is_expert]) * spec.active_share for spec in specs)
    # Outside its matmuls, a reference kernel keeps a few bytes for each FLOP: every score, or every token's state.
    others = sum(each.flops_per_token(sizes.seq_length) - matmul_flops(each) for each in model.layers[1:-1])
    rows = sizes.micro * args.loss.sequences_per_sample
    return 1e9 + 32 * model.parameter_count + rows * sizes.seq_length * (40 * outputs + 8 * others)


def _memory_of_a_rank(device: torch.device) -> int:
    if device.type == "cuda":
        return int(USABLE_SHARE * torch.cuda.get_device_properties(device).total_memory)
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
