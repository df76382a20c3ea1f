"""`eval_micro_batch_size`, the loss per document, and `checkpoint_factor` as a period."""

import json

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import plain_model, stored_model
from megatron_lite.config import load_config
from megatron_lite.training.engine.engine import Engine
from megatron_lite.utils.errors import ConfigError
from tests.support import series, train_here, write_config


def test_validation_in_other_micro_batches_gives_each_documents_likelihood(tmp_path, monkeypatch):
    texts = ["a", "bb", "one two", "three", "x y z", "0123456789", "ja", "nein"]
    (tmp_path / "valid.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    seen, forward = [], Engine.forward
    monkeypatch.setattr(Engine, "forward", lambda self, batch: seen.extend(batch) or forward(self, batch))
    data = {"train_data_paths": [tmp_path / "valid.jsonl"], "valid_data_paths": [tmp_path / "valid.jsonl"]}
    keys = {"data_path": None, "split": None, "pack_impl": "unpacked", "eval_iters": 1, "eval_micro_batch_size": 8}
    log = train_here(tmp_path, **data, **keys, train_iters=5, save=tmp_path / "save", checkpoint_factor="256 tokens")

    model = plain_model(*stored_model(Checkpoint.open(tmp_path / "save")), torch.device("cpu"))
    (tokens,) = (each.data.tokens for each in seen)
    rows = [torch.tensor([*row[row > 0], 0]) for row in tokens]  # 0 ends a document, and pads
    nats = sum(F.cross_entropy(model(row[None, :-1])[0], row[1:], reduction="sum").item() for row in rows)
    assert series(log, "validation/loss_per_document") == pytest.approx([nats / 8], rel=1e-5)
    assert tokens.shape == (8, 16)
    assert sorted(each.name for each in tmp_path.glob("save/global_*")) == [f"global_step{n}" for n in (2, 4, 5)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval_micro_batch_size": 3}, "must divide the 8 samples"),
        ({"checkpoint_factor": "10%", "checkpoint_scale": "log"}, "plain number"),
        ({"checkpoint_factor": "often"}, "whole number of steps"),
        ({"checkpoint_factor": -1}, "above 0"),
        ({"lora": {"rank": 2, "targets": "head"}}, "also the embedding"),
        ({"lora": {"rank": 2, "targets": "mamba"}, "attention_config": None}, "no layer of this model has a 'mamba'"),
        ({"lora": {"rank": 2, "targets": []}}, "targets"),
        ({"lora": {"rank": 2}}, "targets"),
        ({"lora": {"rank": 2, "targets": "mlp"}, "train_only_embeddings": True}, "lora.train_embeddings"),
    ],
)
def test_keys_that_cannot_work_are_refused(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write_config(tmp_path, **keys)).check_trainable(1)
