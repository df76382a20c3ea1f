"""What a Hugging Face model keeps beside its tokenizer: named tokens, chat templates and a generation config."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from megatron_lite.utils.errors import DataError
from megatron_lite.utils.files import write_text_atomically

Finder = Callable[[str], Path | None]

SETTINGS_FILE, GENERATION_FILE, TEMPLATE_FILE = "tokenizer_config.json", "generation_config.json", "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
CARRIED = ("chat_template", "response_template", "padding_side")
_NOT_DEFAULTS = ("eos_token_id", "transformers_version", "_from_model_config", "_commit_hash")


@dataclass(frozen=True)
class Settings:
    named: Mapping[str, str] = field(default_factory=dict)
    """Tokens by their role, such as `pad_token`."""
    carried: Mapping[str, Any] = field(default_factory=dict)
    """Keys of `tokenizer_config.json` that only an export needs."""
    stop_ids: tuple[int, ...] = ()
    generation: Mapping[str, Any] = field(default_factory=dict)
    """The other keys of `generation_config.json`, such as `temperature`."""
    added_tokens: tuple[str, ...] = ()
    adds_bos: bool = False

    @classmethod
    def read(cls, find: Finder) -> Self:
        keys = _read_object(settings := find(SETTINGS_FILE))
        files = (
            {file.stem: file for file in sorted(settings.parent.glob(f"{TEMPLATE_FOLDER}/*.jinja"))} if settings else {}
        )
        if default := find(TEMPLATE_FILE):
            files = {"default": default} | files
        if files:
            keys["chat_template"] = {name: file.read_text(encoding="utf-8-sig") for name, file in files.items()}
        return cls.from_keys(keys, _read_object(find(GENERATION_FILE)))

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], generation: Mapping[str, Any]) -> Self:
        carried = {key: keys[key] for key in CARRIED if keys.get(key)}
        if isinstance(templates := carried.get("chat_template"), dict):
            carried["chat_template"] = _as_written(templates)
        return cls(
            named={role: _spelling(token) for role, token in keys.items() if _names_a_token(role, token)},
            carried=carried,
            stop_ids=as_ids(generation.get("eos_token_id")),
            generation={
                key: value for key, value in generation.items() if value is not None and key not in _NOT_DEFAULTS
            },
            added_tokens=tuple(map(_spelling, (keys.get("added_tokens_decoder") or {}).values())),
            adds_bos=keys.get("add_bos_token") is True,
        )

    def over(self, older: "Settings") -> Self:
        """These, with whatever only `older` has."""
        carried = {**older.carried, **self.carried}
        if templates := {**older.templates, **self.templates}:
            carried["chat_template"] = _as_written(templates)
        return replace(
            self,
            named={**older.named, **self.named},
            carried=carried,
            stop_ids=tuple(dict.fromkeys((*older.stop_ids, *self.stop_ids))),
            generation={**older.generation, **self.generation},
        )

    def write(self, folder: Path) -> None:
        generation = {"eos_token_id": self.stop_ids, **self.generation}
        files = {SETTINGS_FILE: {**self.named, **self.carried}, GENERATION_FILE: generation}
        for name, keys in files.items():
            if any(keys.values()):
                write_text_atomically(folder / name, json.dumps(keys, indent=2) + "\n")

    def with_templates(self, templates: Mapping[str, str]) -> Self:
        return replace(self, carried={**self.carried, "chat_template": _as_written(templates)})

    @property
    def templates(self) -> dict[str, str]:
        written = self.carried.get("chat_template", [])
        return (
            {"default": written} if isinstance(written, str) else {each["name"]: each["template"] for each in written}
        )


def read_template_file(file: Path) -> dict[str, str]:
    """Jinja, or JSON with a `chat_template`. Line endings are Jinja's to read, and it takes all as newlines."""
    if file.suffix == ".json":
        return Settings.from_keys(_read_object(file), {}).templates
    try:
        raw = file.read_bytes()
        return {"default": raw.decode(json.detect_encoding(raw))}
    except (OSError, UnicodeError) as error:
        raise DataError(f"chat_template {file} cannot be read ({error}). Save it as UTF-8.") from None


def _as_written(templates: Mapping[str, str]) -> Any:
    """Chat templates by name, in the form of `tokenizer_config.json`."""
    if list(templates) == ["default"]:
        return templates["default"]
    return [{"name": name, "template": template} for name, template in templates.items()]


def as_ids(value: Any) -> tuple[int, ...]:
    """transformers takes one id, a list, or null. Older models write -1 for none."""
    return tuple(id_ for id_ in (value if isinstance(value, list) else [value]) if type(id_) is int and id_ >= 0)


def _read_object(file: Path | None) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())} if file else {}
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{file} cannot be read as a JSON object ({error}). Mend it, or fetch it again.") from None


def _names_a_token(key: str, value: Any) -> bool:
    """A model may have roles of its own, such as `eot_token`, for its chat template to use."""
    return key.endswith("_token") and bool(
        value.get("content") if isinstance(value, dict) else isinstance(value, str) and value
    )


def _spelling(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
