"""Word a problem with the config so that it names the file, the key and the fix."""

from collections.abc import Iterable, Mapping, Sequence

from pydantic_core import ErrorDetails

from megatron_lite.config.reader import Setting
from megatron_lite.config.section import KeyProblem, Section, inner_section
from megatron_lite.config.spelling import NAMES_ELSEWHERE, nearest_key


def about_keys(keys: Sequence[str], message: str, settings: Mapping[str, Setting]) -> str:
    origins = [(key, settings.get(key.split(".")[0])) for key in keys]
    places = [f"{key} ({setting.origin})" for key, setting in origins if setting] or keys
    return f"{' and '.join(places)}: {message}{'' if message.endswith(('?', '.')) or chr(10) in message else '.'}"


def unknown_key(key: str, known: Iterable[str]) -> str:
    if nearest := nearest_key(key, known) or NAMES_ELSEWHERE.get(key.lower()):
        return f"unknown key. Did you mean '{nearest}'?"
    return (
        "unknown key. If it is a plugin's, add --plugin. If it comes from a fork of GPT-NeoX, removing it may change "
        "the model or its training"
    )


def invalid_value(error: ErrorDetails, section: type[Section], settings: Mapping[str, Setting]) -> str:
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        return about_keys(cause.keys, str(cause), settings)
    path, owner = _locate(error["loc"], section)
    if error["type"] == "extra_forbidden":
        message = unknown_key(str(error["loc"][-1]), owner.model_fields)
    elif error["type"] == "missing":
        message = "a value is missing; add it"
    elif cause is not None:
        message = str(cause)
    else:
        expected = "should be a block of keys" if error["type"] == "model_type" else error["msg"]
        shown = "" if isinstance(error["input"], dict) else f", not {error['input']!r:.60}"
        message = expected.replace("Input should", "should").replace("a valid tuple", "a list") + shown
    return about_keys([".".join(path)] if path else list(section.model_fields), message, settings)


def _locate(location: tuple[int | str, ...], section: type[Section]) -> tuple[list[str], type[Section]]:
    """The keys on the way to an error, without list positions, and the section that holds the last of them."""
    path: list[str] = []
    for part in map(str, location):
        path.append(part)
        field = section.model_fields.get(part)
        if field is None or (inner := inner_section(field)) is None:
            break
        section = inner
    return path, section
