"""`batch_size_schedule` and `curriculum_learning`: what each step reads, and all that is counted from it."""

import json
import math
from itertools import accumulate

import numpy as np
import pytest
import torch

from megatron_lite.checkpoint import Checkpoint, peek_start
from megatron_lite.cli import main
from megatron_lite.config import load_config
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.monitoring.report.progress import total
from megatron_lite.monitoring.report.runs import read_run
from megatron_lite.planning.plan import make_plan
from megatron_lite.training import trainer
from megatron_lite.training.batches import BatchLoader
from megatron_lite.training.engine.deepspeed_patches import import_deepspeed
from megatron_lite.training.job import open_job
from megatron_lite.training.lookup import batch_of_step
from megatron_lite.training.state import ReadingOrder
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from megatron_lite.verification.sizing import Sizing
from tests.support import TINY, metric_lines, run_record, series, train_here, train_on_ranks, write_config
from tests.training.test_guards import GUARD, events, planted
from tests.training.test_layouts import BF16, FP16, PP2, RECOMPUTE, SP, zero


def curriculum(schedule_type="fixed_linear", first=4, last=16, **keys):
    block = {"enabled": True, "curriculum_type": "seqlen", "min_difficulty": first, "max_difficulty": last}
    return {"curriculum_learning": block | {"schedule_type": schedule_type, "schedule_config": keys}}


GROWING = curriculum(total_curriculum_step=6, difficulty_step=4) | {"batch_size_schedule": [[1, 4], [3, 12], [6, 8]]}
SIZES = [(4, 4), (4, 8), (12, 8), (12, 12), (12, 12), (8, 16), (8, 16)]
ATTENTION = {"num_layers": 1, "attention_config": None}


def sizes_of(keys, steps):
    args = load_config([], TINY | keys)
    order = ReadingOrder.from_the_start(args.batch_sizes(1), args.batch)
    return [order.stride_of(step)[2:4] for step in range(1, steps + 1)]


@pytest.fixture
def read(monkeypatch):
    """The rows that each training step was given."""
    steps, to_device = [], BatchLoader.to_device

    def watch(loader, local, *seed):
        if seed:
            steps.append([row for each in local.micro_batches for row in each.tokens.tolist()])
        return to_device(loader, local, *seed)

    monkeypatch.setattr(BatchLoader, "to_device", watch)
    return steps


@pytest.mark.parametrize(
    "keys",
    [
        curriculum("fixed_linear", 64, 2048, total_curriculum_step=2000, difficulty_step=8),
        curriculum(
            "fixed_linear", 10, 1001, total_curriculum_step=77, difficulty_step=16, root_degree=2, difficulty=[8]
        ),
        curriculum("fixed_linear", 8, 4096, total_curriculum_step=1000, difficulty_step=64),
        curriculum("fixed_root", 8, 2048, total_curriculum_step=1500, difficulty_step=8, root_degree=2),
        curriculum("fixed_root", 100, 999, total_curriculum_step=300, difficulty_step=1, root_degree=3),
        curriculum("fixed_discrete", 8, 2048, difficulty=[64, 32, 512, 2048], max_step=[5, 10, 700]),
        curriculum("fixed_discrete", 8, 512, difficulty=[64, 1024, 128], max_step=[1, 9]),
        curriculum("fixed_discrete", 256, 256, difficulty=[64, 512], max_step=[9]),
    ],
    ids=lambda keys: "-".join(map(str, [*keys["curriculum_learning"].values()][2:5])),
)
def test_lengths_are_those_of_deepspeed_as_neox_drives_it(keys):
    """NeoX asks for the difficulty of `iteration + 1`, and cuts only rows that are longer."""
    import_deepspeed("cpu")
    from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler

    scheduler = CurriculumScheduler(keys["curriculum_learning"])
    expected = [min(2048, scheduler.update_difficulty(iteration + 1)) for iteration in range(2100)]
    assert [length for _, length in sizes_of(keys | {"seq_length": 2048}, 2100)] == expected


def test_keys_that_ask_for_nothing():
    for off in (False, {}, {"enabled": False}, GROWING["curriculum_learning"] | {"enabled": "false"}):
        assert sizes_of({"curriculum_learning": off}, 1) == [(8, 16)]
    keys = curriculum(total_curriculum_step=6, difficulty_step=4, root_degree=2)
    assert "curriculum_learning.schedule_config.root_degree" in load_config([], TINY | keys).inert_keys()
    assert sizes_of({"deepspeed_extra_args": keys}, 1) == [(8, 4)]


def test_points_in_tokens_and_samples():
    keys = curriculum(total_curriculum_step="480 tokens", difficulty_step=2)
    keys["batch_size_schedule"] = [[0, 2], ["30 tokens", 4], ["31 tokens", 6], ["300 tokens", 10]]
    expected, tokens = [], 0
    for _ in range(20):
        length = min(16, (4 + 12 * tokens // 480) // 2 * 2)
        expected.append((2 if tokens < 30 else 4 if tokens < 31 else 6 if tokens < 300 else 10, length))
        tokens += math.prod(expected[-1])
    assert sizes_of(keys, 20) == expected
    keys = curriculum("fixed_discrete", difficulty=[4, 16], max_step=["16 samples"])
    assert sizes_of(keys | {"batch_size_schedule": [["20 samples", 2]]}, 4) == [(8, 4), (8, 4), (8, 16), (2, 16)]


def test_everything_is_counted_from_what_was_trained_on(tmp_path, read, monkeypatch, capsys):
    validated, on_split = [], trainer.Validation.on_split
    monkeypatch.setattr(trainer.Validation, "on_split", lambda *each: validated.append(each[3:]) or on_split(*each))
    tokens = list(accumulate(map(math.prod, SIZES)))
    keys = ATTENTION | GROWING | {"train_iters": None, "train_tokens": tokens[-1] + 100, "warmup_iters": "144 tokens"}
    keys |= {"lr_decay_style": "linear", "eval_iters": 1, "eval_interval": "200 tokens", "peak_theoretical_tflops": 1}
    log_dir = train_here(tmp_path, **keys, save=tmp_path / "saved", checkpoint_factor="300 tokens")
    config = tmp_path / "run.yml"

    assert [np.shape(rows) for rows in read] == SIZES
    assert list(zip(series(log_dir, "train/batch_size"), series(log_dir, "train/seq_length"), strict=True)) == SIZES
    whole_rows = open_job(load_config(config), 1, None).train.rows(0, 60).tokens.tolist()
    trained = [row for rows in read for row in rows]
    assert trained == [whole[: len(row)] for whole, row in zip(whole_rows, trained, strict=True)]
    capsys.readouterr()
    for step, rows in enumerate(read, 1):
        assert main(["batch", str(config), "--step", str(step)]) == 0
        assert [row[:-1] for row in json.loads(capsys.readouterr().out)] == rows

    assert series(log_dir, "train/tokens") == tokens == [16, 48, 144, 288, 432, 560, 688]
    rates = [0.01 * (each / 144 if each <= 144 else (688 - each) / 544) for each in tokens]
    assert series(log_dir, "train/learning_rate") == pytest.approx(rates)
    assert validated == [(4, 0), (5, 8), (7, 16), (7,)]
    assert {path.name for path in (tmp_path / "saved").glob("global_step*")} == {"global_step5", "global_step7"}
    assert "up to step 5: 272 of the 960 tokens that the run reads (28.3%) are never" in "".join(notices_so_far())
    assert "688 tokens in all, and 272 dropped" in run_record(log_dir)["summary"]["batch"]

    # One attention layer and the head, forward and backward. A token attends to (length + 1) / 2 keys on average.
    flops = [math.prod(size) * 3 * (24 * 32**2 + 2 * 514 * 32 + 2 * 32 * (size[1] + 1)) for size in SIZES]
    steps = [line for line in metric_lines(log_dir) if "train/lm_loss" in line]
    for line, size, expected in zip(steps, SIZES, flops, strict=True):
        seconds = line["runtime/iteration_time"]
        assert line["runtime/tokens_per_sec"] * seconds == pytest.approx(math.prod(size))
        assert line["runtime/model_flops_utilization"] * seconds * 1e10 == pytest.approx(expected)
    plan = make_plan(load_config(config))
    assert (plan["steps"], plan["tokens"], plan["dropped_tokens"], plan["tokens_per_step"]) == (7, 688, 272, 192)
    assert plan["flops"] == pytest.approx(sum(flops)) == total(read_run(log_dir, "run"), "flops")
    assert main(["inspect", str(tmp_path / "saved"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 688


def test_epochs_count_rows_and_data_stages_trained_tokens(tmp_path):
    def job(**keys):
        return open_job(load_config(write_config(tmp_path, **ATTENTION | keys)), 1, None)

    samples = job(train_iters=None, train_epochs=1, train_batch_size=2).total_steps * 2
    assert job(**GROWING, train_iters=None, train_epochs=1).total_steps == 5 + (samples - 44) // 8
    paths = {"data_path": None, "split": None, "train_data_paths": [tmp_path / "corpus.jsonl"] * 2}
    stages = {"train_data_weights": [1, 0], "data_stages": [{"from_tokens": 144, "train_data_weights": [0, 1]}]}
    assert job(**GROWING | paths | stages).train.datasets(0, 24).tolist() == [0] * 20 + [1] * 4


def test_a_schedule_can_change_or_go_at_a_resume(tmp_path, read):
    keys = ATTENTION | {
        "save": tmp_path / "saved",
        "load": tmp_path / "saved",
        "train_iters": None,
        "train_tokens": 800,
    }
    train_here(tmp_path, **keys | GROWING, exit_interval=3)
    later = curriculum("fixed_discrete", difficulty=[4, 6, 16], max_step=["100 tokens", "150 tokens"])
    train_here(tmp_path, **keys | later, batch_size_schedule=[[2, 2], [6, 10]], exit_interval=6)
    assert "are now 2 x 6 tokens from step 4, 2 x 16 tokens from step 5, 10 x 16 tokens from step 6" in "".join(
        notices_so_far()
    )
    log_dir = train_here(tmp_path, **keys)

    assert [np.shape(rows) for rows in read] == [*SIZES[:3], (2, 6), (2, 16), (10, 16), *[(8, 16)] * 3]
    assert series(log_dir, "train/tokens")[-1] == 732
    args = load_config(tmp_path / "run.yml")
    whole_rows = open_job(args, 1, peek_start(args.checkpoint)).train.rows(0, 58).tokens.tolist()
    trained = [row for rows in read for row in rows]
    assert trained == [whole[: len(row)] for whole, row in zip(whole_rows, trained, strict=True)]
    assert [[row[:-1] for row in batch_of_step(args, step, None).tokens] for step in range(1, 10)] == read


def test_a_rollback_keeps_the_sizes_and_passes_over_the_spike(tmp_path, read):
    keys = curriculum("fixed_discrete", difficulty=[14, 16], max_step=[23]) | {
        "batch_size_schedule": [[21, 12], [25, 4]]
    }
    keys = planted(tmp_path, [20, 21, 22], **keys) | GUARD | {"rollback_after_spikes": 3, "checkpoint_factor": 8}
    keys |= {"save": tmp_path / "saved", "load": tmp_path / "saved"}
    train_here(tmp_path, **keys, exit_interval=26)
    log_dir = train_here(tmp_path, **keys)
    (rollback,) = events(log_dir, "rollback")
    assert (rollback["back_to"], rollback["samples_passed_over"]) == (16, [152, 184])
    kept = read[:16] + read[22:]
    assert [np.shape(rows) for rows in kept] == [(8, 14)] * 20 + [(12, 14)] * 3 + [(12, 16)] + [(4, 16)] * 6
    args = load_config(tmp_path / "run.yml")
    everything = open_job(args, 1, peek_start(args.checkpoint)).train.rows(0, 264).tokens[:, 0].tolist()
    assert [row[0] for rows in kept for row in rows] == everything[:152] + everything[184:]
    assert [row[:-1] for row in batch_of_step(args, 24, None).tokens] == kept[23]


def test_a_new_schedule_still_passes_over_a_spike_that_lies_ahead():
    """The stored form, as a run that stopped while it replayed has it."""
    order = ReadingOrder.model_validate({"strides": [[1, 0, 8, 4, 12], [20, 176, 8, 4, 12], [22, 192, 8, 16, 0]]})
    args = load_config([], TINY | {"batch_size_schedule": [[1, 10], [21, 2]]})
    order.continue_with(17, args.batch_sizes(1), args.batch)
    assert [order.first_sample(step) for step in range(16, 23)] == [120, 128, 138, 176, 186, 196, 198]


@pytest.mark.parametrize(
    ("keys", "ranks", "message"),
    [
        ({"batch_size_schedule": [[1, 4], [5, 6]]}, 2, "batch of 6 from step 5 is no multiple of a micro-batch of 2"),
        ({"batch_size_schedule": [[1, 3]], "train_batch_size": None}, 2, "batch of 3 from step 1 .* fewer"),
        ({"batch_size_schedule": [[9, 4], [5, 8]]}, 1, "5 follows 9"),
        ({"batch_size_schedule": [[0, 4], [1, 8]]}, 1, "both mean the first step"),
        ({"batch_size_schedule": [[5, 4], ["1e3 tokens", 8]]}, 1, "different units"),
        ({"batch_size_schedule": [["5%", 4]]}, 1, "no percentage"),
        ({"batch_size_schedule": [5, 4]}, 1, r"list of \[STEP, GLOBAL_BATCH\] pairs"),
        ({"batch_size_schedule": [[5, 10**9]]}, 1, "too large"),
        (curriculum(total_curriculum_step=9), 1, "fixed_linear needs difficulty_step"),
        (curriculum(total_curriculum_step=0, difficulty_step=2), 1, "1 or more"),
        (curriculum(last=10**7, total_curriculum_step=9, difficulty_step=2), 1, "lengths in a curriculum"),
        (curriculum("fixed_discrete", difficulty=[4, 8], max_step=[3, 6]), 1, "one entry more"),
        (curriculum("custom"), 1, "fixed_linear"),
        (
            curriculum(total_curriculum_step=9, difficulty_step=1)
            | {"model_parallel_size": 2, "sequence_parallel": True, "train_micro_batch_size_per_gpu": 1},
            2,
            "(?s)curriculum_learning.*length of 5",
        ),
        (curriculum(total_curriculum_step=9, difficulty_step=3) | {"context_parallel_size": 2}, 2, "length of 9"),
        (GROWING | {"train_impl": "dpo"}, 1, "(?s)curriculum_learning.*dpo judges whole responses"),
        (GROWING | {"float8_recipe": "rowwise"}, 1, "(?s)float8_recipe.*length of 4"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_what_cannot_run_is_refused_before_any_process(keys, ranks, message):
    with pytest.raises(ConfigError, match=message):
        load_config([], TINY | keys).check_trainable(ranks)


def test_plan_points_out_a_size_that_is_never_reached():
    make_plan(load_config([], TINY | {"train_iters": 9, "batch_size_schedule": [[1, 4], [2e9, 8]]}))
    assert "reaches 8 x 16 tokens at step 2,000,000,000" in "".join(notices_so_far())


def test_plan_offers_only_layouts_that_divide_every_size():
    keys = curriculum(first=6, total_curriculum_step=6, difficulty_step=2) | {"batch_size_schedule": [[1, 6], [4, 24]]}
    args = load_config([], TINY | keys | {"train_batch_size": None, "train_micro_batch_size_per_gpu": None})
    plan = make_plan(args, 4, "H100")
    assert plan["layouts"] and plan["time"]["run_seconds"] < 10 * plan["time"]["step_seconds"]
    for each in plan["layouts"]:
        load_config([], args.resolved(defaults=False) | each["keys"]).check_trainable(4)


def assert_same_run(actual, expected, tolerance=1e-4):
    for name in ("train/lm_loss", "train/grad_norm", "train/tokens", "validation/lm_loss", "train/mtp_loss"):
        assert series(actual, name) == pytest.approx(series(expected, name), rel=tolerance), (actual.name, name)


COMMON = GROWING | {"train_iters": 7, "eval_iters": 1, "eval_interval": 3, "document_masking": True, "mtp_heads": 2}
TP2 = {"model_parallel_size": 2}
CP2 = {"context_parallel_size": 2}


@pytest.mark.slow
def test_every_layout_and_a_move_between_them_give_the_same_run(tmp_path):
    saved, expected = {"save": tmp_path / "saved", "load": tmp_path / "saved"}, train_here(tmp_path, "one", **COMMON)
    layouts = {"zero3": zero(3), "sequence": TP2 | SP, "context": CP2}
    legs = {"first": PP2 | {"exit_interval": 4}, "second": zero(2)}
    legs = {name: keys | saved | {"log_dir": tmp_path / "moved"} for name, keys in legs.items()}
    train_on_ranks(2, tmp_path, {name: COMMON | keys for name, keys in (layouts | legs).items()})
    for name in (*layouts, "moved"):
        assert_same_run(tmp_path / name, expected)
    assert not any("batches to come" in note for note in run_record(tmp_path / "moved")["notes"])
    assert Checkpoint.open(tmp_path / "saved").state["changed_at"] is None


@pytest.mark.slow
@pytest.mark.wide
def test_sixteen_bits_offload_and_experts(tmp_path):
    keys = COMMON | {
        "train_iters": 3,
        "attention_config": ["global"] * 2,
        "moe_num_experts": 2,
        "moe_router_type": "topk",
        "moe_top_k": 2,
    }
    expected = train_here(tmp_path, "one", **keys)
    in_fp32 = {"data_types": {"grad_accum_dtype": "fp32"}}
    exact = {"offload": zero(2, cpu_offload=True) | RECOMPUTE, "experts": zero(2) | {"expert_parallel_size": 2}}
    rounded = {"bf16": BF16 | zero(1) | in_fp32, "fp16": FP16 | PP2}
    train_on_ranks(2, tmp_path, {name: keys | own for name, own in (exact | rounded).items()})
    for name in exact | rounded:
        assert_same_run(tmp_path / name, expected, 1e-4 if name in exact else 3e-2)


@pytest.mark.slow
@pytest.mark.wide
def test_compile_takes_more_lengths_than_its_limit_of_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_lite.training.compiling._MOST_GRAPHS", 2)
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 2)
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options, **keys: compile(function, backend="eager", **keys))
    torch.compiler.reset()
    compiled = train_here(tmp_path, "compiled", **ATTENTION | COMMON, compile=True)
    torch.compiler.reset()
    assert_same_run(compiled, train_here(tmp_path, "eager", **ATTENTION | COMMON))


def test_verify_goes_round_the_sizes_of_a_whole_run():
    keys = curriculum(total_curriculum_step=5000, difficulty_step=4) | {"batch_size_schedule": [[1000, 12], [2000, 16]]}
    args = load_config([], TINY | keys)
    for sizes, expected in (
        (BatchSizes(2, 8, 1, 16), [(8, 4), (12, 8), (16, 16), (8, 4)]),
        (BatchSizes(1, 2, 1, 16), [(1, 4), (2, 8), (2, 16), (1, 4)]),  # shrunk, and the batch still changes
    ):
        trial = Sizing([0, 1], sizes, 1, "cpu").apply(args)
        order = ReadingOrder.from_the_start(trial.batch_sizes(1), trial.batch)
        assert [order.stride_of(step)[2:4] for step in range(1, 5)] == expected
