"""Write a synthetic task for post-training: conversations with random answers, and pairs that prefer the true one."""

import json
import random
from pathlib import Path

draw = random.Random(0)
numbers = draw.sample(range(1000, 10000), 4500)


def question(number: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Is {number} even?"}]


def answer(is_even: bool) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": "Yes." if is_even else "No."}]


def pair(number: int) -> dict[str, object]:
    return {"prompt": question(number), "chosen": answer(number % 2 == 0), "rejected": answer(number % 2 == 1)}


files = {
    "chat.jsonl": [{"messages": question(number) + answer(draw.random() < 0.5)} for number in numbers[:1000]],
    "pairs.jsonl": list(map(pair, numbers[1000:4000])),
    "held-out.jsonl": list(map(pair, numbers[4000:])),
}
for name, rows in files.items():
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
