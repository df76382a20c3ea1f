"""`plan`, `verify` and the coordinate check read conversations as the run will."""

import pytest
import torch

from megatron_lite.config import load_config
from megatron_lite.planning import make_plan
from megatron_lite.training.job import open_job
from megatron_lite.verification.coordinates.trials import trials_for
from tests.chat.samples import messages, write_rows
from tests.support import train_here, write_config
from tests.verification.running import reports

CHAT = {"messages": messages("a" * 70, "b" * 20)}
PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}


def keys_for(folder, row):
    data = write_rows(folder / "rows.jsonl", [row] * 40)
    return {"data_path": None, "split": None, "train_data_paths": data, "eval_iters": 0, "seq_length": 256}


@pytest.mark.parametrize(
    ("row", "keys", "masks"),
    [
        (CHAT, {}, True),
        (CHAT, {"document_masking": False}, False),
        (CHAT, {"pack_impl": "unpacked"}, False),
        (PAIR, {"train_impl": "dpo"}, True),
        ({"text": "some words"}, {}, False),
        ({"text": "some words"}, {"pack_impl": "best_fit"}, True),
    ],
)
def test_the_plan_masks_documents_where_the_run_does(tmp_path, row, keys, masks):
    args = load_config(write_config(tmp_path, **keys_for(tmp_path, row), **keys, chat_template="plain"))
    assert make_plan(args)["config"]["document_masking"] == open_job(args, 1, None).args.loss.document_masking == masks


@pytest.mark.slow
def test_trial_runs_have_the_template_of_the_base_and_room_for_an_answer(tmp_path):
    keys = keys_for(tmp_path, CHAT) | {"num_layers": 2, "attention_config": "global"}
    train_here(tmp_path, "base", **keys, chat_template="plain", save=tmp_path / "base-saved", train_iters=1)
    keys |= {"load": tmp_path / "base-saved", "finetune": True}

    (report,) = reports(1, tmp_path, {"chat": keys | {"fault": "slow_machine", "steps": 1}}).values()
    assert report["agrees"] and report["shrunk"]["seq_length"] == [256, 128]

    trials = trials_for(load_config(write_config(tmp_path, **keys, coord_check=True)), torch.device("cpu"))
    assert open_job(trials[min(trials)], 1, None).corpus.trains_on_conversations
