"""Read one config file, as people really save it, into plain values that remember their lines."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megatron_lite.config.syntax import MAX_DEPTH, TAG, Loader, compose, likely_cause, place, without_wrapping
from megatron_lite.utils.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_KEYS = 2000  # at the top level
MAX_VALUES = 200_000  # this and the next are counted after aliases are expanded
MAX_CHARACTERS = 20_000_000
MAX_DIGITS = 100

_PLAIN_TAGS: dict[type[yaml.Node], set[str]] = {
    yaml.MappingNode: {"map"},
    yaml.SequenceNode: {"seq"},
    yaml.ScalarNode: {"str", "int", "float", "bool", "null", "timestamp", "value", "merge"},
}


class Setting(NamedTuple):
    value: Any
    origin: str
    """Where it was set, such as `model.yml, line 12`."""


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path}: such a file may hold at most {MAX_BYTES:,} bytes. Is this a data file?")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_settings(text: str, source: str) -> list[tuple[str, Setting]]:
    """The top-level keys of a file, in order."""
    text = without_wrapping(text)
    root = compose(text, source)
    if root is None:
        raise ConfigError(f"{source}: the file holds no settings. Write `key: value` lines, or leave the file out.")
    if not isinstance(root, yaml.MappingNode):
        cause = likely_cause(text[root.start_mark.index :].partition("\n")[0])
        raise ConfigError(f"{place(source, root)}: {cause or 'expected `key: value` lines.'}")
    if len(root.value) > MAX_KEYS:
        raise ConfigError(f"{source}: a config may hold at most {MAX_KEYS:,} keys. Is this a data file?")
    builder = _ValueBuilder(source)
    return [
        (key, Setting(builder.build(value, depth=1), place(source, key_node)))
        for key, (key_node, value) in builder.entries(root, depth=0).items()
    ]


def parse_value(text: str, source: str) -> Any:
    """A value from the command line. There a # begins no comment, and a pattern such as *.mlp.* needs no quotes."""
    if re.match(r"\s*([*@%#]|[^\s\"'\[{].*\s#)", text):
        return text.strip()
    node = compose(text, source)
    return None if node is None else _ValueBuilder(source).build(node, depth=0)


class _ValueBuilder:
    """Turns nodes into values. Only plain data can come out: no tag ever names a Python object."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._scalars = Loader("")
        self._visited = self._characters = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {key: self.build(value, depth + 1) for key, (_, value) in self.entries(node, depth).items()}
        self._visit(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node)

    def entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._visit(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "`<<` merges mappings only. Point it at one.")
        inherited: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._visit(key, depth)
            if key.tag == TAG + "merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    inherited = self.entries(base, depth + 1) | inherited
            elif not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a name. Check the brackets.")
            else:
                self._check_key(key, value, is_in_braces=bool(node.flow_style))
                first, earlier = own.setdefault(key.value, (key, value))
                if earlier is not value and self.build(earlier, depth + 1) != self.build(value, depth + 1):
                    line = first.start_mark.line + 1
                    raise self._error(
                        key, f"'{key.value}' is given twice, with another value on line {line}. Keep one."
                    )
        return inherited | own

    def _check_key(self, key: yaml.ScalarNode, value: yaml.Node, is_in_braces: bool) -> None:
        if key.tag != TAG + "str" and not key.value[:1].isdigit():
            self._scalar(key)  # refuses a tag that does not fit
        if key.style is not None:
            return
        if odd := re.search("[\u200b-\u200f\u2060\ufeff\u00ad\u2010-\u2015\u2018-\u201e]", key.value):
            raise self._error(key, f"the key holds the character U+{ord(odd[0]):04X}, as pasted text can. Retype it.")
        if is_in_braces and key.value[:1].isdigit() and value.value == "":
            raise self._error(key, f"inside braces the comma before {key.value[:40]} ends the value. Put it in quotes.")
        if key.value.startswith("//"):
            raise self._error(key, "a comment in YAML begins with #.")

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        kind = node.tag.removeprefix(TAG)
        if kind in ("str", "timestamp", "value") or (kind in ("int", "float") and ":" in node.value):
            return self._text(node)  # YAML 1.1 would read 12:30 as 750
        if kind == "int" and len(node.value) > MAX_DIGITS:
            raise self._error(node, f"a whole number may have at most {MAX_DIGITS} digits. If it is a name, quote it.")
        if kind == "int" and re.fullmatch(r"[-+]?0[0-9_]+", node.value):
            raise self._error(node, f"YAML reads {node.value} as octal. Drop the leading zero, or put it in quotes.")
        try:
            return self._scalars.construct_object(node)
        except (yaml.YAMLError, ValueError, LookupError):
            raise self._error(node, f"'{node.value[:40]}' is not a valid {kind}. Mend it, or quote it.") from None

    def _text(self, node: yaml.ScalarNode) -> str:
        if node.style is None and re.fullmatch("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]", node.value):
            raise self._error(node, "the value is in typographic quotes. Use plain ones.")
        try:  # JSON writes a character beyond U+FFFF as two escapes
            return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._error(node, "an escape gives half a character. Write the character itself.") from None

    def _visit(self, node: yaml.Node, depth: int) -> None:
        self._visited += 1
        if depth > MAX_DEPTH or self._visited > MAX_VALUES:
            raise self._error(
                node, f"expands beyond {MAX_VALUES:,} values or {MAX_DEPTH} levels. Write it without nested aliases."
            )
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._characters > MAX_CHARACTERS:
            raise self._error(node, f"aliases of this expand the file beyond {MAX_CHARACTERS:,} characters. Use fewer.")
        if node.tag.removeprefix(TAG) not in _PLAIN_TAGS[type(node)]:
            raise self._error(node, f"the tag {node.tag} is not allowed in a config. Write a plain value.")

    def _error(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{place(self._source, node)}: {message}")
