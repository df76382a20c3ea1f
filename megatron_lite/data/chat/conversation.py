"""A conversation, and how the rows of published datasets are brought into the one form that templates read."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.data.readers.records import USUAL_KEYS, BadRecord, is_unicode
from megatron_lite.utils.notices import notice

Message = dict[str, Any]

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}

_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:')
_DEEPEST = 50  # levels of nesting
_EXAMPLE = '{"role": "user", "content": "..."}'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template, such as `enable_thinking`."""
    first_trained: int = 0
    """The messages before this one are only context."""
    reward: float | None = None

    def __len__(self) -> int:
        """In characters, which is how batches of records are sized."""
        return sum(1 + len(message["content"]) for message in self.messages)


def conversation_key(fields: Mapping[str, Any], chosen: str | None = None) -> str | None:
    """The field that holds a dataset's conversations, judged by its first row. None if the dataset is text."""
    if chosen is not None:
        return chosen if _are_messages(fields.get(chosen)) else None
    found = next((key for key in CONVERSATION_KEYS if key in fields), None)
    found = found or ("completion" if _are_messages(fields.get("completion")) else None)
    if found and (text := next((key for key in USUAL_KEYS if key in fields), None)):
        notice(f"the field '{text}' is read, and not the conversations in '{found}'. For those, set jsonl_key: {found}")
        return None
    return found


def conversation_of(fields: Mapping[str, Any], key: str, prompt_key: str | None = None) -> Conversation:
    """With `prompt_key`, `fields[key]` is the answer to that prompt, unless it has a user's message of its own."""
    if key not in fields:
        raise BadRecord(f"there is no key '{key}' (it has {', '.join(map(repr, list(fields)[:10])) or 'none'})")
    has_prompt = prompt_key is not None and fields.get(prompt_key) is not None
    messages, prompt = _messages(fields[key], key, "assistant" if has_prompt else None), []
    if has_prompt and prompt_key and all(message["role"] != "user" for message in messages):
        prompt = _messages(fields[prompt_key], prompt_key, "user")
    tools = [_structure(tool, "a tool", dict) for tool in _structure(fields.get("tools"), "'tools'", list)]
    variables = _structure(fields.get("chat_template_kwargs"), "'chat_template_kwargs'", dict)
    return Conversation(prompt + messages, tools or None, variables, len(prompt))


def _are_messages(value: Any) -> bool:
    """JSON text does not count: under a key that the config names, it has always been read as text."""
    return isinstance(value, list) and any(isinstance(each, dict) for each in value[:1])


def _messages(value: Any, key: str, role_of_text: str | None) -> list[Message]:
    if role_of_text and isinstance(value, str) and not _MESSAGES_AS_JSON.match(value):
        value = [{"role": role_of_text, "content": value}]
    if not (given := _structure(value, f"'{key}'", list)):
        raise BadRecord(f"'{key}' has no message")
    return [_message(each, f"message {number} of '{key}'") for number, each in enumerate(given, 1)]


def _message(given: Any, name: str) -> Message:
    message = _without_nulls(_structure(given, name, dict))
    if "role" not in message and isinstance(message.get("from"), str):
        speaker = message.pop("from")
        message = _without_nulls({"content": message.pop("value", None)}) | message
        message["role"] = SHAREGPT_ROLES.get(speaker, speaker)
    if not isinstance(message.get("role"), str) or not message["role"].strip():
        raise BadRecord(f"{name} has no 'role'; a message is like {_EXAMPLE}")
    if calls := _structure(message.pop("tool_calls", None), f"'tool_calls' in {name}", list):
        message["tool_calls"] = [_tool_call(call, f"a tool call in {name}") for call in calls]
    elif "content" not in message:
        raise BadRecord(f"{name} has no 'content'; a message is like {_EXAMPLE}")
    return message | {"content": _text(message.get("content", ""), message["role"], name)}


def _text(content: Any, role: str, name: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(each, dict) and type(each.get("text")) is str for each in content):
        return "".join(each["text"] for each in content)
    if role == "tool":  # a result may be any value
        return json.dumps(content, ensure_ascii=False)
    raise BadRecord(f"the 'content' of {name} is {content!r:.60}, and only text or a list of text parts can be read")


def _tool_call(given: Any, name: str) -> dict[str, Any]:
    """OpenAI's format has the arguments as JSON text, which a template would quote a second time."""
    call = _without_nulls(_structure(given, name, dict))
    if "function" not in call:
        call = {"type": "function", "function": call} | ({"id": call.pop("id")} if "id" in call else {})
    function = _without_nulls(_structure(call["function"], name, dict))
    if not isinstance(function.get("name"), str):
        raise BadRecord(f"{name} has no 'name'")
    arguments = _structure(function.get("arguments"), f"'arguments' of {name}", dict)
    return call | {"function": function | {"arguments": arguments}}


def _structure(value: Any, name: str, kind: type) -> Any:
    """A list or an object. Tables often hold one as JSON text, and null or "" for an empty one."""
    if isinstance(value, BadRecord):
        raise value
    try:
        loaded = json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        loaded = value
    if not isinstance(loaded, kind | None):
        raise BadRecord(f"{name} is {value!r:.60}, and not {'a list' if kind is list else 'a JSON object'}")
    _check_values(loaded, name, _DEEPEST)
    return loaded or kind()


def _check_values(value: Any, name: str, depth: int) -> None:
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, str) and not is_unicode(value):
        raise BadRecord(f"{name} holds half of a surrogate pair, which is no character")
    if isinstance(value, dict | list):
        if not depth:
            raise BadRecord(f"{name} is nested more than {_DEEPEST} levels deep")
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_values(each, name, depth - 1)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
