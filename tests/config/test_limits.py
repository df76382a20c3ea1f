"""A size far beyond real use is refused at once and by name, and the largest real runs are not."""

import json
import re
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from megatron_lite.cli import exit_code_of, main
from megatron_lite.config import load_config, reader, syntax
from megatron_lite.config.limits import LIMITS
from megatron_lite.data import index_size
from megatron_lite.data import limits as record_limits
from megatron_lite.launch.start.choice import choose_placement
from megatron_lite.launch.start.hostfile import read_hostfile
from megatron_lite.planning import warning
from megatron_lite.training.job import open_job
from megatron_lite.utils import machine
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.notices import notices_so_far
from tests.support import ROOT, series, write_config

CAP = 6 * 10**9


@pytest.fixture
def capped(monkeypatch):
    """This process seems to run under `ulimit -v` of 6 GB."""
    getrlimit = resource.getrlimit
    monkeypatch.setattr(resource, "getrlimit", lambda k: (CAP, CAP) if k == resource.RLIMIT_AS else getrlimit(k))


def test_the_page_states_the_limits_that_hold(monkeypatch):
    def number(text):
        base, power, less = re.fullmatch(r"(\d+)(?:\^(\d+))?( - 1)?", text.replace(",", "")).groups()
        return int(base) ** int(power or 1) - bool(less)

    rows = re.findall(r"^\| (\d.*?) \| (.*?) \| (.*) \|$", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    stated = [(number(most), what, tuple(re.findall("`(.*?)`", keys))) for most, what, keys in rows]
    assert stated[: len(LIMITS)] == list(LIMITS)
    monkeypatch.setattr(record_limits, "longest_text", lambda: 1 << 62)
    assert [most for most, _, _ in stated[len(LIMITS) :]] == [
        *(reader.MAX_BYTES, reader.MAX_KEYS, syntax.MAX_DEPTH, reader.MAX_VALUES, reader.MAX_CHARACTERS),
        *(reader.MAX_DIGITS, record_limits.longest_line(), record_limits.MOST_BLANK_LINES),
    ]


def test_each_limited_key_is_refused_by_name():
    base = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "seq_length": 8, "pos_emb": "rotary"}
    base |= {"lora": {"rank": 1, "targets": "mlp"}, "rope_scaling": {"type": "llama3", "factor": 2}}
    companions = {"num_attention_heads": {"head_size": 2}, "num_kv_heads": {"attention_config": "mamba"}}
    companions["mlp_multiple_of"] = {"activation": "swiglu"}
    for limit in LIMITS:
        for key in limit.keys:
            with pytest.raises(ConfigError, match=rf"{key} \(.*({limit.most:,}|{limit.most})"):
                load_config([], base | companions.get(key, {}) | {key: 6 * limit.most})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --set train_iters=1e12", "train_iters .* 1,000,000,000,000 is too large"),
        ("train --set eval_iters=1e12", "eval_iters .* 100,000,000 batches"),
        ("train --set train_iters=null --set train_epochs=1e12", "train_epochs .* 1,000,000,000 passes"),
        ("train --set seq_length=1e9", "seq_length .* tokens in a sample"),
        ("train --set train_batch_size=1e9", "train_batch_size .* samples in a step"),
        ("plan --set hidden_size=1e9", "hidden_size .* 1,000,000 channels"),
        ("plan --set hidden_size=1e300", "hidden_size .* too large"),
        ("train --set train_batch_size=1e7 --set seq_length=1e7", "seq_length .* tokens in a step"),
        ("train --set train_iters=null --set train_tokens=1e16", "train_tokens .* steps in a run"),
        ("train --set train_iters=1e10 --set train_batch_size=1e4", "train_iters .* samples in a run"),
        ("train --set train_iters=1e8 --set eval_interval=1 --set eval_iters=1e6", "eval_iters .* validations"),
        ("train --set model_parallel_size=1e4 --set pipe_parallel_size=1e4", "ranks in a job"),
        (
            "batch --step 1 --set train_iters=null --set train_epochs=1e9 --set seq_length=2",
            "train_epochs .* steps in a run",
        ),
        ("batch --step 1 --set train_batch_size=1e8", "train_batch_size .* take 32 GB, and it can have 6 GB"),
        ("batch --step 1e15", "beyond the run"),
    ],
)
def test_too_large_a_run_is_refused(tmp_path, capsys, capped, words, message):
    verb, *options = words.split()
    assert main([verb, str(write_config(tmp_path)), *options]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_too_many_ranks_are_refused(tmp_path, capsys):
    for words in (["plan", "demo", "--world-size", "1e9"], ["train", "demo", "--nproc", "9" * 400]):
        with pytest.raises(SystemExit, match="2"):
            main(words)
        assert "the limit is 1,000,000 ranks" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="1,000,000 ranks do not fit"):
        choose_placement(load_config([]).launch, 10**6)
    (tmp_path / "hosts").write_text("".join(f"node{n} slots=9999\n" for n in range(200)))
    with pytest.raises(ConfigError, match="1,999,800 is too large"):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"comment: &a {'x' * 500_000}\neval_tasks: [{'*a,' * 100}]", "line 1: .* 20,000,000 characters"),
        ("".join(f"k{n}: 1\n" for n in range(2001)), "2,000 keys"),
        ("seed: 0x" + "f" * 5000, "100 digits"),
    ],
    ids=["aliases", "keys", "digits"],
)
def test_too_large_a_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.yml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "run.yml")


def test_the_largest_real_runs_and_intervals_that_mean_never_are_accepted():
    keys = {"num_layers": 128, "hidden_size": 16384, "num_attention_heads": 128, "padded_vocab_size": 262_144}
    keys |= {"seq_length": 8192, "train_batch_size": 16384, "train_tokens": 1e14, "model_parallel_size": 8}
    keys |= dict.fromkeys(["eval_interval", "log_interval", "exit_interval", "checkpoint_factor"], 10**18)
    load_config([], keys | {"optimizer": "adam", "maximum_tokens": 10**12}).check_trainable(131_072)


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({"hidden_size": 16384}, "weights 19.6 GB"),
        pytest.param({"pos_emb": "learned", "max_position_embeddings": 1e9}, "128 GB", marks=pytest.mark.wide),
    ],
)
def test_a_model_that_cannot_fit_is_refused_and_one_that_may_is_tried(tmp_path, keys, size):
    args, cpu = load_config(write_config(tmp_path, **keys)), torch.device("cpu")
    with pytest.raises(UserError, match=f"does not fit.*{size}.*can have 6 GB"):
        warning.warn_unless_it_fits(args, cpu, 1, CAP, capacity=CAP)
    warning.warn_unless_it_fits(args, cpu, 1, CAP, capacity=10**12)
    assert "MAY NOT FIT" in notices_so_far()[-1]


def test_an_index_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(index_size, "host_memory", lambda: 10**6)
    with pytest.raises(UserError, match=r"sample index of .*corpus\.jsonl needs 11\.8 MB"):
        open_job(load_config(write_config(tmp_path, train_iters=100_000)), 1, None)


@pytest.mark.parametrize("allocate", [bytearray, np.empty, torch.empty])
def test_a_failed_allocation_gives_a_message(capsys, capped, allocate):
    assert exit_code_of(lambda: allocate(1 << 58)) == 1
    assert re.search("out of memory .* can have 6 GB here", capsys.readouterr().err)
    assert machine.out_of_memory_message(RuntimeError("shapes cannot be multiplied")) is None


def test_each_late_pass_of_a_trillion_tokens_holds_every_document_once(tmp_path, capsys):
    keys = {"train_iters": None, "train_tokens": 10**12, "train_batch_size": 160, "seq_length": 40}
    run = write_config(tmp_path, **keys, pack_impl="unpacked")

    def texts(step):
        assert main(["batch", str(run), "--step", str(step)]) == 0
        return [bytes(row).rstrip(b"\0").decode() for row in json.loads(capsys.readouterr().out)]

    corpus = [json.loads(line)["text"] for line in (tmp_path / "corpus.jsonl").read_text().splitlines()[:160]]
    last, before = texts(156_250_000), texts(156_249_999)
    assert sorted(last) == sorted(before) == sorted(corpus) and last != before


@pytest.mark.slow
@pytest.mark.wide
def test_a_trillion_tokens_start_in_six_gigabytes(tmp_path):
    run = write_config(tmp_path, train_iters=None, train_tokens=10**12, eval_iters=1, exit_interval=2)
    limited = f'ulimit -v {CAP // 1024} && exec "$0" -m megatron_lite train "$1" --set device=cpu'
    subprocess.run(["sh", "-c", limited, sys.executable, run], check=True, cwd=ROOT, timeout=300)
    assert len(series(tmp_path / "run")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", ["-m megatron_lite plan demo", "deepy.py train.py demo", "tools/preprocess_data.py --help"]
)
def test_ctrl_c_during_an_import_gives_no_traceback(tmp_path, program):
    """The import of pydantic waits, and hides an interrupt behind another error as compiled modules do."""
    (tmp_path / "pydantic.py").write_text(
        "import time\ntry:\n    print(flush=True)\n    time.sleep(60)\nfinally:\n    raise ImportError\n"
    )
    process = subprocess.Popen(
        [sys.executable, *program.split()],
        cwd=ROOT,
        env={"PYTHONPATH": f"{tmp_path}:{ROOT}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    process.stdout.readline()
    time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=30)[1], process.returncode) == (b"", 130)
