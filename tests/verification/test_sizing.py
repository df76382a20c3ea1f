"""What is shrunk for the reference, and what a config is cut off from."""

from pathlib import Path

import pytest
import torch

from megatron_lite.config import load_config
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from megatron_lite.verification.isolation import isolated
from megatron_lite.verification.sizing import choose_sizing
from tests.support import train_here, write_config
from tests.verification.running import HYBRID, reports

CPU = torch.device("cpu")
LARGE = {"num_layers": 40, "seq_length": 4096, "train_micro_batch_size_per_gpu": 6, "train_batch_size": 6 * 512}


def sized(folder, ranks, **keys):
    args = load_config(write_config(folder, **HYBRID | keys))
    sizing = choose_sizing(args, ranks, CPU)
    sizing.apply(args).check_trainable(ranks)
    return sizing.changes(args, ranks), sizing, sizing.apply(args)


def test_accumulation_goes_first(tmp_path):
    assert sized(tmp_path, 1)[0] == {}
    assert sized(tmp_path, 1, train_batch_size=2 << 20)[0] == {"gradient_accumulation_steps": [1 << 20, 2]}


def test_allow_chopped_changes_only_where_shorter_rows_need_it(tmp_path):
    large = LARGE | {"attention_config": [[["mamba"], "all"]]}
    assert not sized(tmp_path, 1, **large)[2].is_set("allow_chopped")  # or a notice would say that it has no effect
    assert sized(tmp_path, 1, **large, allow_chopped=False)[2].data.allow_chopped
    assert not sized(tmp_path, 1, allow_chopped=False)[2].data.allow_chopped


def test_every_layer_type_and_stage_is_kept(tmp_path):
    blocks = [[["mamba"], 30], [["global"], 9], [["mamba2"], 1]]
    layout = {"pipe_parallel_size": 4, "model_parallel_size": 2, "sequence_parallel": True, "pos_emb": "learned"}
    changes, sizing, args = sized(tmp_path, 64, **LARGE | layout, attention_config=blocks)
    assert args.model.attention_config == ("mamba", "mamba", "global", "mamba2")
    assert sizing.original_name("blocks.3.mixer.D") == "blocks.39.mixer.D"
    assert changes["seq_length"][1] < args.model.max_position_embeddings == 4096


def test_the_layers_that_float8_names_are_kept(tmp_path):
    float8 = {"float8_recipe": "tensorwise", "float8_filter": "blocks.2?.mlp.up"}
    _, sizing, args = sized(tmp_path, 1, **LARGE | float8, attention_config=[[["global"], "all"]])
    assert args.precision.float8_filter == (f"blocks.{sizing.depths.index(20)}.mlp.up",)


@pytest.mark.slow
@pytest.mark.wide
def test_a_shrunk_model_keeps_its_base_weights_and_its_layers_numbers(tmp_path):
    deep = HYBRID | {"num_layers": 5, "attention_config": ["global"] * 4 + ["mamba2"]}
    train_here(tmp_path, "base", **deep | {"save": tmp_path / "base-saved", "train_iters": 1})
    keys = {"load": tmp_path / "base-saved", "finetune": True, "steps": 1}
    keys |= {"fault": "kernel_gradient_doubled slow_machine"}
    (report,) = reports(1, tmp_path, {"shrunk": deep | keys}).values()
    assert (report["shrunk"]["num_layers"], report["first_layer"]) == ([5, 2], "blocks.4")


@pytest.mark.parametrize(
    ("keys", "parent", "load"),
    [
        ({}, ".", None),
        ({"save": "disk/new/run", "load": "disk/new/run"}, "disk", None),
        ({"save": "disk/saved", "log_dir": "disk", "load": "base"}, ".", "base"),
        ({"save": "disk", "load": "disk", "finetune": True}, ".", "disk"),
    ],
)
def test_the_scratch_folder_lies_beside_the_run(tmp_path, monkeypatch, keys, parent, load):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "disk").mkdir()
    args = isolated(load_config(write_config(tmp_path, **keys)))
    assert Path(args.logging.log_dir).parent == (tmp_path / parent).resolve()
    assert (args.checkpoint.save, args.checkpoint.load) == (None, load)


@pytest.mark.parametrize("key", ["save", "log_dir"])
def test_a_folder_that_train_could_not_write_is_refused(tmp_path, monkeypatch, key):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=f"{key}.*file is not a folder"):
        isolated(load_config(write_config(tmp_path, **{key: tmp_path / "file" / "inner"})))

    (tmp_path / "locked" / "own").mkdir(parents=True)
    monkeypatch.setattr("os.access", lambda path, mode: Path(path).name != "locked")  # root may write anywhere
    with pytest.raises(ConfigError, match=f"{key}.*locked is read-only"):
        isolated(load_config(write_config(tmp_path, **{key: tmp_path / "locked" / "new"})))
    isolated(load_config(write_config(tmp_path, **{key: tmp_path / "locked" / "own"})))
    assert any("so verify saves its checkpoint in" in each for each in notices_so_far()) == (key == "save")
