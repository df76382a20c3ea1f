"""The config that all rows start from, and the files that they name as `../NAME`, each made when it is first needed."""

import json
import re
import struct
from contextlib import chdir
from itertools import accumulate
from pathlib import Path

import yaml

from megatron_lite.config import load_config
from tests.chat.samples import sums
from tests.support import write_corpus

SMALL = {
    "num_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "pos_emb": "rotary",
    "seq_length": 8,
    "max_position_embeddings": 64,
    "init_method_std": 0.2,
    "tokenizer_type": "CharLevelTokenizer",
    "data_path": "../corpus.jsonl",
    "split": "8,1,1",
    "optimizer": {"type": "adam", "params": {"lr": 0.01}},
    "train_batch_size": 4,
    "train_iters": 3,
    "eval_iters": 0,
}
TRUNK = {"train_iters": 6, "checkpoint_factor": 2, "exit_interval": 4, "save": "../trunk"}
"""The run in `../trunk`, which has left steps 2 and 4."""


def config(keys):
    return load_config([], SMALL | keys)


def make_inputs(keys):
    for name in re.findall(r'"\.\./([\w.-]+)', json.dumps(SMALL | keys)):
        if not list(Path("..").glob(f"{name}*")):
            INPUTS[name](Path("..", name))


def _text(text):
    return lambda path: path.write_text(text)


def _records(records):
    return _text("".join(json.dumps(each) + "\n" for each in records))


def _pair(documents):
    def write(prefix):
        count, lengths = len(documents), [len(each) for each in documents]
        offsets = [4 * start for start in accumulate([0, *lengths[:-1]])]
        tables = struct.pack(f"<{count}i{count}q{count + 1}q", *lengths, *offsets, *range(count + 1))
        Path(f"{prefix}.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, count, count + 1) + tables)
        Path(f"{prefix}.bin").write_bytes(b"".join(struct.pack(f"<{len(each)}i", *each) for each in documents))

    return write


def _vocabulary(first_id):
    tokens = ["<|endoftext|>", "<a>", "<b>", *"0123456789timesY.Ġ", "ti", "es"]
    return {token: (first_id + number) % len(tokens) for number, token in enumerate(tokens)}


def _tasks(documents):
    def write(folder):
        folder.mkdir()
        _records({"question": f"{n} times", "answer": f" {n % 7}"} for n in range(documents))(folder / "data.jsonl")
        files = {"data_files": {"test": str(folder.resolve() / "data.jsonl")}, "cache_dir": str(folder.resolve())}
        common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "fewshot_split": "test"}
        common |= {"doc_to_text": "question", "doc_to_target": "answer"}
        writing = {"output_type": "generate_until", "generation_kwargs": {"until": ["never"], "max_gen_toks": 2}}
        for name, keys in {"cloze": {"output_type": "loglikelihood"}, "writing": writing}.items():
            (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | keys))

    return write


def _trunk(path):
    from tests.keys.runs import trained

    Path("../making-trunk").mkdir()
    with chdir("../making-trunk"):
        trained(TRUNK)


_IDS = [[1 + (7 * n + k) % 200 for k in range(5 + n % 4)] for n in range(20)]

INPUTS = {
    "corpus.jsonl": lambda path: write_corpus(path.parent, path.name, documents=60),
    "short.jsonl": _records({"text": "abcdefghijkl"[: 2 + 2 * (n % 6)], "title": f"Title {n}"} for n in range(18)),
    "labelled.jsonl": _records({"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in _IDS),
    "chats.jsonl": _records(sums(9)),
    "ids": _pair(_IDS),
    "labels": _pair([[-100, -100, *ids[2:]] for ids in _IDS]),
    "other-ids": _pair([ids[::-1] for ids in _IDS]),
    "rewards": _pair([[(-1) ** n] for n in range(20)]),
    "other-rewards": _pair([[-((-1) ** n)] for n in range(20)]),
    "bare.bin": lambda path: path.write_bytes(struct.pack("<120I", *range(1, 121))),
    "vocabulary.json": _text(json.dumps(_vocabulary(0))),
    "shifted.json": _text(json.dumps(_vocabulary(1))),
    "merges.txt": _text("#version: 0.2\nt i\n"),
    "more-merges.txt": _text("#version: 0.2\nt i\ne s\n"),
    "prompts.txt": _text("1 times;2 times\n3 times\n"),
    "questions.txt": _text("Why?\n"),
    "two-hosts": _text("127.0.0.1 slots=2\n127.0.0.2 slots=2\n"),
    "one-host": _text("127.0.0.1 slots=2\n"),
    "tasks": _tasks(3),
    "more-tasks": _tasks(4),
    "trunk": _trunk,
}
