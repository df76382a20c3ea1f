import json
from pathlib import Path

import numpy as np
import pytest

import megatron_lite as ml
from megatron_lite.cli import main
from tests.support import run_record, train_here, write_corpus

RELEASED = Path(__file__).parents[1] / "released/b3719cf/checkpoints"


@pytest.fixture
def inspect(capsys):
    def both_forms(*arguments):
        capsys.readouterr()
        assert main(["inspect", *map(str, arguments)]) == 0
        text = capsys.readouterr().out
        assert main(["inspect", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out) | {"text": text}

    return both_forms


def test_a_run_its_branch_and_their_cache(tmp_path, inspect):
    trunk = run_record(train_here(tmp_path, "trunk", save=tmp_path / "a", checkpoint_factor=2, train_iters=4))
    keys = {"load": tmp_path / "a/global_step2", "save": tmp_path / "b", "train_iters": 4, "train_batch_size": 4}
    branch = run_record(train_here(tmp_path, "branch", **keys))

    step = inspect(tmp_path / "a/global_step2")
    assert (step["kind"], step["step"], step["tokens"], step["parent"]) == ("checkpoint", 2, 2 * 128, None)
    assert step["parameters"] == sum(each.numel() for each in ml.load_model(tmp_path / "a").parameters())
    assert step["config"]["checkpoint_factor"] == 2

    forked = inspect(tmp_path / "b")
    assert forked["run_id"] == branch["run_id"] != trunk["run_id"] and forked["tokens"] == 2 * 128 + 2 * 64
    assert forked["parent"] == branch["parent"]
    assert f"branched from step 2 of run {trunk['run_id']}, {tmp_path / 'a/global_step2'}" in forked["text"]

    (tmp_path / "a/global_step4/manifest.json").write_text("{}")
    damaged = inspect(tmp_path / "a")
    assert damaged["step"] == 2 and [bool(row["problem"]) for row in damaged["checkpoints"]] == [False, True]

    corpus = write_corpus(tmp_path)
    cache = inspect(tmp_path / ".megatron-lite")
    (entry,) = (each for each in cache["entries"] if each["name"].startswith("tokens"))
    tokens = inspect(tmp_path / ".megatron-lite" / f"{entry['name']}.bin")
    assert entry["source"] == tokens["source"] == str(corpus) and str(corpus) in cache["text"]
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    assert (tokens["documents"], tokens["tokens"]) == (200, sum(len(text) + 1 for text in texts))
    assert [bytes(each[:-1].tolist()).decode() for each in ml.open_tokens(tokens["path"])] == texts


def test_the_first_releases_checkpoints(inspect):
    for save in RELEASED.iterdir():
        facts = inspect(save)
        assert facts["step"] == 2 and facts["tokens"] == 2 * facts["config"]["seq_length"] * 4


def test_files_without_an_index(tmp_path, inspect):
    ids = np.array([5, 6, 0, 7, 0, 70_000, 9, 0], np.uint32)
    for name in ("a", "b"):
        np.save(tmp_path / f"{name}.npy", ids)
    facts = inspect(tmp_path / "a.npy")
    assert (facts["documents"], facts["tokens"], facts["dtype"]) == (None, 8, "uint32") and "--eod-id" in facts["text"]
    assert inspect(tmp_path, "--eod-id", 0)["documents"] == 6

    documents = ml.open_tokens(tmp_path / "*.npy", eod_id=0)
    assert [each.tolist() for each in documents[2:4]] == [[70_000, 9, 0], [5, 6, 0]]
    assert documents[-2].tolist() == [7, 0] and documents.lengths.tolist() == [3, 2, 3] * 2


def test_a_folder_of_runs_points_to_what_to_ask(tmp_path, capsys):
    train_here(tmp_path, save=tmp_path / "sweep/checkpoints/a", log_dir=tmp_path / "sweep/logs/a", train_iters=1)
    for folder in ("sweep", "sweep/checkpoints", "sweep/logs", "sweep/logs/a"):
        assert main(["inspect", str(tmp_path / folder)]) == 2
        advice = "megatron-lite report" if "logs" in folder else f"such as {tmp_path}/sweep/checkpoints/a"
        assert advice in capsys.readouterr().err


def test_anything_else_is_refused(tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    for path in (write_corpus(tmp_path), tmp_path / "absent", tmp_path / "empty", tmp_path / "global_step3"):
        assert main(["inspect", str(path)]) == 2
        assert path.name in capsys.readouterr().err
