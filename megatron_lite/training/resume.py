"""Take over from a checkpoint: check that it fits the config, and read the run's state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from megatron_lite.checkpoint import Checkpoint, Start
from megatron_lite.checkpoint.requirements import keys_added_to_layers, require_registered, stored_model_config
from megatron_lite.config import NeoXArgs
from megatron_lite.config.adaptation import AdaptationConfig
from megatron_lite.config.layers.registry import sublayer_types
from megatron_lite.config.schedule import ENDLESS_STYLES, BatchSizes, ScheduleConfig
from megatron_lite.data.tokenizers import Tokenizer, continue_tokenizer
from megatron_lite.training.changes import (
    differences,
    point_out_changed_plugins,
    point_out_ema_switch,
    point_out_new_batch,
    point_out_training_keys,
)
from megatron_lite.training.optim.schedules import Schedule, schedule_for, unchecked_schedule
from megatron_lite.training.progress import BatchHistory, Budget
from megatron_lite.training.state import TrainState
from megatron_lite.training.tensor_sources import is_drawn_anew
from megatron_lite.training.upcycling import upcycled_depths
from megatron_lite.utils.errors import CheckpointError, ConfigError, PermissionNeeded
from megatron_lite.utils.notices import notice

_FREE_WHEN_FINETUNING = {"padded_vocab_size", "rms_norm_epsilon_placement", "score_head_size"}
_FREE_WHEN_FINETUNING |= {key for _, config in sublayer_types() for key in config.finetuning_keys}
_SCHEDULE_FIELDS = ("style", "peak", "floor", "warmup", "length", "anneal", "cooldown", "plateau", "options")
_SCHEDULE_KEYS = {*ScheduleConfig.model_fields, "train_iters", "train_tokens", "train_epochs", "chinchilla_multiple"}


class Permissions:
    """Those that a resume lacks. One message lists them all, since each failed start can cost a wait in a queue."""

    def __init__(self) -> None:
        self._lacking: list[PermissionNeeded] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except PermissionNeeded as error:
            self._lacking.append(error)

    def require(self) -> None:
        if len(self._lacking) > 1:
            reasons = "".join(f"\n- {error}" for error in self._lacking)
            flags = " ".join(f"--set {error.key}=true" for error in self._lacking)
            raise ConfigError(
                f"This resume needs {len(self._lacking)} permissions:{reasons}\nTo give them all: {flags}"
            )
        if self._lacking:
            raise self._lacking[0]


def check_same_model(args: NeoXArgs, tokenizer: Tokenizer, start: Start) -> None:
    checkpoint = start.checkpoint
    # Only the user knows which value of a plugin's new key gives the model that was saved.
    new_keys = {key: getattr(args.model, key) for key in keys_added_to_layers(checkpoint)}
    base = stored_model_config(checkpoint, new_keys)
    upcycled = upcycled_depths(base, args.model)
    if upcycled and not start.weights_only:
        raise ConfigError(
            f"{checkpoint.path} has MLPs where the config has experts. To start each expert as a copy of its MLP, set "
            "finetune: true and another `save`."
        )
    with args.explaining():
        dense, outcomes = args.model.before_upcycling(upcycled)
    before, now = base.function(), dense.function()
    free = _FREE_WHEN_FINETUNING if start.weights_only else set()
    # Where the layers' types differ, so do many of their keys, which would bury the cause.
    changes = differences(before, now, ("attention_config", "ffn_config"))
    if changes := changes or differences(before, now, (key for key in before | now if key not in free)):
        raise ConfigError(f"{checkpoint.path} holds another model: {changes}. {_remedy(before, now, bool(upcycled))}")
    _check_future_heads(base.mtp_heads, args.model.mtp_heads, start)
    if start.weights_only and args.model.reinitialize:
        notice(f"the parameters that match {', '.join(args.model.reinitialize)} are drawn anew, and not loaded")
        outcomes = ["except where `reinitialize` matches"] * bool(upcycled)
    for outcome in outcomes:
        notice(f"upcycling {len(upcycled)} layer(s): each expert starts as a copy of its layer's MLP, {outcome}")
    if args.model.vocab_size < before["padded_vocab_size"]:
        raise ConfigError(
            f"{checkpoint.path} has a vocabulary of {before['padded_vocab_size']:,}, which cannot shrink. "
            f"Set padded_vocab_size: {before['padded_vocab_size']}."
        )
    stored = checkpoint.load_tokenizer()
    new_embedding = start.weights_only and is_drawn_anew("embedding.weight", args.model)
    if stored is not None and not (new_embedding and stored.fingerprint != tokenizer.fingerprint):
        continue_tokenizer(stored, tokenizer, checkpoint.path, new_stage=start.weights_only)
    # These two are no part of the function, but later checkpoints and exports carry them in place of the loaded ones.
    for key in ("max_position_embeddings", "prepend_bos"):
        if checkpoint.config.get(key) is not None:
            before[key], now[key] = checkpoint.config[key], args.resolved()[key]
    if changes := differences(before, now, before | now):
        notice(f"the config changes the model in {checkpoint.path}: {changes}. To keep a value, set it in the config")


def _check_future_heads(before: int, now: int, start: Start) -> None:
    if before != now and not start.weights_only:
        raise ConfigError(
            f"{start.checkpoint.path} holds another model: mtp_heads was {before} and is now {now}. Restore that. "
            "A new stage, with finetune: true and another `save`, may change it."
        )
    if before != now:
        notice(f"{abs(now - before)} multi-token prediction head(s) are {'drawn anew' if now > before else 'dropped'}")


def _remedy(before: dict[str, Any], now: dict[str, Any], upcycles: bool) -> str:
    changed = {key for key in before | now if before.get(key) != now.get(key)}
    if upcycles and changed & {"ffn_hidden_size", "use_bias_in_mlp"} and "ffn_config" not in changed:
        return (
            "Here those keys stand for the experts' own, since each copies the MLP: moe_ffn_hidden_size must be its "
            "width, and moe_use_bias as its biases are."
        )
    remedy = "Restore that, or remove `load`."
    if changed <= _FREE_WHEN_FINETUNING:
        remedy += " A new stage, with finetune: true and another `save`, may change it."
    if "moe_selection_bias" in changed:
        remedy += " moe_bias_update_rate turns moe_selection_bias on; that key alone keeps the bias, frozen."
    return remedy


def resumed_state(
    args: NeoXArgs,
    start: Start,
    sizes: BatchSizes,
    budget_under: Callable[[BatchHistory], Budget],
    permissions: Permissions,
) -> TrainState:
    """The checkpoint's state, brought in line with the config."""
    checkpoint = start.checkpoint
    state = stored_state(checkpoint)
    trained, wanted = AdaptationConfig.from_resolved(checkpoint.config), args.adaptation
    if trained.what_is_trained() != wanted.what_is_trained():
        raise ConfigError(
            f"The run in {checkpoint.path} trains {trained.what_is_trained()}, and the config "
            f"{wanted.what_is_trained()}. To begin a new stage from it, set finetune: true and another `save`."
        )

    new_optimizer, family = args.checkpoint.no_load_optim and not start.restart, args.optimization.choice.family
    if new_optimizer or not checkpoint.optimizer_kinds:
        state.optimizer, state.optimizer_updates = family, 0
        if not new_optimizer:
            notice(f"{checkpoint.path} was saved with no_save_optim, so the optimizer's moments start anew")
    with permissions.collecting():
        if state.optimizer != family:
            raise PermissionNeeded(
                f"{checkpoint.path} was trained with {state.optimizer}, and the config asks for {family}. "
                "To start that optimizer anew, set no_load_optim: true.",
                "no_load_optim",
            )

    planned = budget_under(state.order.batches)
    state.order.continue_with(state.step + 1, sizes, args.batch)
    budget = budget_under(state.order.batches)
    if args.run.train_iters == 0:
        pass  # it only evaluates, so no schedule is read
    elif new_optimizer and not args.schedule.use_checkpoint_lr_scheduler:
        _begin_schedule_anew(args, state, budget)
    elif state.optimizer == family:  # else no_load_optim is needed, which begins the schedule anew too
        with permissions.collecting():
            state.schedule = _continued_schedule(args, checkpoint, state, planned, budget)
    if budget.batches != planned.batches:
        point_out_new_batch(state.step, planned, budget)
    if new_optimizer or budget.batches != planned.batches:
        state.mark_change()
    point_out_training_keys(args, checkpoint)
    point_out_ema_switch(args, checkpoint)
    point_out_changed_plugins(args, checkpoint)
    return state


def _begin_schedule_anew(args: NeoXArgs, state: TrainState, budget: Budget) -> None:
    state.schedule_start, state.schedule_updates = state.step, 0
    state.schedule, left = schedule_for(args, budget, state.step), budget.steps - state.step
    unfinished = f"The run ends after {left:,} of its {state.schedule.length:,} steps; lr_decay_iters sets those. "
    notice(
        f"no_load_optim begins the learning-rate schedule anew after step {state.step:,}. "
        f"{unfinished * (0 < left < state.schedule.length)}use_checkpoint_lr_scheduler would go on with the saved one"
    )


def _continued_schedule(
    args: NeoXArgs, checkpoint: Checkpoint, state: TrainState, planned: Budget, budget: Budget
) -> Schedule:
    """`planned` is the config's budget at the checkpoint's batch size, so that a new batch size is no new schedule."""
    config, stored, wanted = args.schedule, state.schedule, schedule_for(args, budget, state.schedule_start)
    comparable = unchecked_schedule(args, planned, state.schedule_start)
    unread = {"floor": wanted.style == "constant", "length": wanted.style in ENDLESS_STYLES}
    fields = (name for name in _SCHEDULE_FIELDS if not unread.get(name))
    if not (changes := differences(vars(stored), vars(comparable), fields)):
        return wanted
    if config.use_checkpoint_lr_scheduler:
        require_registered(checkpoint, "schedule", stored.style)
        notice(f"use_checkpoint_lr_scheduler keeps the checkpoint's schedule, though the config's differs: {changes}")
        return stored.under(budget.batches.since(state.schedule_start))
    # The same keys can give another length: an epoch depends on the data.
    keys = _SCHEDULE_KEYS - {"override_lr_scheduler"}
    has_same_keys = not differences(vars(stored), vars(wanted), ("peak", "options"))
    has_same_keys &= not differences(checkpoint.config, args.resolved(), keys)
    if not (config.override_lr_scheduler or has_same_keys):
        raise PermissionNeeded(
            f"The learning-rate schedule differs from that of {checkpoint.path}: {changes}. "
            "Set override_lr_scheduler: true to follow the config, or use_checkpoint_lr_scheduler: true to keep it.",
            "override_lr_scheduler",
        )
    notice(f"the learning-rate schedule changes after step {state.step:,}: {changes}")
    return wanted


def stored_state(checkpoint: Checkpoint) -> TrainState:
    if "run_id" not in checkpoint.state:
        raise ConfigError(f"{checkpoint.path} holds weights and no run. To train on from them, set finetune: true.")
    try:
        state = TrainState.model_validate(checkpoint.state)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise CheckpointError(
            f"{checkpoint.path} holds a training state that this release cannot read ({field}). Upgrade megatron-lite."
        ) from None
    if not state.order.strides[0].seq_length:
        _complete_first_release_state(state, checkpoint)
    return state


def _complete_first_release_state(state: TrainState, checkpoint: Checkpoint) -> None:
    """It holds neither the sequence lengths, nor where a spike began, nor when a resume last changed something."""
    state.order.strides = [each._replace(seq_length=checkpoint.config["seq_length"]) for each in state.order.strides]
    if spikes := state.spikes.in_a_row:
        state.before_spike = state.snapshot()
        state.before_spike.step, state.before_spike.spikes.in_a_row = state.step - spikes, 0
    if not state.order.batches.is_constant or (state.stream or {}).get("start") or checkpoint.config["no_load_optim"]:
        state.mark_change()
