"""A tokenizer's chat template. transformers renders it, in its sandbox."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from megatron_lite.data.chat.control_tokens import ControlTokens
from megatron_lite.data.chat.conversation import Conversation
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.extras import import_extra

Span = tuple[int, int]

FIXED_DAY = datetime(2024, 7, 26)
"""The date that templates are told, so that tokens do not depend on the day. Llama 3's has it as its default."""

_HAS_MARKS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_OWN_ARGUMENTS = {
    *("conversations", "messages", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}
_ANSWER, _QUESTION = "Zanswer", "Zquestion"  # words that no template has


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, day: datetime = FIXED_DAY) -> None:
        self.tokenizer, templates = tokenizer, tokenizer.settings.templates
        if "default" not in templates:
            raise DataError(
                "The tokenizer has no chat template. Set chat_template (--chat-template on the command line) to "
                "`plain`, which suits any tokenizer, to a Jinja file, or to a chat model's folder or name."
            )
        self._templates = {name: _telling_the_date(text, day) for name, text in templates.items()}
        self._named_tokens = tokenizer.named_tokens
        self.control = ControlTokens(tokenizer, "".join(templates.values()))

    def has_marks(self, conversation: Conversation) -> bool:
        """Whether `{% generation %}` says what the model writes."""
        return _HAS_MARKS.search(self._text_for(conversation)) is not None

    def names_role(self, role: str) -> bool:
        return any(f"{quote}{role}{quote}" in self._templates["default"] for quote in "'\"")

    def render(self, conversation: Conversation, prompt: bool = False, unfinished: bool = False) -> str:
        """With `prompt`, the text ends by opening the assistant's turn. An `unfinished` last turn is left open."""
        return self._render(conversation, add_generation_prompt=prompt, continue_final_message=unfinished)[0][0]

    def marked_spans(self, conversation: Conversation) -> list[Span]:
        return self._render(conversation, return_assistant_tokens_mask=True)[1][0]

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        return self.control.tokenize(self.render(self.control.disguise(conversation), prompt=True)).ids

    @cached_property
    def turn_ends(self) -> list[str]:
        """The tokens that end an assistant's turn: the last turn, and one that a user answers."""
        turns = [("user", "Hello"), ("assistant", _ANSWER), ("user", _QUESTION)]
        messages = [{"role": role, "content": content} for role, content in turns]
        ends: list[str] = []
        for length in (3, 2):
            after = self.render(Conversation(messages[:length])).partition(_ANSWER)[2].partition(_QUESTION)[0]
            tokens = self.control.pattern.findall(after)
            if self.control.pattern.match(after.lstrip()):
                ends.append(next((token for token in tokens if token in (ends or self.stop_tokens)), tokens[0]))
        if not ends:
            raise DataError(
                f"The chat template ends a turn with {after.strip()[:40]!r}, which is not a special token of this "
                "tokenizer, so the model could not stop. Set chat_template: plain, which needs no new token, or give "
                "the model a tokenizer that has the template's tokens (see docs/chat.md)."
            )
        return list(dict.fromkeys(ends))

    @property
    def stop_tokens(self) -> list[str]:
        return [token for token, id_ in self.control.ids.items() if id_ in self.tokenizer.stop_ids]

    def stop_at_turn_ends(self) -> None:
        """Make them stop tokens of the tokenizer, and so of the checkpoints and exports that carry it."""
        ids = dict.fromkeys((*(self.control.ids[token] for token in self.turn_ends), *self.tokenizer.stop_ids))
        if set(ids) != set(self.tokenizer.stop_ids):
            self.tokenizer.settings = replace(self.tokenizer.settings, stop_ids=tuple(ids))

    def _text_for(self, conversation: Conversation) -> str:
        return self._templates.get("tool_use" if conversation.tools else "default", self._templates["default"])

    def _render(self, conversation: Conversation, **options: bool) -> Any:
        library = import_extra("transformers.utils.chat_template_utils", extra="hf", needed_for="A chat template")
        text = self._text_for(conversation)
        if conversation.tools and not re.search(r"\btools\b", text):
            raise DataError("the chat template has no place for 'tools'; choose one that has, such as `plain`")
        variables: Mapping[str, Any] = self._named_tokens | conversation.variables
        if taken := _OWN_ARGUMENTS & variables.keys():
            raise DataError(f"'chat_template_kwargs' cannot set '{min(taken)}'")
        try:
            return library.render_jinja_template(
                [conversation.messages], conversation.tools, chat_template=text, **options, **variables
            )
        except Exception as error:  # a template can raise anything
            if type(error).__name__ == "TemplateSyntaxError":
                raise DataError(f"The chat template is not valid Jinja: {error}") from None
            roles = ", ".join(message["role"] for message in conversation.messages[:8])
            raise DataError(f"the chat template refuses a conversation of {roles}: {error!s:.200}") from None


def _telling_the_date(template: str, day: datetime) -> str:
    """transformers passes a template no function of ours, so a macro hides the one that reads the clock."""
    if "strftime_now" not in template:
        return template
    fields = "".join(f"|replace('%{code}', '{day.strftime(f'%{code}')}')" for code in "aAbBdHIjmMpSyY")
    fields += f"|replace('%-d', '{day.day}')|replace('%F', '{day:%Y-%m-%d}')"
    return "{% macro strftime_now(format) %}{{ format" + fields + " }}{% endmacro %}\n" + template
