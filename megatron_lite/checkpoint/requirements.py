"""What a checkpoint needs of the process that opens it: its plugins, and a release that knows all of its keys.

The plugins are only named. Nothing here loads one because a checkpoint lists it.
"""

import shlex
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from megatron_lite.config.args import setting_keys
from megatron_lite.config.layers.patterns import name_of
from megatron_lite.config.model import ModelConfig
from megatron_lite.plugins.loading import load_installed, provider_of
from megatron_lite.plugins.registry import LAYER_KINDS, REGISTRATIONS, registered
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice

if TYPE_CHECKING:
    from megatron_lite.checkpoint.reader import Checkpoint


def plugin_state() -> dict[str, Any]:
    """For a checkpoint's `state`: each registration, with its keys and its plugin."""
    entries = []
    for each in REGISTRATIONS:
        plugin = provider_of(each)
        origin = plugin and {"source": plugin.source, "installed": plugin.is_installed, "checksum": plugin.checksum}
        entries.append({"kind": each.kind, "name": each.name, "keys": list(each.keys), "plugin": origin})
    return {"registered": entries} if entries else {}


def stored_model_config(checkpoint: "Checkpoint", new_keys: dict[str, Any] | None = None) -> ModelConfig:
    """A key that the checkpoint lacks has its value in `new_keys`, or else its default."""
    load_installed()
    config, entries = checkpoint.config, checkpoint.state.get("registered", [])
    types = {name_of(entry) for key in ("attention_config", "ffn_config") for entry in config.get(key) or ()}
    layers = [each for each in entries if each["kind"] in LAYER_KINDS and each["name"] in types]
    _require(checkpoint, layers)
    point_out_changed_code(checkpoint, layers)

    # The keys of a plugin's callback, say, or of a type that no layer has, cannot change the model.
    owners = {key: each for each in layers for key in each["keys"]}
    harmless = {key for each in entries for key in each["keys"]} - owners.keys()
    if unknown := sorted({key for key, value in config.items() if value is not None} - setting_keys() - harmless):
        if owner := owners.get(unknown[0]):
            advice = f"Use the version of the {owner['kind']} '{owner['name']}' that saved it"
        else:
            advice = "Upgrade megatron-lite, or add the --plugin that it was trained with"
        raise CheckpointError(
            f"{checkpoint.path} has keys that are unknown here and may change its model: {', '.join(unknown)}. {advice}"
        )
    try:
        return ModelConfig.from_resolved((new_keys or {}) | config)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
        raise CheckpointError(
            f"{checkpoint.path} holds a model that cannot be built here ({reason}). "
            "Register its layer types first, or upgrade megatron-lite"
        ) from None


def keys_added_to_layers(checkpoint: "Checkpoint") -> list[str]:
    """Those that its registered mixers and FFNs have gained since it was saved."""
    saved = {(each["kind"], each["name"]) for each in checkpoint.state.get("registered", [])}
    layers = (each for each in REGISTRATIONS if each.kind in LAYER_KINDS and (each.kind, each.name) in saved)
    return [key for each in layers for key in each.keys if key not in checkpoint.config]


def point_out_changed_code(checkpoint: "Checkpoint", entries: list[dict[str, Any]]) -> None:
    """For those of the checkpoint's entries whose plugin is loaded."""
    loaded = {(each["kind"], each["name"]): each for each in plugin_state().get("registered", [])}
    for old in entries:
        new = loaded.get((old["kind"], old["name"]))
        if new and old["plugin"] and new["plugin"] and old["plugin"]["checksum"] != new["plugin"]["checksum"]:
            notice(f"the code of the plugin {new['plugin']['source']} has changed since {checkpoint.path} was saved")
            if added := [key for key in new["keys"] if key not in checkpoint.config]:
                notice(f"'{new['name']}' has keys that it lacked then, which may change its result: {', '.join(added)}")


def require_registered(checkpoint: "Checkpoint", kind: str, name: str) -> None:
    """If the checkpoint had that from a plugin."""
    entries = checkpoint.state.get("registered", [])
    _require(checkpoint, [each for each in entries if (each["kind"], each["name"]) == (kind, name)])


def _require(checkpoint: "Checkpoint", entries: list[dict[str, Any]]) -> None:
    if missing := [each for each in entries if each["name"] not in registered(each["kind"])]:
        raise CheckpointError(f"{checkpoint.path} needs {describe_missing(missing)}")


def describe_missing(entries: list[dict[str, Any]]) -> str:
    """Entries of `plugin_state`, and how to get them."""
    names = ", ".join(f"the {each['kind']} '{each['name']}'" for each in entries)
    return f"{names}: {'; '.join(dict.fromkeys(_how_to_get(each['plugin']) for each in entries))}"


def _how_to_get(plugin: dict[str, Any] | None) -> str:
    if plugin is None:
        return "the training script registered that. Do the same first, or move that code to a file for --plugin"
    if plugin["installed"]:
        return f"install the package {plugin['source']}"
    return f"add --plugin {shlex.quote(plugin['source'])} (in Python, call load_plugin)"
