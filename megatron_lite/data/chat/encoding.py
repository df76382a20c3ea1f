"""From conversations to token ids and labels."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from megatron_lite.config.data import ChatLoss
from megatron_lite.data.chat.conversation import SHAREGPT_ROLES, Conversation
from megatron_lite.data.chat.template import ChatTemplate, Span
from megatron_lite.data.chat.turns import Turns
from megatron_lite.data.encoding import Encoded
from megatron_lite.data.readers import Labelled
from megatron_lite.data.token_file import NOT_LEARNED
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.extras import import_extra

_USUAL_ROLES = ("system", "user", "assistant", "tool")


class ChatEncoder:
    def __init__(
        self, tokenizer: Tokenizer, loss: ChatLoss = "assistant", role: str = "assistant", ftfy: bool = False
    ) -> None:
        """`role` is the one that the model learns to speak for."""
        self.template, self._loss, self._role, self._ftfy = ChatTemplate(tokenizer), loss, role, ftfy
        _ = self.template.turn_ends  # a template that cannot work is refused now, and not as some record's fault

    def encode(self, conversations: Sequence[Conversation]) -> Encoded:
        encoded, nothing = list(map(self.encode_one, conversations)), np.empty(0, np.int32)
        return Encoded(
            np.concatenate([nothing, *(each.ids for each in encoded)]),
            np.array(list(map(len, encoded)), np.int64),
            np.concatenate([nothing, *(each.labels for each in encoded)]),
            [each.reward for each in conversations if each.reward is not None],
        )

    def encode_one(self, conversation: Conversation) -> Labelled:
        """The ids are those of transformers' `apply_chat_template`, unless a message spells a control token."""
        self._check_roles(conversation)
        if self._ftfy:
            fix = import_extra("ftfy", extra="ftfy", needed_for="--ftfy").fix_text
            messages = [each | {"content": fix(each["content"])} for each in conversation.messages]
            conversation = replace(conversation, messages=messages)
        turns = Turns(self.template, self.template.control.disguise(conversation))
        tokens = self.template.control.tokenize(turns.text)
        ids, (starts, ends) = np.array(tokens.ids, np.int32), np.array(tokens.offsets).reshape(-1, 2).T
        is_trained = np.zeros(len(ids), bool)
        for start, end in self._trained_spans(conversation, turns):
            # A token of spaces alone may have been trimmed to no width, at its end.
            is_trained |= (ends > start) & (np.minimum(starts, ends - 1) < end) & (start < end)
        is_trained[:1] = False  # nothing comes before it
        if not is_trained.any():
            raise DataError("there is nothing to train on: the chat template marks no token of this conversation")
        return Labelled(ids, np.where(is_trained, ids, np.int32(NOT_LEARNED)))

    def _trained_spans(self, conversation: Conversation, turns: Turns) -> list[Span]:
        if self._loss == "all":
            return [(0, len(turns.text))]
        messages = list(enumerate(conversation.messages))[conversation.first_trained :]
        numbers = [number for number, each in messages if each["role"] == self._role and each.get("weight") != 0]
        if not numbers:
            roles = ", ".join(
                dict.fromkeys(each["role"] + " of weight 0" * (each.get("weight") == 0) for _, each in messages)
            )
            raise DataError(f"there is nothing to train on: no turn has the role {self._role} (it has {roles})")
        numbers = numbers[-1:] if self._loss == "last_turn" else numbers
        marked = turns.marked_spans(numbers) if self._role == "assistant" else None
        return list(map(turns.span_of, numbers)) if marked is None else marked

    def _check_roles(self, conversation: Conversation) -> None:
        """Many templates print any role, so a misspelt one would pass, and its turns would not be trained."""
        for number, message in enumerate(conversation.messages if self._role == "assistant" else (), 1):
            if (role := message["role"]) in _USUAL_ROLES or self.template.names_role(role):
                continue
            if meant := get_close_matches(SHAREGPT_ROLES.get(role.lower(), role.lower()), _USUAL_ROLES, 1, 0.7):
                raise DataError(f"message {number} has the role {role!r}, which templates know as '{meant[0]}'")
