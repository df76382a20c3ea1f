"""A conversation with a model, through its chat template."""

from datetime import datetime

from megatron_lite.data.chat.conversation import Conversation, Message
from megatron_lite.data.chat.template import ChatTemplate
from megatron_lite.data.readers.records import is_unicode
from megatron_lite.inference.loading import Loaded
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice


class Chat:
    def __init__(self, loaded: Loaded, system: str | None, reply_tokens: int) -> None:
        self._template = ChatTemplate(loaded.codec.tokenizer, datetime.now())
        self._template.stop_at_turn_ends()
        self._system = [] if system is None else [_message("system", system)]
        self._history: list[Message] = []
        context = loaded.predictor.context_length
        self._longest_prompt = None if loaded.predictor.is_unbounded else context - min(reply_tokens, context // 4)

    def prompt_for(self, question: str) -> list[int]:
        """The oldest exchanges give way when they would leave the reply too little room."""
        while True:
            messages = [*self._system, *self._history, _message("user", question)]
            tokens = self._template.encode_prompt(Conversation(messages))
            if not self._history or self._longest_prompt is None or len(tokens) <= self._longest_prompt:
                return tokens
            notice("the conversation has filled the model's context, so its oldest turns are left out from here on")
            del self._history[:2]

    def remember(self, question: str, reply: str) -> None:
        self._history += [_message("user", question), _message("assistant", reply)]


def _message(role: str, content: str) -> Message:
    if not is_unicode(content):
        raise UserError(f"the text {content[:40]!a} is not valid UTF-8. Convert it")
    return {"role": role, "content": content}
