"""`swap-tokenizer` on whole checkpoints, and the two recipes that follow it."""

import json
import math
import re
from itertools import pairwise

import pytest
import torch
import yaml

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import plain_model, stored_model
from megatron_lite.config import load_config
from megatron_lite.training.optim.schedules import build_schedule
from tests.support import ROOT, TINY, series, train_here

RECIPES = ROOT / "configs/recipes"


def logits(folder):
    return plain_model(*stored_model(Checkpoint.open(folder)), torch.device("cpu"))(torch.arange(320).view(20, 16))


def test_swapping_a_tokenizer_for_itself_changes_no_logit(mistral, trained_tokenizers, run, tmp_path, capsys):
    run("swap-tokenizer", mistral, tmp_path, "--tokenizer", trained_tokenizers["byte-level"], "--method", "focus")
    assert "320 tokens, 320 copied, 0 combined, 0 sampled" in capsys.readouterr().out
    assert torch.equal(logits(tmp_path), logits(mistral))


def test_the_swap_prints_bits_per_byte_as_transformers_counts_them(mistral, trained_tokenizers, run, tmp_path, capsys):
    import transformers

    (tmp_path / "text.txt").write_text(text := "der Hund läuft über dem Tisch")
    flags = (
        "--tokenizer",
        trained_tokenizers["sentencepiece"],
        "--method",
        "heuristic",
        "--text",
        tmp_path / "text.txt",
    )
    run("swap-tokenizer", mistral, tmp_path / "swapped", *flags)
    printed = re.search(r"31 bytes: (\S+) before, (\S+) after", capsys.readouterr().out).groups()
    for figure, folder in zip(printed, (mistral, tmp_path / "swapped"), strict=True):
        run("export", folder, out := tmp_path / f"{folder.name}-hf", "--no-check")
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)]])
        nats = transformers.AutoModelForCausalLM.from_pretrained(out)(ids, labels=ids).loss.item() * (ids.numel() - 1)
        assert float(figure) == pytest.approx(nats / math.log(2) / 31, abs=1e-3)


def test_a_tied_hybrid_with_adapters_gets_a_tokenizer_and_a_config(trained_tokenizers, run, tmp_path):
    train_here(
        tmp_path,
        train_iters=2,
        prepend_bos=True,
        bos_token="<|endoftext|>",
        save=tmp_path / "old",
        lora={"rank": 2, "targets": "mamba"},
    )
    for name, seed in (("new", 1), ("same", 1), ("other", 2)):
        flags = ("--tokenizer", trained_tokenizers["sentencepiece"], "--method", "heuristic", "--seed", seed)
        run("swap-tokenizer", tmp_path / "old", tmp_path / name, *flags)
    assert torch.equal(logits(tmp_path / "new"), logits(tmp_path / "same"))
    assert not torch.equal(logits(tmp_path / "new"), logits(tmp_path / "other"))

    (_, old), new = stored_model(Checkpoint.open(tmp_path / "old")), Checkpoint.open(tmp_path / "new")
    assert {name for name in new.shapes if not torch.equal(new.read(name), old(name))} == {"embedding.weight"}
    tokenizer, embedding = new.load_tokenizer(), new.read("embedding.weight")
    for token, byte in (("e", ord("e")), ("▁", ord(" ")), ("<0xC3>", 0xC3), ("<s>", 0), ("</s>", 0)):
        assert torch.equal(embedding[tokenizer.token_id(token)], old("embedding.weight")[byte])
    assert new.config["prepend_bos"] and not tokenizer.adds_bos  # the model still expects one
    assert load_config(tmp_path / "new/config.yml").model.vocab_size == len(embedding) == 384


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["focus"], "needs --text"),
        (["mean", "--epochs", 5], "--epochs has no effect"),
        (["wechsel"], "needs --source-vectors and --vectors and --dictionary"),
        (["focus", "--vectors", "absent.vec"], "absent.vec is not a file"),
        (["focus", "--text", "CORPUS", "--min-count", 10**6], "lower --min-count"),
    ],
)
def test_a_swap_that_cannot_work_writes_nothing(
    mistral, trained_tokenizers, corpus, run, tmp_path, capsys, flags, message
):
    flags = [
        "--tokenizer",
        trained_tokenizers["sentencepiece"],
        "--method",
        *(corpus if each == "CORPUS" else each for each in flags),
    ]
    run("swap-tokenizer", mistral, tmp_path / "out", *flags, expect=2)
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        (
            "adapt-7b",
            {1: 3.947368e-7, 76: 3e-5, 1000: 2.856041e-5, 4684: 1.5e-5, 6605: 1.5e-5, 7000: 7.154135e-6, 7680: 2e-6},
        ),
        ("adapt-7b-embeddings", {1: 4e-5, 10: 4e-4, 80: 2e-4, 100: 1e-5}),
    ],
)
def test_the_recipes_have_their_sizes_and_rates(run, capsys, name, rates):
    run("plan", RECIPES / f"{name}.yml", "--world-size", 4, "--json")
    plan = json.loads(capsys.readouterr().out)
    assert (plan["parameters"], plan["tokens_per_step"]) == (7_248_023_552, 1_048_576)
    args = load_config(RECIPES / f"{name}.yml")
    schedule = build_schedule(args, args.batch_sizes(4), args.run.train_iters)
    assert {step: schedule.rate(step) for step in rates} == pytest.approx(rates, rel=1e-6)


def test_both_stages_train_a_swapped_mistral(mistral, trained_tokenizers, corpus, run, tmp_path):
    tokenizer = trained_tokenizers["sentencepiece"]
    flags = ("--tokenizer", tokenizer, "--method", "focus", "--text", corpus, "--dimensions", 8)
    run("swap-tokenizer", mistral, tmp_path / "swapped", *flags)
    small = {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_kv_heads": 2,
        "ffn_hidden_size": 48,
        "padded_vocab_size": 328,
        "seq_length": 32,
        "train_batch_size": 2,
        "train_iters": 8,
        "warmup_iters": 1,
        "vocab_file": tokenizer,
        "train_data_paths": [corpus],
        "valid_data_paths": [corpus],
        "eval_iters": 1,
        "force_precision": True,
        "checkpoint_factor": None,
        "eval_interval": 8,
    }
    names = ["swapped", "adapt-7b-embeddings", "adapt-7b"]
    for before, name in pairwise(names):
        recipe = dict.fromkeys([*TINY, "data_path"]) | yaml.safe_load((RECIPES / f"{name}.yml").read_text())
        log = train_here(
            tmp_path, f"log-{name}", **recipe | small | {"load": tmp_path / before, "save": tmp_path / name}
        )
        assert len(series(log, "validation/loss_per_document")) == 2

    swapped, first, second = (Checkpoint.open(tmp_path / name) for name in names)
    old_head = Checkpoint.open(mistral).read("head.weight")[:320]
    unseen = swapped.read("head.weight")[swapped.load_tokenizer().token_id("<pad>")]
    assert (unseen - old_head.mean(0)).std() == pytest.approx(0.05 * old_head.std().item(), rel=0.4)
    changed = {name for name in first.shapes if not torch.equal(first.read(name), swapped.read(name).bfloat16())}
    assert changed == {"embedding.weight", "head.weight"}
    assert not torch.equal(first.read("blocks.0.mlp.up.weight"), second.read("blocks.0.mlp.up.weight"))
