"""Conversations, templates in the styles that published ones have, and a tokenizer for them."""

import json
from itertools import groupby
from pathlib import Path

import tokenizers

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data import load_tokenizer

PROMPT = "{{ '<|start|>assistant\\n' if add_generation_prompt }}"
CHATML = "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' + m.content + '<|end|>\\n' }}{% endfor %}" + PROMPT


def messages(*turns):
    """The user and the assistant in turn, unless a turn is (role, text)."""
    roles = iter(["user", "assistant"] * len(turns))
    pairs = [(next(roles), each) if isinstance(each, str) else each for each in turns]
    return [{"role": role, "content": text} for role, text in pairs]


def sums(count):
    """Of one to three exchanges."""
    exchanges = [[(f"{n + k}+{k}?", f"{n + 2 * k}{'!' * (n % 5)}") for k in range(1 + n % 3)] for n in range(count)]
    return [{"messages": messages(*(text for pair in each for text in pair))} for each in exchanges]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_tokenizer(folder, template=CHATML):
    """Bytes, with merges that join a line's end or a space to what follows."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ċ", "Ċ"), ("Ġ", "Y"), ("<", "|")]
    vocabulary = {token: id_ for id_, token in enumerate([*alphabet, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|start|>", "<|end|>"])
    backend.add_tokens(["<think>", "</think>"])
    Path(folder).mkdir(exist_ok=True)
    backend.save(f"{folder}/tokenizer.json")
    settings = {"eos_token": "<|endoftext|>", "chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(TokenizerConfig(vocab_file=str(folder)))


def trained_texts(tokenizer, ids, labels):
    runs = groupby(zip(ids, labels, strict=True), lambda pair: pair[1] >= 0)
    return [tokenizer.decode([id_ for id_, _ in run]) for is_trained, run in runs if is_trained]
