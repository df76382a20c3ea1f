"""The one place that recognises credentials, and takes them out of what is shown, stored or sent."""

import os
import re
from typing import Any

HIDDEN = "<hidden>"
_SHORTEST_SECRET = 8  # a shorter value of a variable is a flag, such as USE_TOKEN=1

_CERTAIN_NAME = re.compile(r"(^|_)(key|key_id|token|secret|password|passwd)$", re.I)
_LIKELY_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|signature|connection_?string|webhook|cookie"
    r"|(api|access|auth|private|account|session|hf|sas)[_-]?(key|token)(?!s|iz)",
    re.I,
)
_POSSIBLE_NAME = re.compile(r"(key|key_?id|token|auth|[_-](pwd|pass|pat))$", re.I)

_URL_PASSWORD = r"(?<=://)[^/\s:]*:[^/\s]*(?=@)"
_URL_USER = r"(?:(?<=https://)|(?<=http://))[^/\s]+(?=@)"  # often a token
_URL_QUERY = re.compile(r"""((?:://|(?<!\S)/)[^\s?]{0,4096}\?)[\w.%-]+=(?:[^\s'"]*[^\s'".,:;)])?""")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)(=['"]?|['"]: ?['"])([^\s,;'"]+)""")
_SECRET = re.compile(
    "|".join(
        (
            _URL_PASSWORD,
            _URL_USER,
            r"\bA[KS]IA[0-9A-Z]{16}\b",  # AWS
            r"\bhf_[A-Za-z0-9]{30,}",
            r"\bwandb_v1_\w+",
            r"(?<=key )[0-9a-f]{40}\b",  # W&B's older keys, which elsewhere cannot be told from a git revision
            r"\bsk-(?:(?:proj|ant)-[\w-]{20,}|[A-Za-z0-9]{32,})",
            r"\b(?:gh[pousr]|github_pat)_\w{30,}",
            r"(?<=Bearer )[\w.~+/=-]{8,}",
        )
    )
)


def redact(text: str) -> str:
    """Hide what has the form of a credential, and the values of this process's variables that are named like one."""
    known = (value for name, value in os.environ.items() if len(value) >= _SHORTEST_SECRET and _may_be_secret(name))
    for value in sorted(known, key=len, reverse=True):
        if value in text and not os.path.exists(value):  # HF_TOKEN_PATH only says where the secret is
            text = text.replace(value, HIDDEN)
    text = _URL_QUERY.sub(rf"\1{HIDDEN}", _SECRET.sub(HIDDEN, text))
    return _ASSIGNMENT.sub(_redact_assignment, text)


def redact_data(data: Any, by_name: bool = False) -> Any:
    """`redact` every string of JSON data. `by_name` also hides values whose keys are named like credentials."""
    if isinstance(data, dict):
        return {
            key: _hide(value) if by_name and _may_be_secret(str(key)) else redact_data(value, by_name)
            for key, value in data.items()
        }
    if isinstance(data, list | tuple):
        return [redact_data(item, by_name) for item in data]
    return redact(data) if isinstance(data, str) else data


def holds_credential(data: Any) -> bool:
    """Whether that is beyond doubt, so that a config may be refused for it. Redaction hides much more."""
    if isinstance(data, dict):
        return any(_CERTAIN_NAME.search(str(key)) or holds_credential(value) for key, value in data.items())
    return isinstance(data, str) and bool(re.search(_URL_PASSWORD, data) or _URL_QUERY.search(data))


def _may_be_secret(name: str) -> bool:
    return bool(_LIKELY_NAME.search(name) or _POSSIBLE_NAME.search(name))


def _hide(value: Any) -> Any:
    return value if value is None or isinstance(value, bool) else HIDDEN


def _redact_assignment(match: re.Match[str]) -> str:
    """HF_TOKEN=... and api_key=... are hidden; jsonl_key=text and the KEY=VALUE of a usage line are not."""
    name, sign, value = match.groups()
    is_variable = name.isupper() and name != "KEY"
    if _LIKELY_NAME.search(name) or (is_variable and _may_be_secret(name)):
        return f"{name}{sign}{HIDDEN}"
    # The value may be an assignment itself, as in --export=HF_TOKEN=...
    inner = _ASSIGNMENT.sub(_redact_assignment, value) if value.count("=") < 100 else HIDDEN
    return f"{name}{sign}{inner}"
