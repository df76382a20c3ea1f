"""Multi-token prediction: its loss against a float64 statement, and the life of its heads.

`test_step_sizes.py` runs the heads under each layout.
"""

import pytest
import torch
import torch.nn.functional as F

import megatron_lite as ml
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli import main
from megatron_lite.config import load_config
from megatron_lite.planning.plan import make_plan
from megatron_lite.training.lookup import batch_of_step
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import forget_notices, notices_so_far
from tests.chat.samples import sums
from tests.preferences.cases import run_keys, write_rows
from tests.support import TINY, run_record, series, train_here
from tests.training.test_against_plain_loop import load, twin_in_transformers
from tests.training.test_layouts import PP2
from tests.training.test_step_sizes import CP2, GROWING, curriculum
from tests.verification.running import reports

END, MASKED = 0, ord("s")
HEADS = {"attention_config": None, "mtp_heads": 2, "mtp_loss_weight": 0.7, "masked_target_ids": [MASKED]}
MUON = {"type": "Muon", "params": {"lr": 3e-3}}
ONE_STEP = {"optimizer": {"type": "SGD", "params": {"lr": 1.0}}, "lr_decay_style": "constant", "warmup": 0}
ONE_STEP |= {"gradient_clipping": 0, "weight_decay": 0, "train_iters": 1, "extra_save_iters": [0]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    train_here(folder, **HEADS | ONE_STEP, save=folder / "saved")
    return folder


def heads_in(folder):
    return sorted({name.split(".")[2] for name in Checkpoint.open(folder).shapes if name.startswith("head.mtp.")})


def test_losses_and_gradients_follow_a_float64_statement(folder):
    args = load_config(folder / "run.yml")
    before, after = (Checkpoint.open(folder / f"saved/global_step{step}") for step in (0, 1))
    own = {name: before.read(name).double().requires_grad_() for name in before.shapes if ".mtp." in name}
    model, translate = twin_in_transformers(args.model.with_keys(mtp_heads=0))
    load(model, translate({name: before.read(name) for name in before.shapes if name not in own}))
    model.double()

    rows = torch.tensor(batch_of_step(args, 1, None).tokens)
    hidden, unembed = model.base_model(rows[:, :-1]).last_hidden_state, model.get_output_embeddings()
    next_token = F.cross_entropy(unembed(hidden).transpose(1, 2), rows[:, 1:], reduction="none")[rows[:, 1:] != MASKED]
    losses, crossings = [[], []], 0
    for head, found in enumerate(losses):
        up, down = (own[f"head.mtp.{head}.{part}.weight"] for part in ("up", "down"))
        log_probs = unembed(hidden + F.gelu(hidden @ up.T) @ down.T).log_softmax(-1)
        for row, tokens in enumerate(rows.tolist()):
            for place, target in enumerate(tokens[head + 2 : -1]):
                crossings += (crosses := END in tokens[place : place + head + 2])
                found += [] if crosses or target == MASKED else [-log_probs[row, place, target]]
    assert crossings and len(next_token) < rows[:, 1:].numel()
    ((next_token.sum() + 0.7 * sum(map(sum, losses)) / 2) / len(next_token)).backward()

    gradients = [each.grad for each in (*model.parameters(), *own.values())]
    expected = {
        "lm_loss": next_token.mean(),
        "mtp_loss": torch.stack(losses[0] + losses[1]).mean(),
        "mtp_loss_1": torch.stack(losses[0]).mean(),
        "mtp_loss_2": torch.stack(losses[1]).mean(),
        "grad_norm": torch.cat([each.flatten() for each in gradients]).norm(),
    }
    for name, value in expected.items():
        assert series(folder / "run", f"train/{name}") == pytest.approx([value.item()], rel=1e-5), name
    for name, weight in (own | {"embedding.weight": model.get_input_embeddings().weight}).items():
        torch.testing.assert_close((before.read(name) - after.read(name)).double(), weight.grad, rtol=1e-4, atol=1e-6)


def test_plan_and_the_run_count_the_heads_and_a_chinchilla_budget_does_not(folder):
    keys = TINY | HEADS | {"train_iters": None, "chinchilla_multiple": 1}
    plain, plan = (make_plan(load_config([], keys | {"mtp_heads": heads})) for heads in (0, 2))
    assert plan["parameters"] - plain["parameters"] == 2 * 8 * 32**2
    assert plan["flops_per_token"]["model"] - plain["flops_per_token"]["model"] == 2 * 6 * (8 * 32**2 + 514 * 32)
    assert plan["memory"]["bytes"]["buffers"] > plain["memory"]["bytes"]["buffers"]
    assert plan["steps"] == plain["steps"]
    (stage,) = run_record(folder / "run")["stages"].values()
    assert stage["model"]["flops_per_token"] == plan["flops_per_token"]["model"]


def test_export_and_loading_leave_them_out_and_an_average_keeps_them(folder, tmp_path, capsys):
    forget_notices()
    assert main(["export", str(folder / "saved"), str(tmp_path / "exported")]) == 0
    assert "2 multi-token prediction head" in "".join(notices_so_far())
    assert main(["import", str(tmp_path / "exported"), str(tmp_path / "back")]) == 0
    assert heads_in(tmp_path / "back") == []
    tokens = torch.arange(10)[None]
    torch.testing.assert_close(ml.load_model(folder / "saved")(tokens), ml.load_model(tmp_path / "back")(tokens))
    assert main(["export", str(folder / "saved"), str(tmp_path / "code"), "--remote-code"]) == 0

    steps = [str(folder / f"saved/global_step{step}") for step in (0, 1)]
    assert main(["average", *steps, "--output", str(tmp_path / "mean")]) == 0
    assert heads_in(tmp_path / "mean") == ["0", "1"]


def test_a_fine_tune_adds_and_drops_heads_and_a_resume_does_not(folder, tmp_path):
    base, keys = Checkpoint.open(folder / "saved"), HEADS | ONE_STEP | {"load": folder / "saved"}
    with pytest.raises(ConfigError, match=r"mtp_heads was 2 and is now 3.*finetune: true"):
        train_here(tmp_path, **keys | {"mtp_heads": 3}, save=tmp_path / "refused")

    keys |= {"finetune": True, "mtp_heads": 3, "lora": {"rank": 2, "targets": ["mlp"]}}
    train_here(tmp_path, "more", **keys, save=tmp_path / "more-saved")
    assert "1 multi-token prediction head(s) are drawn anew" in "".join(notices_so_far())
    start, end = (Checkpoint.open(tmp_path / f"more-saved/global_step{step}") for step in (0, 1))
    assert start.read("head.mtp.1.up.weight").equal(base.read("head.mtp.1.up.weight"))
    assert not start.read("head.mtp.2.up.weight").equal(end.read("head.mtp.2.up.weight")), "they train under LoRA"

    train_here(tmp_path, "none", **keys | {"mtp_heads": 0, "lora": None}, save=tmp_path / "none-saved")
    assert "2 multi-token prediction head(s) are dropped" in "".join(notices_so_far())
    assert (heads_in(tmp_path / "more-saved"), heads_in(tmp_path / "none-saved")) == (["0", "1", "2"], [])
    assert series(tmp_path / "none") == pytest.approx(series(tmp_path / "more"))


def test_another_objective_is_refused():
    with pytest.raises(ConfigError, match=r"(?s)mtp_heads.*only the next-token loss"):
        load_config([], TINY | HEADS | {"train_impl": "dpo"})


@pytest.mark.slow
@pytest.mark.wide
def test_verify_covers_the_heads_and_the_schedules_with_other_features(tmp_path):
    keys = HEADS | GROWING | {"num_layers": 2}
    talks = write_rows(tmp_path / "talks.jsonl", sums(100))
    chat = curriculum(first=40, last=96, total_curriculum_step=9, difficulty_step=8) | {"seq_length": 96}
    cases = {
        "tuned": keys | CP2 | {"use_mup": True, "mup_base_hidden_size": 16, "optimizer": MUON, "ema_decay": 0.9},
        "chat": keys | chat | PP2 | {"data_path": talks, "chat_template": "plain"},
        "kto": run_keys(tmp_path, "kto", attention_config=None, num_layers=1, batch_size_schedule=[[9, 12]]),
        "crossing": keys | {"fault": "future_targets_cross_documents", "steps": 3},
        "miscut": keys | {"fault": "rows_cut_at_the_start", "steps": 1},
    }
    found = reports(2, tmp_path, cases)
    assert [name for name, report in found.items() if not report["agrees"]] == ["crossing", "miscut"]
