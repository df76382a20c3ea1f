"""Where each tensor's first values come from: a checkpoint, the seed, or for a grown vocabulary both."""

from fnmatch import fnmatchcase
from functools import partial

from torch import Tensor

from megatron_lite.checkpoint import EMA, WEIGHT, Start
from megatron_lite.checkpoint.merging import adapter_rows, is_adapter, merged_weight
from megatron_lite.config import NeoXArgs
from megatron_lite.config.model import ModelConfig
from megatron_lite.model import LanguageModel
from megatron_lite.model.future_heads import MTP_PREFIX
from megatron_lite.model.stack import SCORE_WEIGHT
from megatron_lite.parallel.sharding import Shard
from megatron_lite.training.engine.engine import StateSource
from megatron_lite.training.state import TrainState
from megatron_lite.training.upcycling import upcycled_values
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice


def state_source(args: NeoXArgs, model: LanguageModel, start: Start | None, state: TrainState) -> StateSource:
    seed = args.run.seed if args.run.init_seed is None else args.run.init_seed

    def fill(name: str, kind: str, shards: list[Shard]) -> None:
        if kind == EMA:  # the trainer starts an average that has no updates yet
            if start and state.ema and state.ema.updates:
                _read(start, name, kind, shards)
        elif kind != WEIGHT:
            _fill_optimizer_state(start if state.optimizer_updates else None, name, kind, shards)
        elif name not in model.specs:
            _fill_plain_buffer(start, args.model, name, shards)
        elif (values := _unless_stored(start, args.model, model, name, seed)) is not None:
            for shard in shards:
                shard.data.copy_(values[shard.slices])
        else:
            assert start is not None
            _read(start, name, kind, shards)

    return fill


def is_drawn_anew(name: str, config: ModelConfig) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in config.reinitialize)


def _unless_stored(
    start: Start | None, config: ModelConfig, model: LanguageModel, name: str, seed: int
) -> Tensor | None:
    """A whole weight, or None if the checkpoint holds it as it is needed, so that each rank reads only its shards."""
    drawn, spec = partial(model.initial_values, name, seed), model.specs[name]
    if start is None or (start.weights_only and (is_adapter(name) or is_drawn_anew(name, config))):
        return drawn()
    checkpoint, finetunes = start.checkpoint, start.weights_only
    if finetunes and (values := upcycled_values(model, name, checkpoint, drawn)) is not None:
        return values
    is_stored, has_its_shape = WEIGHT in checkpoint.kinds_of(name), checkpoint.shapes.get(name) == spec.sharding.shape
    if name == SCORE_WEIGHT and not has_its_shape:  # a fine-tune has added it
        return drawn()
    if not is_stored:
        if finetunes and (spec.is_buffer or name.startswith(MTP_PREFIX)):
            return drawn()
        raise CheckpointError(f"{checkpoint.path} holds no {name}. To draw it anew, see `reinitialize`.")
    if has_its_shape and not (finetunes and adapter_rows(checkpoint, name)):
        return None
    values = drawn()  # a new stage begins from the sum with the adapters, and a grown vocabulary has new rows
    values[: checkpoint.shapes[name][0]] = merged_weight(checkpoint, name)
    return values


def _fill_plain_buffer(start: Start | None, config: ModelConfig, name: str, shards: list[Shard]) -> None:
    """It is stored only if it has changed."""
    if start is None or WEIGHT not in start.checkpoint.kinds_of(name):
        return
    if start.checkpoint.shapes[name] != shards[0].data.shape:
        notice(f"the buffer {name} has another shape in {start.checkpoint.path}, so it starts anew")
    elif not (start.weights_only and is_drawn_anew(name, config)):
        _read(start, name, WEIGHT, shards)


def _fill_optimizer_state(start: Start | None, name: str, kind: str, shards: list[Shard]) -> None:
    if start and kind in start.checkpoint.kinds_of(name):
        _read(start, name, kind, shards)
        return
    if start:
        notice(f"{start.checkpoint.path} lacks some of the optimizer's {kind}, which starts at zero")
    for shard in shards:
        shard.data.zero_()


def _read(start: Start, name: str, kind: str, shards: list[Shard]) -> None:
    for shard in shards:
        start.checkpoint.read_into(name, kind, shard)
