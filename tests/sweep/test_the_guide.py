"""The commands of docs/experiments.md, as they stand there, with a tiny model."""

import csv
import json
import re
import shlex
from pathlib import Path

import pytest
import torch

import megatron_lite as ml
from tests.support import ROOT, python, run_record, series

pytestmark = [pytest.mark.slow, pytest.mark.wide]

GUIDE = (ROOT / "docs/experiments.md").read_text().partition("## Variants with")[0]
TINY = "hidden_size: 24\nffn_hidden_size: 32\nseq_length: 16\ntrain_micro_batch_size_per_gpu: 2\n"
DOMAINS = {
    "web": lambda n: f"Page {n} says {'hello and ' * (n % 3)}goodbye.",
    "code": lambda n: f"def f{n}(x):\n    return x[{n % 5}]",
    "math": lambda n: f"{n} + {n % 9} = {n + n % 9}",
}


def write_files():
    Path("data").mkdir()
    for domain, text in DOMAINS.items():
        for name, numbers in ((domain, range(300)), (f"{domain}-valid", range(300, 307))):
            Path(f"data/{name}.jsonl").write_text("".join(json.dumps({"text": text(n)}) + "\n" for n in numbers))
    for text, name in re.findall(r"```yaml\n(# (\S+)\n.*?)```", GUIDE, re.DOTALL):
        Path(name).write_text(text + TINY * (name == "base.yml"))


def test_an_ablation_an_anneal_and_its_average(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()
    for line in "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)).replace("\\\n", "").splitlines():
        python("-m", "megatron_lite", *shlex.split(line)[1:], fresh=False)

    with open("ablation/results.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["status"], row["step"]) for row in rows] == [("finished", "100")] * 6
    assert len({row["parameters"] for row in rows}) == 3
    for domain in DOMAINS:
        metric = f"validation/{domain}/lm_loss"
        curves = [series(f"ablation/logs/{row['name']}", metric) for row in rows]
        assert [float(row[metric]) for row in rows] == [curve[-1] for curve in curves]
        assert all(len(curve) == 5 and curve[-1] < curve[0] / 1.5 for curve in curves)
        assert {path.suffix for path in Path("figures").glob(f"validation*{domain}*lm_loss*")} == {".pdf", ".csv"}

    record, trunk = run_record("logs/anneal"), "ablation/logs/hybrid_lr-0.01"
    assert (record["parent"]["run_id"], record["parent"]["step"]) == (run_record(trunk)["run_id"], 100)
    rates = series("logs/anneal", "train/learning_rate")
    assert len(rates) == 30 and rates == sorted(rates, reverse=True) and rates[-1] == pytest.approx(3e-4)
    assert len(series(trunk)) == 100
    math_tokens = [series(log_dir, "data/math/tokens")[-1] for log_dir in (trunk, "logs/anneal")]
    assert math_tokens == pytest.approx([0.1 * 3200, 0.1 * 3200 + 0.4 * 960], abs=16)

    steps = [ml.load_model(f"anneal/global_step{step}").state_dict() for step in (110, 120, 130)]
    for name, values in ml.load_model("averaged").state_dict().items():
        torch.testing.assert_close(values, sum(each[name] for each in steps) / 3)
    paths = [f"data/{domain}-valid.jsonl" for domain in DOMAINS]
    python("-m", "megatron_lite", "eval", "anneal", "--data", *paths, "--output", "last.json", fresh=False)
    averaged, last = (json.loads(Path(f"{name}.json").read_text())["data"] for name in ("averaged", "last"))
    for domain, path in zip(DOMAINS, paths, strict=True):
        assert last[path]["loss"] == pytest.approx(series("logs/anneal", f"validation/{domain}/lm_loss")[-1], abs=1e-5)
        assert averaged[path]["tokens"] == last[path]["tokens"] and averaged[path]["loss"] != last[path]["loss"]
        assert averaged[path]["loss"] < series(trunk, f"validation/{domain}/lm_loss")[0]
    assert "anneal" in Path("anneal.html").read_text()
