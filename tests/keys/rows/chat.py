"""Conversations."""

from tests.keys.runs import served
from tests.keys.table import rows

CHATS = {"data_path": "../chats.jsonl", "chat_template": "plain", "seq_length": 64}
BARE = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"

ROWS = rows(served("train"), {"chat_template": BARE, "chat_loss": "last_turn"}, CHATS)
