"""What a Hugging Face model keeps beside its tokenizer: named tokens, a chat template, and the ids that stop it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from megatron_lite.utils.errors import DataError
from megatron_lite.utils.files import write_text_atomically

Finder = Callable[[str], Path | None]

SETTINGS_FILE, GENERATION_FILE, TEMPLATE_FILE = "tokenizer_config.json", "generation_config.json", "chat_template.jinja"
ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_CARRIED = ("chat_template", "padding_side")


@dataclass(frozen=True)
class Settings:
    named: Mapping[str, str] = field(default_factory=dict)
    """Tokens by their role, such as `pad_token`."""
    carried: Mapping[str, Any] = field(default_factory=dict)
    """Keys of `tokenizer_config.json` that only an export needs."""
    stop_ids: tuple[int, ...] = ()
    added_tokens: tuple[str, ...] = ()
    adds_bos: bool = False

    @classmethod
    def read(cls, find: Finder) -> Self:
        keys = _read_object(find(SETTINGS_FILE))
        if template := find(TEMPLATE_FILE):
            keys["chat_template"] = template.read_text(encoding="utf-8-sig")
        return cls.from_keys(keys, _read_object(find(GENERATION_FILE)).get("eos_token_id"))

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], eos_token_id: Any) -> Self:
        return cls(
            named={role: _spelling(keys[role]) for role in ROLES if keys.get(role)},
            carried={key: keys[key] for key in _CARRIED if keys.get(key)},
            stop_ids=as_ids(eos_token_id),
            added_tokens=tuple(map(_spelling, (keys.get("added_tokens_decoder") or {}).values())),
            adds_bos=keys.get("add_bos_token") is True,
        )

    def write(self, folder: Path) -> None:
        files = {SETTINGS_FILE: {**self.named, **self.carried}, GENERATION_FILE: {"eos_token_id": self.stop_ids}}
        for name, keys in files.items():
            if any(keys.values()):
                write_text_atomically(folder / name, json.dumps(keys, indent=2) + "\n")


def as_ids(value: Any) -> tuple[int, ...]:
    """transformers takes one id, a list, or null. Older models write -1 for none."""
    return tuple(id_ for id_ in (value if isinstance(value, list) else [value]) if type(id_) is int and id_ >= 0)


def _read_object(file: Path | None) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())} if file else {}
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{file} cannot be read as a JSON object ({error}). Mend it, or fetch it again.") from None


def _spelling(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
