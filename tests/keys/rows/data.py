"""The tokenizer and the data."""

from pathlib import Path
from unittest.mock import patch

from tests.keys.runs import ends_with, metric, names_in, opened, served
from tests.keys.table import Observation, row, rows


def times_the_tokens_are_opened(keys):
    with patch.object(Path, "open", autospec=True, side_effect=Path.open) as spy:
        opened(keys)
    return sum(call.args[0].suffix == ".bin" for call in spy.call_args_list)


def listed(**keys):
    return {"data_path": None, "split": None, "eval_iters": 1, "train_data_paths": "../ids"} | keys


TRAIN = served("train")
BPE = {"tokenizer_type": "GPT2BPETokenizer", "vocab_file": "../vocabulary.json", "merge_file": "../merges.txt"}
SHORT = {"data_path": "../short.jsonl"}
TWO = ["../corpus.jsonl", "../short.jsonl"]
BLEND = listed(train_data_paths=TWO, valid_data_paths=TWO, test_data_paths=TWO)
IDS = listed(valid_data_paths="../ids", test_data_paths="../ids")
SCORED = {"eval_iters": 1, "valid_sets": {"held": "../short.jsonl"}}
OTHER_DATA = {"load": "../trunk", "save": "saved", "train_iters": 6} | SHORT

ROWS = [
    *rows(
        TRAIN,
        {
            "tokenizer_type": "CharLevelTokenizer",
            "vocab_file": "../shifted.json",
            "merge_file": "../more-merges.txt",
            "eod_token": "<a>",
        },
        BPE,
    ),
    row("bos_token", "<b>", TRAIN, BPE | {"bos_token": "<a>", "prepend_bos": True}),
    row("prepend_bos", True, TRAIN, BPE | {"bos_token": "<a>"}),
    *rows(TRAIN, {"data_path": "../short.jsonl", "split": "1,1,1", "data_seed": 5, "seq_length": 4}),
    *rows(TRAIN, {"pack_impl": "unpacked", "jsonl_key": "title", "append_eod": False}, SHORT),
    row("allow_chopped", False, TRAIN, SHORT | {"pack_impl": "unpacked"}),
    *(
        each
        for split in ("train", "valid", "test")
        for each in (
            row(f"{split}_data_paths", "../short.jsonl", served(split), IDS),
            row(f"{split}_label_data_paths", "../labels", served(split), IDS),
            row(f"{split}_data_weights", [1, 9], served(split), BLEND),
        )
    ),
    *rows(metric("validation/held/lm_loss"), {"valid_sets": {"held": "../ids"}, "valid_tokens": 20}, SCORED),
    *(
        row(f"data_stages.{key}", value, TRAIN, BLEND | {"data_stages": {"train_data_weights": [0, 1]} | start})
        for key, value, start in (
            ("from_step", 3, {"from_step": 2}),
            ("from_tokens", 64, {"from_tokens": 32}),
            ("train_data_weights", [1, 0], {"from_step": 2}),
        )
    ),
    row("weight_by_num_documents", True, TRAIN, BLEND),
    row("weighted_sampler_alpha", 0, TRAIN, BLEND | {"weight_by_num_documents": True}),
    row("use_labels", False, TRAIN, {"data_path": "../labelled.jsonl"}),
    row("token_dtype", "uint16", TRAIN, {"data_path": "../bare.bin", "token_dtype": "uint32"}),
    row("allow_data_change", True, ends_with("The data differs"), OTHER_DATA, becomes=False),
    row("data_cache_dir", "cache", names_in("cache"), becomes=["cache"]),
    row("mmap_warmup", True, Observation(times_the_tokens_are_opened), {"data_path": "../ids", "data_cache_dir": "c"}),
]
