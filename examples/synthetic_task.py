"""Write a synthetic task for post-training: conversations with random answers, and pairs that prefer the true one."""

import json
import random
import string
from pathlib import Path

draw = random.Random(0)
alphabets = draw.choices((string.digits, string.ascii_lowercase), k=2000)
words = list(dict.fromkeys("".join(draw.choices(alphabet, k=12)) for alphabet in alphabets))


def question(word: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Is {word} a number?"}]


def answer(agrees: bool) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": "Y" if agrees else "N"}]


def pair(word: str) -> dict[str, list[dict[str, str]]]:
    return {"prompt": question(word), "chosen": answer(word.isdigit()), "rejected": answer(not word.isdigit())}


files = {
    "chat.jsonl": [{"messages": question(word) + answer(draw.random() < 0.5)} for word in words[:800]],
    "pairs.jsonl": list(map(pair, words[800:1800])),
    "held-out.jsonl": list(map(pair, words[1800:])),
}
for name, rows in files.items():
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
