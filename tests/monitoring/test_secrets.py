"""Nothing that a run stores or sends holds a secret of its config, and what it stores still loads."""

import json
import shutil
import sys
from pathlib import Path

import yaml

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli import main
from megatron_lite.config import load_config
from megatron_lite.config.stored import storable_config, storable_texts
from megatron_lite.utils.notices import notices_so_far
from tests import support
from tests.monitoring.test_history import SMALL
from tests.support import run_record, train_here, write_config

SECRETS = {
    "env": {"OPENAI_APIKEY": "sesame-1", "INNOCENT": "sesame-2", "HTTPS_PROXY": "http://me:sesame-3@127.0.0.1:9"},
    "launcher_args": ["--export=ALL,HF_TOKEN=sesame-4", "-x", "A=sesame-5", "-xB=sesame-6", "--exclusive"],
    "deepspeed_extra_args": {"comet": {"enabled": False, "api_key": "sesame-7"}},
    "comment": "from ftp://me:sesame-8@127.0.0.1/",
}


def test_no_secret_is_stored_shown_or_sent(tmp_path, monkeypatch, capfd):
    def with_a_comment(*arguments, **keys):
        path = write_config(*arguments, **keys)
        path.write_text(f"# the password is sesame-10\n{path.read_text()}")
        return path

    monkeypatch.setattr(support, "write_config", with_a_comment)
    monkeypatch.setenv("SLURM_EXPORT_ENV", "ALL,HF_TOKEN=sesame-4")
    monkeypatch.setattr(sys, "argv", ["train.py", "--set", "env.INNOCENT=sesame-2"])
    keys = SMALL | SECRETS | {"save": tmp_path / "save", "load": tmp_path / "save"}
    train_here(tmp_path, **keys, exit_interval=1, use_wandb=True, tensorboard_dir=tmp_path / "board")
    log_dir = train_here(tmp_path, **keys, exit_interval=1)
    assert (run_record(log_dir)["step"], run_record(log_dir)["resume_count"]) == (2, 1)
    assert main(["report", str(log_dir), "--output", str(tmp_path / "report.html")]) == 0
    assert main(["plan", str(tmp_path / "run.yml")]) == 0

    assert "sesame" not in "".join(capfd.readouterr())
    holding = [path.name for path in tmp_path.rglob("*") if path.is_file() and b"sesame" in path.read_bytes()]
    assert holding == ["run.yml"]
    checkpoint = Checkpoint.open(tmp_path / "save")
    assert checkpoint.config == run_record(log_dir)["config"]
    assert checkpoint.config["launcher_args"] == ["--export=<hidden>", "-x", "<hidden>", "-x<hidden>", "--exclusive"]
    assert list(checkpoint.config["env"]) == sorted(SECRETS["env"])

    loaded = load_config(checkpoint.path / "configs/1-run.yml")
    assert (loaded.launch.env, loaded.launch.launcher_args, loaded.run.train_iters) == ({}, (), 6)
    assert loaded.layout.deepspeed_extra_args == {"comet": {"enabled": False}}
    assert any("HTTPS_PROXY, INNOCENT, OPENAI_APIKEY are left out" in notice for notice in notices_so_far())


def test_a_report_hides_what_an_earlier_release_recorded(tmp_path):
    log_dir = shutil.copytree(Path(__file__).parent / "samples" / "run-1", tmp_path / "run")
    record = run_record(log_dir)
    record |= {"config": record["config"] | SECRETS, "notes": [SECRETS["comment"]]}
    (log_dir / "run.json").write_text(json.dumps(record))
    assert main(["report", str(log_dir), "--output", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "env.INNOCENT" in page and "sesame" not in page


def test_a_stored_text_means_what_the_file_meant(tmp_path):
    text = """
    {"wandb-run-name": "1e5", # sesame
     wandb_group: 'a # b', jsonl_key: key, min_lr: 6e-5, stage_name: "Übung",
     launcher-args: "--export sesame", eval_launcher: slurm, eval_sbatch_options: [--export=sesame]}
    """
    (tmp_path / "given.yml").write_text(text)
    (tmp_path / "stored.yml").write_text(stored := storable_texts({"given.yml": text})["given.yml"])
    given = load_config(tmp_path / "given.yml", {"log_dir": "a", "launcher_args": None, "eval_sbatch_options": None})
    assert load_config(tmp_path / "stored.yml", {"log_dir": "a"}).resolved() == given.resolved()
    assert "sesame" not in stored and yaml.safe_load(stored)["launcher-args"] == ["--export=<hidden>"]


def test_redaction_never_changes_the_stored_model(monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "layernorm")
    assert storable_config({"norm": "layernorm", "comment": "layernorm"}) == {
        "norm": "layernorm",
        "comment": "<hidden>",
    }
