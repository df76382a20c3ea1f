"""Tell the user what a resumed run does differently from the run that saved its checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

from megatron_lite.checkpoint import EMA, Checkpoint, Start
from megatron_lite.checkpoint.requirements import describe_missing, point_out_changed_code
from megatron_lite.config import NeoXArgs
from megatron_lite.config.args import PLUGIN_SECTIONS
from megatron_lite.config.layers.patterns import keys_of, name_of
from megatron_lite.config.layers.registry import sublayer_types
from megatron_lite.config.limits import STEPS
from megatron_lite.config.optimization import LossConfig
from megatron_lite.config.preferences import PreferenceConfig
from megatron_lite.config.stored import storable_config
from megatron_lite.plugins.registry import registered
from megatron_lite.training.progress import Budget
from megatron_lite.training.state import TrainState
from megatron_lite.training.step_sizes import describe_sizes
from megatron_lite.utils.notices import notice
from megatron_lite.utils.redaction import redact_data

_TRAINING_KEYS = (
    *LossConfig.model_fields,
    *PreferenceConfig.model_fields,
    *("weight_decay", "no_weight_decay", "gradient_clipping", "hidden_dropout", "mtp_loss_weight"),
    *dict.fromkeys(key for _, config in sublayer_types() for key in config.training_keys),
)


def differences(before: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]) -> str:
    def shown(value: Any) -> Any:
        return "unset" if value is None else value

    changed = (key for key in keys if before.get(key) != now.get(key))
    return "; ".join(f"{key} was {shown(before.get(key))} and is now {shown(now.get(key))}" for key in changed)


def point_out_new_batch(step: int, planned: Budget, budget: Budget) -> None:
    if budget.unit == "steps":
        before, now = (each.batches.amount(budget.steps, "tokens") for each in (planned, budget))
        outcome = f"train_iters counts steps, so the run trains on {now:,.0f} tokens instead of {before:,.0f}"
    else:
        outcome = f"the run now ends at step {budget.steps:,} instead of {planned.steps:,}, and the schedule follows"
    old, new = planned.batches.sizes[-1], budget.batches.sizes[-1]
    if max(old.after, new.after) > step or old.dropped or new.dropped:
        was, will_be = (describe_sizes(each.batches, step, STEPS.most) for each in (planned, budget))
        notice(f"the batches to come were {was}, and are now {will_be}; {outcome}")
        return
    notice(
        f"the global batch changes from {old.samples:,} to {new.samples:,} samples "
        f"({old.tokens:,} to {new.tokens:,} tokens) at step {step + 1:,}; {outcome}"
    )


def point_out_training_keys(args: NeoXArgs, checkpoint: Checkpoint) -> None:
    before, now = (
        config | {f"optimizer.params.{name}": value for name, value in config["optimizer"]["params"].items()}
        for config in (checkpoint.config, args.resolved())
    )
    keys = (
        *_TRAINING_KEYS,
        *(f"optimizer.params.{name}" for name in args.resolved()["optimizer"]["params"] if name != "lr"),
    )
    own_before, own_now = _own_keys_of_layers(before), _own_keys_of_layers(now)
    keys = (*(key for key in keys if key in before), *(own_before | own_now))
    if changes := differences(before | own_before, now | own_now, keys):
        notice(f"the run goes on with other settings than {checkpoint.path} had: {changes}")


def point_out_ema_switch(args: NeoXArgs, checkpoint: Checkpoint) -> None:
    was_kept, is_kept = EMA in checkpoint.kinds, args.optimization.keeps_ema
    if is_kept and not was_kept:
        notice(f"{checkpoint.path} holds no running average of the weights, so that begins after its step")
    elif was_kept and not is_kept and args.run.train_iters != 0:
        notice(
            f"the running average in {checkpoint.path} ends there, and later checkpoints have none. "
            "To go on with it, set ema_decay or ema_half_life"
        )
    elif is_kept and (changes := differences(checkpoint.config, args.resolved(), ("ema_decay", "ema_half_life"))):
        notice(f"the running average goes on with another decay: {changes}")


def _own_keys_of_layers(config: Mapping[str, Any]) -> dict[str, Any]:
    entries = (each for key in ("attention_config", "ffn_config") for each in enumerate(config.get(key) or ()))
    return {
        f"layer {depth}'s {key} in {name_of(entry)}": value
        for depth, entry in entries
        for key, value in keys_of(entry).items()
        if key in _TRAINING_KEYS
    }


def point_out_changed_plugins(args: NeoXArgs, checkpoint: Checkpoint) -> None:
    """Their code, their keys, and callbacks that are gone. Any other missing plugin is unused, or was refused."""
    before = checkpoint.state.get("registered", [])
    point_out_changed_code(checkpoint, before)
    if gone := [each for each in before if each["kind"] == "callback" and each["name"] not in registered("callback")]:
        notice(f"the run goes on without {describe_missing(gone)}")
    stored = storable_config(args.resolved())
    keys = (key for each in PLUGIN_SECTIONS.values() for key in each.model_fields if key in checkpoint.config)
    if changes := differences(checkpoint.config, stored, keys):
        notice(f"a plugin's keys differ from those of {checkpoint.path}: {changes}")


def point_out_held_out_data(args: NeoXArgs, start: Start, stored: TrainState, held_out: dict[str, Any]) -> None:
    """Losses on other data cannot be compared with the run's earlier ones."""
    for split, name in (("valid", "validation"), ("test", "test")):
        if stored.held_out is None:  # the first release kept only the paths
            keys = (f"{split}_data_paths", f"{split}_data_weights", f"{split}_label_data_paths")
            changes = differences(redact_data(start.checkpoint.config), redact_data(args.resolved()), keys)
        else:
            before, now = stored.held_out[split], held_out[split]
            is_same = _identities(before) == _identities(now)
            changes = "" if is_same else f"it was {_described(before)} and is now {_described(now)}"
        if changes:
            notice(f"the {name} data differs from the checkpoint's, so its losses do not compare: {changes}")


def point_out_other_sets(stored: TrainState, held_out: dict[str, Any]) -> None:
    for key, (before, *_) in ((key, each) for key, each in (stored.held_out or {}).items() if "/" in key):
        if (now := held_out.get(key, [before])[0])["fingerprint"] != before["fingerprint"]:
            notice(
                f"the validation set '{key.partition('/')[2]}' differs from the checkpoint's, so its losses do not "
                f"compare: it was {before['tokens']:,} tokens of {before['path']} "
                f"and is now {now['tokens']:,} of {now['path']}"
            )


def _identities(datasets: list[dict[str, Any]]) -> list[tuple[str, float]]:
    return [(each["fingerprint"], round(each["weight"], 9)) for each in datasets]


def _described(datasets: list[dict[str, Any]]) -> str:
    each = "{path} ({documents:,} documents, {tokens:,} tokens, weight {weight:.3g})".format_map
    return ", ".join(map(each, datasets)) or "none"
