"""Take over from a checkpoint: check that it fits the config, and read its state and tensors."""

from dataclasses import asdict
from fnmatch import fnmatchcase

from pydantic import ValidationError

from megatron_lite.checkpoint import WEIGHT, Checkpoint, Start
from megatron_lite.checkpoint.merging import adapter_rows, is_adapter, merged_weight
from megatron_lite.config import NeoXArgs
from megatron_lite.config.adaptation import AdaptationConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.data import Tokenizer
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.model import LanguageModel
from megatron_lite.notices import notice
from megatron_lite.parallel.sharding import Block
from megatron_lite.training.engine import StateSource
from megatron_lite.training.state import TrainState

_FREE_WHEN_FINETUNING = {"rotary_emb_base", "rope_scaling", "sliding_window_width", "padded_vocab_size"}


def check_same_model(args: NeoXArgs, tokenizer: Tokenizer, start: Start) -> None:
    checkpoint = start.checkpoint
    before, now = ModelConfig.from_resolved(checkpoint.config).function(), args.model.function()
    free = _FREE_WHEN_FINETUNING if start.weights_only else set()
    if changed := [key for key in before | now if before.get(key) != now.get(key) and key not in free]:
        changes = "; ".join(f"{key} was {before.get(key)} and is now {now.get(key)}" for key in changed)
        raise ConfigError(f"{checkpoint.path} holds another model: {changes}. Restore that, or remove `load`.")
    if args.model.vocab_size < before["padded_vocab_size"]:
        raise ConfigError(
            f"{checkpoint.path} has a vocabulary of {before['padded_vocab_size']:,}, which cannot shrink. "
            f"Set padded_vocab_size: {before['padded_vocab_size']}."
        )
    stored = checkpoint.load_tokenizer()
    new_embedding = start.weights_only and _is_drawn_anew("embedding.weight", args.model)
    if stored is not None and stored.fingerprint != tokenizer.fingerprint and not new_embedding:
        raise ConfigError(
            f"{checkpoint.path} was trained with another tokenizer than the config's. Use the one in that folder, "
            "or with `finetune`, add embedding.weight and head.weight to `reinitialize`."
        )


def resumed_state(args: NeoXArgs, start: Start, fresh: TrainState) -> TrainState:
    """The checkpoint's state, brought in line with the config, from which `fresh` was made."""
    checkpoint = start.checkpoint
    if "run_id" not in checkpoint.state:
        raise ConfigError(f"{checkpoint.path} holds weights and no run. To train on from them, set finetune: true.")
    state = stored_state(checkpoint)
    trained, wanted = AdaptationConfig.from_resolved(checkpoint.config), args.adaptation
    if trained.what_is_trained() != wanted.what_is_trained():
        raise ConfigError(
            f"The run in {checkpoint.path} trains {trained.what_is_trained()}, and the config "
            f"{wanted.what_is_trained()}. To begin a new stage from it, set finetune: true and another `save`."
        )

    if args.checkpoint.no_load_optim and not start.restart:
        state.optimizer_updates = state.schedule_updates = 0
        state.optimizer, state.schedule = fresh.optimizer, fresh.schedule
    elif checkpoint.kinds == {WEIGHT}:
        notice(f"{checkpoint.path} was saved with no_save_optim, so the optimizer's moments start anew")
        state.optimizer, state.optimizer_updates = fresh.optimizer, 0
    if state.optimizer != fresh.optimizer:
        raise ConfigError(
            f"{checkpoint.path} was trained with {state.optimizer}, and the config asks for {fresh.optimizer}. "
            "To start that optimizer anew, set no_load_optim: true."
        )

    if args.schedule.override_lr_scheduler:
        state.schedule = fresh.schedule
    elif state.schedule != fresh.schedule and not args.schedule.use_checkpoint_lr_scheduler:
        before, now = asdict(state.schedule), asdict(fresh.schedule)
        changes = "; ".join(
            f"its {key} was {before[key]} and is now {now[key]}" for key in now if before[key] != now[key]
        )
        raise ConfigError(
            f"The learning-rate schedule differs from that of {checkpoint.path}: {changes}. "
            "Set override_lr_scheduler: true to follow the config, or use_checkpoint_lr_scheduler: true to keep it."
        )

    state.order.continue_with(state.step + 1, fresh.order.strides[-1].batch_size)
    state.world_size = fresh.world_size
    return state


def stored_state(checkpoint: Checkpoint) -> TrainState:
    try:
        return TrainState.model_validate(checkpoint.state)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise CheckpointError(
            f"{checkpoint.path} holds a training state that this release cannot read ({field}). Upgrade megatron-lite."
        ) from None


def state_source(args: NeoXArgs, model: LanguageModel, start: Start | None, state: TrainState) -> StateSource:
    """Where each tensor comes from: the checkpoint, the seed, or for a grown vocabulary both."""
    seed = args.run.seed if args.run.init_seed is None else args.run.init_seed

    def fill(name: str, kind: str, blocks: list[Block]) -> None:
        stored = start.checkpoint if start and kind in start.checkpoint.kinds_of(name) else None
        if kind != WEIGHT:
            stored = stored if state.optimizer_updates else None
        elif start and start.weights_only and (is_adapter(name) or _is_drawn_anew(name, args.model)):
            stored = None
        elif start and not stored:
            raise CheckpointError(f"{start.checkpoint.path} holds no {name}. To draw it anew, see `reinitialize`.")

        merges = (
            stored and start and start.weights_only and adapter_rows(stored, name)
        )  # a new stage begins from the sum
        if stored and not merges and stored.shapes[name] == model.specs[name].sharding.shape:
            for block in blocks:
                stored.read_into(name, kind, block)
        elif kind != WEIGHT:
            for block in blocks:
                block.data.zero_()
        else:
            values = model.initial_values(name, seed)
            if stored:
                values[: stored.shapes[name][0]] = merged_weight(stored, name)
            for block in blocks:
                block.data.copy_(values[block.slices])

    return fill


def _is_drawn_anew(name: str, config: ModelConfig) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in config.reinitialize)
