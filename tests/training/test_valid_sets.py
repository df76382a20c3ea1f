"""`valid_sets` and `eval --data`, held to a plain loop over the checkpoint's model."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

import megatron_lite as ml
from megatron_lite.cli import main
from megatron_lite.utils.notices import notices_so_far
from tests.support import metric_lines, run_record, series, train_here, train_on_ranks

TEXTS = {
    "prose": [f"Sentence number {n} goes {'on and ' * (n % 4)}on." for n in range(11)],
    "ja-v1.0": ["ab", "こんにちは"],
}


def write_sets(folder):
    for name, texts in TEXTS.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {name: str(folder / f"{name}.jsonl") for name in TEXTS}


def keys_for(folder, **keys):
    return {"valid_sets": write_sets(folder), "eval_iters": 1, "eval_interval": 2, "train_iters": 4, "split": 1} | keys


@torch.no_grad()
def plain_loss(checkpoint, texts, joined=True, first=None):
    """The mean loss and the number of targets, from one window after another."""
    model, tokenizer = ml.load_model(checkpoint), ml.load_tokenizer(checkpoint)
    documents = [[*tokenizer.encode(text), tokenizer.eod_id] for text in texts]
    losses = []
    for ids in [[token for each in documents for token in each][:first]] if joined else documents:
        for window in (torch.tensor(ids[at : at + 17]) for at in range(0, len(ids) - 1, 16)):
            losses.append(F.cross_entropy(model(window[None, :-1])[0], window[1:], reduction="none"))
    return torch.cat(losses).double().mean().item(), sum(map(len, losses))


def evaluated(checkpoint, paths, *more):
    output = checkpoint.parent / "results.json"
    assert main(["eval", str(checkpoint), "--data", *paths, "--output", str(output), *more]) == 0
    return json.loads(output.read_text())["data"]


@pytest.mark.parametrize("pack_impl", ["packed", "unpacked"])
def test_each_set_is_scored_whole_in_training_and_by_eval(tmp_path, pack_impl, capsys):
    keys = keys_for(tmp_path, save=tmp_path / "saved", checkpoint_factor=2, pack_impl=pack_impl)
    log_dir = train_here(tmp_path, **keys)
    results = evaluated(tmp_path / "saved", keys["valid_sets"].values())
    for name, texts in TEXTS.items():
        expected = [plain_loss(tmp_path / f"saved/global_step{step}", texts, pack_impl == "packed") for step in (2, 4)]
        (loss, targets), result = expected[-1], results[keys["valid_sets"][name]]
        assert series(log_dir, f"validation/{name}/lm_loss") == pytest.approx([each for each, _ in expected], abs=1e-5)
        assert (result["loss"], result["tokens"]) == (pytest.approx(loss, abs=1e-5), targets)
        assert series(log_dir, f"validation/{name}/bits_per_byte")[-1] == pytest.approx(result["bits_per_byte"], 1e-5)
    prose = results[keys["valid_sets"]["prose"]]
    assert prose["bits_per_byte"] == pytest.approx(prose["loss"] / math.log(2))  # each of its tokens is a byte
    assert "ja-v1.0: 19 tokens" in run_record(log_dir)["summary"]["validation"]
    assert f"{prose['loss']:.4f}" in capsys.readouterr().out


def test_valid_tokens_takes_the_start_and_a_change_is_named(tmp_path):
    keys = keys_for(tmp_path, save=tmp_path / "saved", valid_tokens=50, exit_interval=2, split="8,2")
    keys["load"] = keys["save"]
    log_dir = train_here(tmp_path, **keys)
    loss, targets = plain_loss(tmp_path / "saved", TEXTS["prose"], first=50)
    assert series(log_dir, "validation/prose/lm_loss") == pytest.approx([loss], abs=1e-5) and targets == 49
    result = evaluated(tmp_path / "saved", [keys["valid_sets"]["prose"]], "--set", "valid_tokens=50")
    assert [each["loss"] for each in result.values()] == pytest.approx([loss], abs=1e-5)
    assert "prose: the first 50 of " in run_record(log_dir)["summary"]["validation"]

    train_here(tmp_path, **keys | {"valid_tokens": 60, "eval_iters": 20})
    assert [each for each in notices_so_far() if "differs" in each and "validation set" in each] == [
        f"the validation set 'prose' differs from the checkpoint's, so its losses do not compare: it was 50 tokens of "
        f"{keys['valid_sets']['prose']} and is now 60 of {keys['valid_sets']['prose']}"
    ]
    assert "which repeats" in run_record(log_dir)["summary"]["validation"]
    assert len(series(log_dir, "validation/prose/lm_loss")) == len(series(log_dir, "validation/lm_loss")) == 2


def test_eval_iters_turns_them_off_and_a_run_of_no_steps_only_validates(tmp_path):
    keys = keys_for(tmp_path, lr_decay_style="wsd", lr_anneal_iters=2)
    log_dir = train_here(tmp_path, **keys | {"eval_iters": 0}, save=tmp_path / "saved")
    assert not [key for line in metric_lines(log_dir) for key in line if key.startswith("validation")]
    scored = train_here(tmp_path, "scored", **keys | {"train_iters": 0}, load=tmp_path / "saved", finetune=True)
    expected = plain_loss(tmp_path / "saved", TEXTS["prose"])[0]
    assert series(scored, "validation/prose/lm_loss") == pytest.approx([expected], abs=1e-5)


def test_mistakes_are_named(tmp_path, capsys):
    (tmp_path / "one.jsonl").write_text('{"text": "a"}\n')
    with pytest.raises(ml.UserError, match=r"one.jsonl has nothing to predict"):
        train_here(tmp_path, **keys_for(tmp_path, valid_sets={"one": tmp_path / "one.jsonl"}, append_eod=False))
    with pytest.raises(ml.UserError, match="'a/b' becomes part of a metric's name"):
        train_here(tmp_path, **keys_for(tmp_path, valid_sets={"a/b": "x"}))
    assert main(["eval", str(tmp_path)]) == 2 and "Add --data PATH or --tasks" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.wide
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (3, {"dp": {"train_batch_size": 12}, "zero3": {"train_batch_size": 6, "zero_optimization": {"stage": 3}}}),
        (2, {"tp": {"model_parallel_size": 2, "sequence_parallel": True}, "pp": {"pipe_parallel_size": 2}}),
    ],
)
def test_no_layout_changes_the_value(tmp_path, ranks, layouts):
    runs = {
        name: keys_for(tmp_path, **keys, train_iters=2, save=tmp_path / f"{name}-saved")
        for name, keys in layouts.items()
    }
    train_on_ranks(ranks, tmp_path, runs)
    for run, keys in runs.items():
        results = evaluated(keys["save"], keys["valid_sets"].values())
        for name, texts in TEXTS.items():
            logged = series(tmp_path / run, f"validation/{name}/lm_loss")
            assert logged == pytest.approx([plain_loss(keys["save"], texts)[0]], abs=1e-5)
            result = results[keys["valid_sets"][name]]
            assert logged == pytest.approx([result["loss"]], abs=1e-5)
            assert series(tmp_path / run, f"validation/{name}/bits_per_byte") == pytest.approx(
                [result["bits_per_byte"]]
            )
