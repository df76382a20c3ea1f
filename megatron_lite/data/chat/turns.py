"""Find where a turn lies in a rendered conversation.

Rendering ever longer prefixes does not tell, since a template may rewrite earlier turns. So each message gets an
anchor, a private-use mark after its last word, which the template carries to wherever it puts that message. A turn
begins where the prompt for it would end, counted from the anchor before. It ends with the first end token after its
own anchor.
"""

import re
from dataclasses import replace
from itertools import takewhile

from megatron_lite.data.chat.conversation import Conversation, Message
from megatron_lite.data.chat.template import ChatTemplate, Span
from megatron_lite.utils.errors import DataError

_ANCHOR = re.compile("\U000ffffc(\\d+)\U000ffffd")


class Turns:
    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template, self._conversation = template, conversation
        self.text = template.render(conversation)
        self._ends = re.compile("|".join(map(re.escape, [*template.turn_ends, *template.stop_tokens])))

        messages = conversation.messages
        self._anchored = [_with_anchor(message, number) for number, message in enumerate(messages)]
        text, self._anchors = self._render(self._anchored)
        if text != self.text:  # the template looks at how some message ends, so that one must do without
            for number, anchored in enumerate(self._anchored):
                if self._render([*messages[:number], anchored, *messages[number + 1 :]])[0] != self.text:
                    self._anchored[number] = messages[number]
            _, self._anchors = self._render(self._anchored)
        for number, message in enumerate(messages):
            if self._anchored[number] is not message and number not in self._anchors:
                what = "the tool calls of " * ("tool_calls" in message)
                raise DataError(f"the chat template leaves out {what}message {number + 1} (role {message['role']})")

    def span_of(self, number: int) -> Span:
        """Of a message: what the model would generate, with the end token."""
        start, own = self._start(number), self._anchors.get(number, 0)
        following = min((at for other, at in self._anchors.items() if other > number), default=len(self.text))
        if (end := self._ends.search(self.text, max(start, own), following)) is None:
            raise DataError(
                f"the chat template does not end message {number + 1} with {' or '.join(self._template.turn_ends)}"
            )
        return start, end.end()

    def marked_spans(self, numbers: list[int]) -> list[Span] | None:
        """The spans that the template marks for some messages, each with its end token. None if it marks none."""
        if not self._template.has_marks(self._conversation):
            return None
        marked, spans = self._template.marked_spans(self._conversation), []
        for number in numbers:
            start, end = self.span_of(number)
            own = [span for span in marked if span[0] < end and span[1] > start]
            spans += [*own, (own[-1][1], end)] if own else []
        return spans

    def _start(self, number: int) -> int:
        before, role = self._anchored[:number], self._anchored[number]["role"]
        if before and role == "assistant":
            prompt, anchors = self._render(before, prompt=True)
        else:  # templates have no prompt for these
            prompt, anchors = self._render([*before, _with_anchor({"role": role, "content": "Z"}, number)])
            prompt = prompt[: anchors.pop(number, 1) - 1]
        last = max(anchors.keys() & self._anchors.keys(), key=self._anchors.__getitem__, default=None)
        if last is None:
            return self._agreement(prompt, 0)
        return self._agreement(prompt[anchors[last] :], self._anchors[last])

    def _agreement(self, expected: str, position: int) -> int:
        """How far the text goes on as expected from a position. Half of a control token does not count."""
        length = next(
            (n for n, each in enumerate(expected) if not self.text.startswith(each, position + n)), len(expected)
        )
        begun = takewhile(lambda token: token.start() < length, self._template.control.pattern.finditer(expected))
        return position + next((token.start() for token in begun if token.end() > length), length)

    def _render(self, messages: list[Message], prompt: bool = False) -> tuple[str, dict[int, int]]:
        """The text without anchors, and where each message's first one stood in it."""
        parts = _ANCHOR.split(self._template.render(replace(self._conversation, messages=messages), prompt))
        anchors: dict[int, int] = {}
        position = 0
        for text, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(text)
            anchors.setdefault(int(number), position)
        return "".join(parts[::2]), anchors


def _with_anchor(message: Message, number: int) -> Message:
    """Before any final whitespace, which a template may trim. An empty message gets none."""
    anchor = f"\U000ffffc{number}\U000ffffd"
    if "tool_calls" in message:
        *earlier, last = message["tool_calls"]
        function = last["function"] | {"name": last["function"]["name"] + anchor}
        return message | {"tool_calls": [*earlier, last | {"function": function}]}
    words = message["content"].rstrip()
    return message | {"content": words + anchor + message["content"][len(words) :]} if words else message
