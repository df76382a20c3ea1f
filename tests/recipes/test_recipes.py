import base64
import gzip
import io
import json
import math
import random
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
import torch
import yaml

from megatron_lite.checkpoint import WEIGHT, peek_start
from megatron_lite.config import load_config
from megatron_lite.config.finding import find_config
from megatron_lite.parallel.sharding import Shard
from megatron_lite.planning import make_plan
from megatron_lite.planning.hardware import find_gpu
from megatron_lite.training.lookup import batch_of_step
from megatron_lite.training.optim.schedules import build_schedule
from tests.support import TINY, run_record, series, train_here

SIZES = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "ffn_hidden_size": 48,
    "padded_vocab_size": 512,
    "seq_length": 16,
    "train_batch_size": 4,
    "train_micro_batch_size_per_gpu": 2,
    "train_iters": 12,
    "warmup_iters": 2,
    "checkpoint_factor": 2,
}

# From each original's own schedule function, by its step number.
RATES = {
    "open-lm-7b": {0: 6e-8, 2499: 1.5e-4, 5000: 3e-4, 10000: 2.790917e-4, 20000: 1.486775e-4, 32850: 3e-5},
    "llama-670m": {1: 1e-6, 500: 2.505e-4, 1000: 5e-4, 3000: 4.415111e-4, 9500: 3.798062e-6, 10000: 0},
    "lingua-1b": {2500: 1.5e-3, 5000: 3e-3, 20000: 2.482292e-3, 54000: 8.723637e-5, 59999: 3.002447e-9},
}


@pytest.mark.parametrize(
    ("name", "ranks", "gpu", "parameters", "tokens_per_step", "tokens"),
    [
        ("open-lm-7b", 64, "H100", 6_889_672_704, 4_194_304, 137_787_080_704),
        ("llama-670m", 2, "H100", 670_127_616, 524_288, 5_242_880_000),
        ("lingua-1b", 4, "H200", 1_696_307_200, 262_144, 15_728_640_000),
    ],
)
def test_a_recipe_has_the_sizes_and_rates_of_its_original(name, ranks, gpu, parameters, tokens_per_step, tokens):
    args = load_config(f"recipes/{name}", {"device": "cuda"})
    plan = make_plan(args, ranks)
    assert (plan["parameters"], plan["tokens_per_step"]) == (parameters, tokens_per_step)
    assert (plan["steps"] * tokens_per_step, plan["precision"]) == (tokens, "bfloat16")
    assert plan["peak_memory_bytes"] < find_gpu(gpu).usable_bytes

    schedule = build_schedule(args, args.batch_sizes(ranks), plan["steps"])
    for step, rate in RATES[name].items():
        neighbours = [schedule.rate(each) for each in (step, step + 1)]
        assert any(rate == pytest.approx(each, rel=1e-6) for each in neighbours), step


def train_recipe(folder, name, run="run", **keys):
    """With only its sizes and paths replaced."""
    recipe = yaml.safe_load(find_config(f"recipes/{name}").read_text())
    paths = {"save": folder / f"{run}-save", "load": folder / f"{run}-save"}
    return train_here(folder, run, **dict.fromkeys([*TINY, "data_path"]) | recipe | SIZES | paths | keys)


def counting_rows(count, length):
    starts = random.Random(0).choices(range(20), k=count)
    return [[(start + offset) % 20 for offset in range(length)] for start in starts]


def byte_tokenizer(folder):
    from tokenizers import Tokenizer, models

    vocabulary = {"<|endoftext|>": 0} | {chr(code): code for code in range(1, 128)}
    Tokenizer(models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("global_step")) for path in folder.glob("global_step*"))


def test_open_lm_trains_from_a_manifest_of_tar_shards(tmp_path):
    rows = counting_rows(60, 17)
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard:08}.tar", "w") as tar:
            for index, row in enumerate(rows[shard::2]):
                member, content = tarfile.TarInfo(f"{index}.json.gz"), gzip.compress(json.dumps(row).encode())
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    manifest = tmp_path / "manifest.jsonl"
    manifest.write_text("".join(json.dumps({"shard": f"{n:08}", "num_sequences": 30}) + "\n" for n in range(2)))

    log_dir = train_recipe(tmp_path, "open-lm-7b", train_data_paths=[manifest], vocab_file=byte_tokenizer(tmp_path))

    losses = series(log_dir)
    assert losses[-1] < losses[0] - 0.1
    assert series(log_dir, "train/z_loss")[0] == pytest.approx(1e-4 * (math.log(512) + 0.5) ** 2, rel=0.1)
    assert len(series(log_dir, "train/logit_mean")) == 12
    assert all(row in rows for row in batch_of_step(load_config(tmp_path / "run.yml"), 1, 1)[0])
    assert saved_steps(tmp_path / "run-save") == [12]


def test_llama_goes_on_from_a_base_models_attention_on_parquet_rows(tmp_path):
    for split in ("train", "validation"):
        (tmp_path / split).mkdir()
        table = pyarrow.table({"input_ids": counting_rows(60, 16)})
        pyarrow.parquet.write_table(table, tmp_path / split / "0.parquet")
    keys = {
        "train_data_paths": [tmp_path / "train"],
        "valid_data_paths": [tmp_path / "validation"],
        "vocab_file": byte_tokenizer(tmp_path),
        "num_kv_heads": 2,
        "eval_iters": 1,
    }
    from_scratch = {"finetune": None, "reinitialize": None, "padded_vocab_size": 256, "train_iters": 2, "seed": 5}
    train_recipe(tmp_path, "llama-670m", "base", **keys | from_scratch)
    log_dir = train_recipe(tmp_path, "llama-670m", load=tmp_path / "base-save", extra_save_iters=[0], **keys)

    def weights(save, step):
        checkpoint = peek_start(load_config([], {"load": tmp_path / save, "iteration": step}).checkpoint).checkpoint
        tensors = {name: torch.empty(shape) for name, shape in checkpoint.shapes.items()}
        for name, tensor in tensors.items():
            checkpoint.read_into(name, WEIGHT, Shard((0,) * tensor.dim(), tensor))
        return tensors

    base, start = weights("base-save", 2), weights("run-save", 0)
    kept = {name for name in start if torch.equal(start[name][:32], base[name][:32])}
    assert kept == {f"blocks.{depth}.attention.{part}.weight" for depth in (0, 1) for part in ("qkv", "out")}
    losses = series(log_dir)
    assert losses[0] == pytest.approx(math.log(512), abs=0.1) and losses[-1] < losses[0] - 0.05
    assert run_record(log_dir)["stages"]["continual-pretraining"]["energy"]["kwh"] > 0


def test_lingua_trains_from_jsonl_chunks_and_a_tiktoken_file(tmp_path):
    ranks = tmp_path / "bytes.tiktoken"
    ranks.write_text("".join(f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256)))
    for name in ("web.chunk.00.jsonl", "web.chunk.01.jsonl", "web.val.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps({"text": f"line {n}"}) + "\n" for n in range(80)))
    data = {"train_data_paths": [tmp_path / "*.chunk.*.jsonl"], "valid_data_paths": [tmp_path / "*.val.jsonl"]}
    assert len(load_config("recipes/lingua-1b").resolved()["eval_tasks"]) == 11

    # The tasks' datasets would have to be downloaded.
    log_dir = train_recipe(tmp_path, "lingua-1b", vocab_file=ranks, eval_iters=1, eval_tasks=None, **data)

    (validation,) = series(log_dir, "validation/lm_loss")
    assert validation < series(log_dir)[0] - 1
    for row in batch_of_step(load_config(tmp_path / "run.yml"), 1, 1)[0]:
        assert row[row.index(257) + 1] == 256  # an end, then the next document's beginning
    assert saved_steps(tmp_path / "run-save") == [8, 10, 12]
