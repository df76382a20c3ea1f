"""A mix that changes on the way. Each row's first token tells its dataset and its number there."""

import json
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import megatron_lite as ml
from megatron_lite.cli import main
from megatron_lite.training.batches import BatchLoader
from megatron_lite.utils.notices import notices_so_far
from tests.support import metric_lines, run_record, series, train_here

NAMES = ("web", "code", "math")
STAGES = [{"from_step": 4, "train_data_weights": [1, 3, 0]}, {"from_tokens": 700, "train_data_weights": [0, 1, 1]}]
EXPECTED = [{"web": 6, "code": 2}] * 3 + [{"web": 2, "code": 6}] * 3 + [{"code": 4, "math": 4}] * 2


def keys_for(folder, noisy=(), **keys):
    paths, noise = [folder / "data" / name / "train.jsonl" for name in NAMES], random.Random(0)
    for index, path in enumerate(paths):
        rows = [
            [first, *(5 + (first + n) % 9 for n in range(16))] for first in range(index * 150 + 20, index * 150 + 170)
        ]
        rows = [[row[0], *noise.choices(range(20, 400), k=16)] if row[0] in noisy else row for row in rows]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    data = {"data_path": None, "split": None, "train_data_paths": paths, "train_data_weights": [3, 1, 0]}
    return data | {"data_stages": STAGES, "pack_impl": "prepacked", "train_iters": 8} | keys


@pytest.fixture
def read(monkeypatch):
    """The first tokens of each step's rows."""
    steps, to_device = [], BatchLoader.to_device

    def watch(loader, local, *arguments):
        steps.append([row[0] for each in local.micro_batches for row in each.tokens.tolist()])
        return to_device(loader, local, *arguments)

    monkeypatch.setattr(BatchLoader, "to_device", watch)
    return steps


def mixes(steps):
    return [Counter(NAMES[(first - 20) // 150] for first in step) for step in steps]


def shown(config, step, capsys):
    capsys.readouterr()
    assert main(["batch", str(config), "--step", str(step), "--details"]) == 0
    return json.loads(capsys.readouterr().out)


def test_stages_begin_where_they_are_declared_and_resume_exactly(tmp_path, read, capsys):
    keys = keys_for(tmp_path, masked_target_ids=[5])
    whole = train_here(tmp_path, "whole", **keys, save=tmp_path / "whole-saved", extra_save_iters=[6])
    planned = list(read)
    assert mixes(planned) == EXPECTED
    assert len({first for step in planned for first in step}) == 64, "a dataset goes on where it was"
    assert [each["step"] for each in run_record(whole)["events"] if each["event"] == "data_stage"] == [4, 7]

    read.clear()
    for interval in (2, 3, 5, None):  # before, at and within a stage
        saved = tmp_path / "parts-saved"
        parts = train_here(tmp_path, "parts", **keys, save=saved, load=saved, exit_interval=interval)
    assert read == planned and series(parts) == series(whole)
    assert not [each for each in notices_so_far() if "data changes" in each]

    for step in (2, 7):
        rows = shown(tmp_path / "parts.yml", step, capsys)
        assert [row["spans"][0]["tokens"][0] for row in rows] == planned[step - 1]
        assert Counter(row["source"].split("/")[-2] for row in rows) == EXPECTED[step - 1]
    marks = [(token, span["trained"]) for span in rows[0]["spans"] for token in span["tokens"]]
    assert [is_trained for _, is_trained in marks] == [False] + [token != 5 for token, _ in marks[1:]]

    line, model = metric_lines(whole)[6], ml.load_model(tmp_path / "whole-saved/global_step6")
    for name, samples in (("code", 6 + 18 + 4), ("math", 4)):
        own = [row["spans"] for row in rows if f"/{name}/" in row["source"]]
        tokens = torch.tensor([[token for span in spans for token in span["tokens"]] for spans in own])
        loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], ignore_index=5).item()
        assert (line[f"data/{name}/lm_loss"], line[f"data/{name}/tokens"]) == (pytest.approx(loss, 1e-5), 16 * samples)
    assert "data/web/tokens" not in line


def test_a_resume_may_change_only_the_stages_that_have_not_begun(tmp_path, read):
    keys = keys_for(tmp_path, save=tmp_path / "saved", load=tmp_path / "saved")
    train_here(tmp_path, **keys | {"data_stages": STAGES[:1]}, exit_interval=5)
    for stages, change in (
        ([], "have changed the mix were 24 and are none"),
        ([STAGES[0] | {"train_data_weights": [1, 1, 0]}], "web/train.jsonl was 0.25 and is 0.5"),
    ):
        with pytest.raises(ml.UserError, match=f"{change}.*allow_data_change"):
            train_here(tmp_path, **keys | {"data_stages": stages})
    train_here(tmp_path, **keys, exit_interval=7)  # a dataset joins, which needs no permission
    train_here(tmp_path, **keys | {"data_stages": [], "allow_data_change": True})
    assert mixes(read) == [*EXPECTED[:7], EXPECTED[0]]
    assert len({first for step in read for first in step}) == 64


def test_after_a_rollback_a_stage_still_begins_at_its_step(tmp_path, read):
    keys = {"train_iters": 24, "data_stages": [{"from_step": 22, "train_data_weights": [0, 0, 1]}]}
    keys |= {"lr_decay_style": "constant", "warmup": 0}
    train_here(tmp_path, "clean", **keys_for(tmp_path, **keys))
    keys = keys_for(tmp_path, noisy={*read[19], *read[20]}, **keys, save=tmp_path / "saved", checkpoint_factor=19)
    read.clear()
    log_dir = train_here(tmp_path, **keys, rollback_after_spikes=2, spike_window=8, spike_threshold=4)
    assert [each["back_to"] for each in run_record(log_dir)["events"] if each["event"] == "rollback"] == [19]
    assert mixes(read[-5:]) == [EXPECTED[0]] * 2 + [{"math": 8}] * 3


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"train_data_weights": [1, 1, 1]}], "from_step or at from_tokens"),
        ([{"from_step": 2, "train_data_weights": [1, 1]}], "stage 1 has 2 weights and train_data_paths has 3"),
        (STAGES[::-1], "stage 2 begins at step 4, and the one before it at step 7"),
    ],
)
def test_stages_that_cannot_be_followed_are_refused(tmp_path, stages, message):
    with pytest.raises(ml.UserError, match=message):
        train_here(tmp_path, **keys_for(tmp_path, data_stages=stages))
