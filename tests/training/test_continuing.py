"""What a launch takes over from a checkpoint, what it points out, and which launches cannot be what was meant."""

import pytest

from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import forget_notices, notices_so_far
from tests.support import series, train_here, write_corpus
from tests.training.test_budgets import SMALL, job_of

SCALING = {"type": "linear", "factor": 4.0}
BASE = SMALL | {"train_iters": 8, "warmup": 0.5, "rope_scaling": SCALING, "max_position_embeddings": 64}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The keys that go on from step 5 of a run of 8."""
    folder = tmp_path_factory.mktemp("base")
    corpus, held_out = write_corpus(folder), write_corpus(folder, "held-out.jsonl", documents=20)
    keys = BASE | {"data_path": None, "split": None, "train_data_paths": [corpus], "valid_data_paths": [held_out]}
    train_here(folder, **keys, save=folder / "runs" / "saved", exit_interval=5)
    return keys | {"load": folder / "runs" / "saved"}


def said(folder, **keys):
    forget_notices()
    job_of(folder, **keys)
    return "\n".join(notices_so_far())


def test_no_load_optim_can_keep_the_saved_schedule(tmp_path, base):
    log_dir = train_here(tmp_path, **base, no_load_optim=True, use_checkpoint_lr_scheduler=True)
    assert series(log_dir, "train/learning_rate") == pytest.approx([5e-3, 5e-3 * (1 - 0.5**0.5), 0])
    assert job_of(tmp_path, **base, no_load_optim=True, use_checkpoint_lr_scheduler=True).state.optimizer_updates == 0
    assert "anew after step 5. The run ends after 3 of its 8 steps" in said(tmp_path, **base, no_load_optim=True)


def test_a_fine_tune_names_what_it_changes_in_the_model(tmp_path, base):
    assert "changes the model" not in said(tmp_path, **base, finetune=True)
    stale = {"rope_scaling": None, "max_position_embeddings": None, "rotary_emb_base": 500}
    text = said(tmp_path, **base | stale, finetune=True)
    assert "max_position_embeddings was 64 and is now 10" in text
    assert "rotary_emb_base was 10000" in text
    assert "'factor': 4.0" in text.partition("rope_scaling was")[2].rpartition("and is now unset")[0]


def test_a_resume_names_other_settings_and_other_held_out_data(tmp_path, base):
    base = base | {"eval_iters": 1}
    moved = write_corpus(tmp_path, "moved.jsonl", documents=20)
    assert said(tmp_path, **base | {"valid_data_paths": [moved]}).count("now") == 0
    other = write_corpus(tmp_path, "other.jsonl", documents=21)
    text = said(tmp_path, **base | {"valid_data_paths": [other], "test_data_paths": [moved]}, weight_decay=0.2)
    assert "validation data differs" in text
    assert "held-out.jsonl (20 documents" in text.partition(f"and is now {other} (21 documents")[0]
    assert f"and is now {other} (21 documents" in text
    assert "test data differs from the checkpoint's, so its losses do not compare: it was none" in text
    assert "weight_decay was 0.1 and is now 0.2" in text


def test_starts_that_cannot_be_meant_are_refused(tmp_path, base):
    nowhere = tmp_path / "misspelt"
    for keys, words in [
        ({"load": None, "finetune": True}, "load, which is not set.*random weights"),
        ({"load": nowhere, "finetune": True}, "no checkpoint in .*misspelt"),
        ({"load": nowhere, "no_load_optim": True}, "no checkpoint in .*misspelt"),
        ({"load": nowhere, "train_iters": 0}, "no checkpoint in .*misspelt to evaluate"),
        ({"load": base["load"].parent}, f"Did you mean load: {base['load']}"),
        ({"train_iters": 3, "no_load_optim": True}, "ends the run at step 3.*at step 5.*finetune: true"),
    ]:
        with pytest.raises(UserError, match=words):
            job_of(tmp_path, **base | keys, save=tmp_path / "new")
    assert job_of(tmp_path, **base | {"load": nowhere}, save=nowhere, no_load_optim=True).state.step == 0
    forget_notices()
    train_here(tmp_path, "frozen", **base | {"load": None}, train_only_embeddings=True, exit_interval=1)
    assert any("RANDOM weights" in each for each in notices_so_far())
