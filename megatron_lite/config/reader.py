"""Read one config file, as people really save it, into plain values that remember their lines."""

import codecs
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megatron_lite.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted after aliases are expanded

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS: dict[type[yaml.Node], set[str]] = {
    yaml.MappingNode: {"map"},
    yaml.SequenceNode: {"seq"},
    yaml.ScalarNode: {"str", "int", "float", "bool", "null", "timestamp", "value", "merge"},
}


class Setting(NamedTuple):
    value: Any
    origin: str
    """Where it was set, such as `model.yml, line 12`."""


class _Loader(yaml.SafeLoader):
    """YAML 1.1, in which `6e-4` would be a string."""


_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"^[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)[eE][-+]?[0-9]+$"), list("-+0123456789.")
)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path}: a config may hold at most {MAX_BYTES:,} bytes. Is this a data file?")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), None)
    if encoding is None and b"\0" in raw[:2]:  # UTF-16 without its mark
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_settings(text: str, source: str) -> list[tuple[str, Setting]]:
    """The top-level keys of a file, in order."""
    if source.endswith(".json"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and has no raw tab inside a string
    root = _compose(text, source)
    if root is None:
        raise ConfigError(f"{source}: the file holds no settings. Write `key: value` lines, or leave the file out.")
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{_place(source, root)}: expected `key: value` lines, with a space after each colon.")
    builder = _ValueBuilder(source)
    return [
        (key, Setting(builder.build(value, depth=1), _place(source, key_node)))
        for key, (key_node, value) in builder.entries(root, depth=0).items()
    ]


def parse_value(text: str, source: str) -> Any:
    node = _compose(text, source)
    return None if node is None else _ValueBuilder(source).build(node, depth=0)


def _place(source: str, located: yaml.Node | yaml.Event) -> str:
    assert located.start_mark is not None
    return f"{source}, line {located.start_mark.line + 1}"


def _compose(text: str, source: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):  # composing recurses, so the depth is checked first
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ConfigError(f"{_place(source, event)}: nested deeper than {MAX_DEPTH} levels. Flatten it.")
        return yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem or "not valid YAML"
        if "'\\t'" in problem:
            raise ConfigError(f"{source}, line {line}: YAML allows no tab here. Replace it with spaces.") from None
        advice = "Is a comma missing on the line before?" if "expected ','" in problem else "Mend the YAML there."
        raise ConfigError(f"{source}, line {line}: {error.context or 'not valid YAML'}: {problem}. {advice}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}, line {line}: holds a control character. Remove it.") from None
    except (ValueError, OverflowError) as error:  # an escape that names no character
        raise ConfigError(f"{source}: not valid YAML ({error}). Put backslashes in 'single quotes'.") from None


class _ValueBuilder:
    """Turns nodes into values. Only plain data can come out: no tag ever names a Python object."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._scalars = _Loader("")
        self._visited = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {key: self.build(value, depth + 1) for key, (_, value) in self.entries(node, depth).items()}
        self._visit(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self._scalar(node)

    def entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._visit(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "`<<` merges mappings only. Point it at one.")
        inherited: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._visit(key, depth)
            if key.tag == _TAG + "merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    inherited = self.entries(base, depth + 1) | inherited
            elif not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a name. Check the brackets.")
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self._error(key, f"'{key.value}' is given twice, first on line {first}. Keep one.")
            else:
                own[key.value] = (key, value)
        return inherited | own

    def _scalar(self, node: yaml.Node) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind in ("str", "timestamp", "value") or (kind in ("int", "float") and ":" in node.value):
            if re.search("[\ud800-\udfff]", node.value):
                raise self._error(node, "an escape gives half a character. Write the character itself.")
            return node.value  # YAML 1.1 would read 12:30 as 750
        if kind == "int" and re.fullmatch(r"[-+]?0[0-9_]+", node.value):
            raise self._error(node, f"YAML reads {node.value} as octal. Drop the leading zero, or put it in quotes.")
        try:
            return self._scalars.construct_object(node)
        except (yaml.YAMLError, ValueError, LookupError):
            raise self._error(node, f"'{node.value[:40]}' is not a valid {kind}. Mend it, or quote it.") from None

    def _visit(self, node: yaml.Node, depth: int) -> None:
        self._visited += 1
        if depth > MAX_DEPTH or self._visited > MAX_VALUES:
            raise self._error(
                node, f"expands beyond {MAX_VALUES:,} values or {MAX_DEPTH} levels. Write it without nested aliases."
            )
        if node.tag.removeprefix(_TAG) not in _PLAIN_TAGS[type(node)]:
            raise self._error(node, f"the tag {node.tag} is not allowed in a config. Write a plain value.")

    def _error(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{_place(self._source, node)}: {message}")
