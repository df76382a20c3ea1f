"""YAML text to nodes. What an editor or a web page does to a file is read through, and a mistake is put on its line."""

import re

import yaml

from megatron_lite.utils.errors import ConfigError

MAX_DEPTH = 32
TAG = "tag:yaml.org,2002:"

_SPACES = frozenset("\t\u00a0\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B))))
_INDENTING_TAB = re.compile(r"^ *(\t)[ \t]*+[^\s#]", re.MULTILINE)

_CAUSES = {
    r"^(<{7}|={7}|>{7})": "this is a marker of a merge conflict. Resolve it",
    r"^\s*(//|/\*|;)|\s//\s": "a comment in YAML begins with #",
    r"[\u2018\u201c\u201d\u201e]": "this line has typographic quotes. Use plain ones",
    r"^\s*[\w\"'.-]+\s*\uff1a": "this line has a full-width colon. Use a plain one, and a space",
    r"^\s*[\w\"'.-]+\s*=": "write `key: value`, not `key = value`",
    r"^\s*[\w.-]+:[^\s/]": "put a space after the colon",
    r"^\s*[\w.-]+(\s+[^\s:#]+)?\s*$": "this line has no colon. Write `key: value`",
}
"""What to look for on the line where the parser stopped and on the line before, which it took to be continued."""

_ADVICE = {
    "unknown escape": "Put text with backslashes in 'single quotes'.",
    "hexadecimal": "Put text with backslashes in 'single quotes'.",
    "alias": "Put a value that begins with * in quotes.",
    "cannot start any token": "Put the value in quotes.",
    "mapping values": "Check the indentation, and put a value that holds a colon in quotes.",
    "but found ','": "Commas between keys need braces around the whole file.",
    "<block end>": "Check the indentation.",
}


class Loader(yaml.SafeLoader):
    """YAML 1.1 with `6e-4` as a number, and with tabs and no-break spaces as spaces between tokens."""

    def __init__(self, text: str) -> None:
        self._indenting_tabs = {match.start(1) for match in _INDENTING_TAB.finditer(text)}
        super().__init__(text)

    def peek(self, index: int = 0) -> str:
        """The scanner decides by this, and copies values from the text itself, so they keep their characters."""
        character: str = self.buffer[self.pointer + index]
        if character not in _SPACES or (not self.flow_level and self.pointer + index in self._indenting_tabs):
            return character  # how many spaces a tab stands for decides the nesting
        return " "


Loader.add_implicit_resolver(
    TAG + "float", re.compile(r"^[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)[eE][-+]?[0-9]+$"), list("-+0123456789.")
)


def place(source: str, located: yaml.Node | yaml.Event) -> str:
    assert located.start_mark is not None
    return f"{source}, line {located.start_mark.line + 1}"


def without_wrapping(text: str) -> str:
    """Blank what came along with a pasted or concatenated file. Every line keeps its number."""
    text = re.sub(r"(?m)^(```\w*[ \t]*$|[\ufeff\u200b]+)", "", text)
    if re.match(r"(\s|(#|//).*)*+\{", text):  # JSON, or GPT-NeoX's style
        text = re.sub(r"(?m)^[ \t]*+(//.*)?", "", text)
    return text


def compose(text: str, source: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text, Loader):  # composing recurses, so the depth is checked first
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ConfigError(f"{place(source, event)}: nested deeper than {MAX_DEPTH} levels. Flatten it.")
        documents = [node for node in yaml.compose_all(text, Loader) if node.value != "" or node.tag != TAG + "null"]
    except yaml.MarkedYAMLError as error:
        line, message = _explain(error, text.split("\n"))
        raise ConfigError(f"{source}, line {line + 1}: {message}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}, line {line}: holds a control character. Remove it.") from None
    except (ValueError, OverflowError) as error:  # an escape that names no character
        raise ConfigError(f"{source}: not valid YAML ({error}). Put backslashes in 'single quotes'.") from None
    if len(documents) > 1:
        raise ConfigError(f"{place(source, documents[1])}: a config is a single document. Remove the --- above.")
    return documents[0] if documents else None


def likely_cause(line: str) -> str | None:
    line = re.split(r"(?<!\S)#", line[:1000])[0]
    return next((f"{cause}." for pattern, cause in _CAUSES.items() if re.search(pattern, line)), None)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    """The line at fault, from 0, and what is wrong with it. The parser often notices a line or more later."""
    context, problem = error.context or "", error.problem or "not valid YAML"
    stopped = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    begun = min(error.context_mark.line, stopped) if error.context_mark else stopped
    before = next((n for n in reversed(range(stopped)) if lines[n].strip()[:1] not in ("", "#")), stopped)
    if "'\\t'" in problem:
        return stopped, "this line is indented with a tab, which YAML does not allow. Use spaces."
    if "quoted scalar" in context and "unexpected" in problem:
        return begun, "a quote is opened here and never closed."
    suspects = [begun] if "simple key" in context else [before, stopped]
    for line in suspects:
        if cause := likely_cause(lines[line]):
            return line, cause
    if "simple key" in context:
        return begun, "expected `key: value`, with a space after the colon."
    for line in suspects:
        if re.search(r'^[^"#]*("[^"]*"[^"#]*)*"[^"]*$', lines[line][:1000]) and "escape" not in problem:
            return line, "a quote is opened here and never closed."
    if "flow" in context and "expected ','" in problem:
        is_a_value = not lines[begun].lstrip().startswith("{")
        has_gone_on = begun < stopped and "':'" in problem and _indent(lines[stopped]) <= _indent(lines[begun])
        if "<stream end>" in problem or (is_a_value and has_gone_on):
            return begun, "a bracket is opened here and never closed."
        return stopped, f"{problem}. Is a comma missing{f' at the end of line {before + 1}' * (before < stopped)}?"
    advice = next((text for words, text in _ADVICE.items() if words in context + problem), "Mend the YAML there.")
    return stopped, f"{context or 'not valid YAML'}: {problem}. {advice}"
