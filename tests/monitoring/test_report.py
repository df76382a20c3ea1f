import csv
import json
import re
import shutil
import statistics
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from megatron_lite.cli import main
from megatron_lite.monitoring.report.scaling import fit_scaling_law
from tests.support import python, run_record

SAMPLE = Path(__file__).parent / "samples" / "run-1"
LOSS_ONLY = ("--metrics", "train/lm_loss")  # drawing is what takes the time


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.rows = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))
        if name == "tr":
            self.rows.append([])

    def handle_data(self, text):
        self.texts.append(text)
        if self.rows:
            self.rows[-1].append(text)

    @property
    def charts(self):
        return [attributes["aria-label"] for tag, attributes in self.tags if tag == "svg"]


def copy_of_sample(folder, **config):
    shutil.copytree(SAMPLE, folder)
    record = run_record(folder)
    (folder / "run.json").write_text(json.dumps(record | {"config": record["config"] | config}))
    return folder


def made_up_run(folder, losses, first_step=1, tokens_per_step=100, record=None, more=None, **config):
    """Each step takes 36 seconds, and a token 600 FLOPs."""
    folder.mkdir()
    lines = (
        {"step": step, "train/lm_loss": loss, "train/tokens": step * tokens_per_step, "runtime/iteration_time": 36}
        | (more or {})
        for step, loss in enumerate(losses, first_step)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    stage = {"first_step": 0, "step": len(losses), "model": {"flops_per_token": 600}}
    facts = {"version": 1, "run_id": folder.name, "status": "finished", "stages": {"main": stage}, "config": config}
    (folder / "run.json").write_text(json.dumps(facts | (record or {})))
    return folder


def report(tmp_path, *arguments):
    assert main(["report", *map(str, arguments), "--output", str(tmp_path / "report.html")]) == 0
    return Page(tmp_path / "report.html")


def figures(tmp_path, *arguments):
    return report(tmp_path, *arguments, "--figures", tmp_path / "figures", "--format", "svg")


def rows_of(tmp_path, name):
    with (tmp_path / "figures" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def plotted(tmp_path, name="train-lm_loss"):
    """Each series' rows of x, y, low and high."""
    series = {}
    for row in rows_of(tmp_path, name):
        series.setdefault(row.pop("series"), []).append(tuple(round(float(cell), 9) for cell in row.values()))
    return series


def test_runs_of_record_format_1_give_every_metric_events_energy_and_the_keys_that_differ(tmp_path):
    other = {"type": "adam", "params": {"lr": 0.5}}
    page = report(tmp_path, copy_of_sample(tmp_path / "a"), copy_of_sample(tmp_path / "b", optimizer=other))

    assert page.charts[:3] == ["Training loss", "Validation loss", "Final validation loss"]
    assert len(page.charts) == 1 + len(set(re.findall(r'"(\w+/\w+)"', (SAMPLE / "metrics.jsonl").read_text())))
    assert "a, step 2: stopped reason: exit_interval" in "\n".join(page.texts)
    assert page.rows[1][:7] == ["a", "1", "finished", "39,200", "384", "9.58e+07", "5.0378"]
    assert {"3 Wh (100% estimated)", "about 0.6 g"} <= set(page.texts)
    start = page.rows.index(["Key", "a", "b"])
    assert page.rows[start + 1][:3] == ["optimizer.params.lr", "0.01", "0.5"] and page.rows[start + 2][0] == "Run"


def test_metrics_of_any_name_are_drawn_and_layers_share_a_chart(tmp_path):
    names = ["data/web/tokens", "train/mine", "validation/code/bits_per_byte", "own"]
    layers = [f"gradient_norms/blocks.{layer}.up.weight" for layer in range(3)]
    run = made_up_run(tmp_path / "run", [2, 1], more=dict.fromkeys(names + layers, 1))
    assert {*names, "gradient_norms/blocks.N.up.weight"} <= set(report(tmp_path, run).charts)


def test_a_point_lies_where_the_axis_labels_say_and_a_pdf_has_no_type_3_font(tmp_path):
    run = made_up_run(tmp_path / "run", [4, 2], first_step=5)
    report(tmp_path, run, *LOSS_ONLY, "--figures", tmp_path, "--format", "svg", "pdf")
    svg = ElementTree.parse(tmp_path / "train-lm_loss.svg")

    def places(axis):
        ticks = (group for group in svg.iterfind(".//{*}g") if group.get("id", "").startswith(f"{axis}tick"))
        return {float(tick.find(".//{*}text").text): float(tick.find(".//{*}use").get(axis)) for tick in ticks}

    line = next(path for path in svg.iterfind(".//{*}path[@clip-path]") if "#0072b2" in path.get("style"))
    x, y = places("x"), places("y")
    assert [float(each) for each in re.findall(r"[\d.]+", line.get("d"))] == pytest.approx([x[5], y[4], x[6], y[2]])
    pdf = (tmp_path / "train-lm_loss.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


@pytest.mark.parametrize(("axis", "per_step"), [("steps", 1), ("tokens", 100), ("flops", 60_000), ("hours", 0.01)])
def test_a_branch_is_drawn_from_its_fork_on_every_axis(tmp_path, axis, per_step):
    parent = {"run_id": "trunk", "checkpoint": "save/global_step2", "step": 2, "finetune": False}
    trunk = made_up_run(tmp_path / "trunk", [9, 8, 7, 6])
    branch = made_up_run(tmp_path / "anneal", [5, 4], first_step=3, record={"parent": parent})
    tuned = made_up_run(tmp_path / "tuned", [3], record={"parent": parent | {"finetune": True}})
    figures(tmp_path, branch, trunk, tuned, "--x", axis, *LOSS_ONLY)
    points = {name: [(round(x / per_step, 6), y) for x, y, *_ in rows] for name, rows in plotted(tmp_path).items()}
    assert points == {"anneal": [(2, 8), (3, 5), (4, 4)], "trunk": [(1, 9), (2, 8), (3, 7), (4, 6)], "tuned": [(1, 3)]}


def test_seeds_are_a_mean_with_a_band_and_the_final_loss_is_plotted_against_the_key(tmp_path):
    finals = {0.001: [3, 4, 8], 0.01: [1, 2, 3]}
    runs = [
        made_up_run(tmp_path / f"lr{lr}-seed{seed}", [9, final], seed=seed, lr=lr, min_lr=lr / 10, save=f"{lr}{seed}")
        for lr, values in finals.items()
        for seed, final in enumerate(values)
    ]
    behind = made_up_run(tmp_path / "behind", [7], record={"status": "failed"}, seed=7, lr=0.01, min_lr=0.001)
    page = figures(tmp_path, *runs, behind, *LOSS_ONLY)

    assert plotted(tmp_path) == {
        "lr0.001": [(1, 9, 9, 9), (2, 5, 3, 8)],
        "lr0.01": [(1, 9, 9, 9), (2, 2, 1, 3)],
        "behind": [(1, 7, 7, 7)],
    }
    assert plotted(tmp_path, "train-lm_loss-by-lr") == {"": [(0.001, 5, 3, 8), (0.01, 2, 1, 3)]}
    assert [row[0] for row in page.rows[1:4]] == ["lr0.01", "lr0.001", "behind"]
    assert page.rows[2][6] == f"5.0000 ± {statistics.stdev(finals[0.001]):.4f}"
    assert [row["flops"] for row in rows_of(tmp_path, "runs")] == ["120000"] * 6 + ["60000"]


def chinchilla(parameters, tokens):
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28


def test_the_fit_recovers_known_coefficients():
    parameters, tokens = (each.ravel() for each in np.meshgrid(np.geomspace(1e7, 1e10, 5), np.geomspace(1e9, 1e12, 4)))
    losses = chinchilla(parameters, tokens)
    assert fit_scaling_law(parameters, tokens, losses)[:5] == pytest.approx((1.69, 406.4, 0.34, 410.7, 0.28), rel=1e-3)

    noisy = fit_scaling_law(parameters, tokens, losses * np.random.default_rng(0).normal(1, 0.002, losses.shape))
    assert (noisy.E, noisy.alpha, noisy.beta) == pytest.approx((1.69, 0.34, 0.28), rel=0.05)
    assert 0.001 < noisy.error < 0.003


def test_the_fit_has_only_the_terms_that_the_runs_can_decide():
    sizes = np.geomspace(1e7, 1e10, 6)
    fixed = fit_scaling_law(sizes, np.full(6, 1e10), chinchilla(sizes, 1e10))
    assert fixed[:4] == pytest.approx((1.69 + 410.7 / 1e10**0.28, 406.4, 0.34, 0), rel=1e-3)
    assert fit_scaling_law(sizes, 20 * sizes, chinchilla(sizes, 20 * sizes)).B == 0
    assert fit_scaling_law(sizes[:3], sizes[:3], 12 / sizes[:3] ** 0.076)[:3] == pytest.approx((0, 12, 0.076), rel=1e-3)
    assert fit_scaling_law(sizes[:2], sizes[:2], np.array([3.0, 2])) is None
    assert fit_scaling_law(np.array([100.0, 110, 120]), sizes[:3], np.array([3.0, 2.9, 2.8])) is None
    assert fit_scaling_law(sizes, sizes, np.linspace(2, 3, 6)) is None


def test_each_architecture_gets_a_law_through_its_best_runs(tmp_path):
    runs = [
        made_up_run(
            tmp_path / f"{mixer}-{size}-{lr}",
            [2 + 100 / size**alpha + (lr == 1)],
            record={"parameters": size},
            attention_config=[[[mixer], "all"]],
            hidden_size=size,
            lr=lr,
        )
        for mixer, alpha in (("mamba", 0.4), ("global", 0.3))
        for size in (10**4, 10**5, 10**6, 10**7)
        for lr in (0.1, 1)
    ]
    text = " ".join(report(tmp_path, *runs, *LOSS_ONLY).texts)
    assert "mamba: L = 2 + 100 / N^0.400" in text and "global: L = 2 + 100 / N^0.300" in text


def test_text_stays_text_and_nothing_is_loaded(tmp_path):
    text = "=</td><script>alert(1)</script><img src='x'>\" & {braces} $\\frac$"
    folder = copy_of_sample(tmp_path / "=<b>$x^$\x01", wandb_group=text, env={text: text}, activation=text)
    record = run_record(folder)
    record["notes"], record["stages"] = [text], {text: record["stages"]["base"]}
    record["events"].append({"event": text, "time": 0, "step": 1, text: text})
    (folder / "run.json").write_text(json.dumps(record))
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 3, f"train/{text}": -1}))

    page = figures(tmp_path, folder, copy_of_sample(tmp_path / "_plain"), "--metrics", "train/=*", "train/lm_loss")
    assert page.texts.count(text) >= 5 and folder.name in page.texts and f"train/{text}" in page.charts
    assert not {"script", "img", "b", "link"} & {tag for tag, _ in page.tags}
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name.endswith(("href", "src"))
    ]
    assert links and all(link.startswith("#") for link in links)
    legend = {each.text for each in ElementTree.parse(tmp_path / "figures/train-lm_loss.svg").iterfind(".//{*}text")}
    assert {"=<b>$x^$ ", "_plain"} <= legend
    first = rows_of(tmp_path, "runs")[0]
    assert (first["name"], first[f"train/{text}"]) == (f"'{folder.name}", "-1.0")


def test_a_long_run_stays_small_and_keeps_its_spike(tmp_path):
    run = made_up_run(tmp_path / "run", [9.0 if step == 7777 else 3.0 for step in range(1, 20001)])
    figures(tmp_path, run, *LOSS_ONLY)
    assert (tmp_path / "report.html").stat().st_size < 50_000
    assert [round(x, -2) for x, _, _, high in plotted(tmp_path)["run"] if high == 9] == [7800]


def test_a_cut_line_is_left_out_and_a_diverged_run_has_no_final_loss(tmp_path, capsys):
    folder = made_up_run(tmp_path / "run", [3, 2, 1, None])
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train/lm_loss": "x"}\n{"step": 6, "tra')
    figures(tmp_path, folder, *LOSS_ONLY)
    assert len(plotted(tmp_path)["run"]) == 3 and rows_of(tmp_path, "runs")[0]["train/lm_loss"] == ""
    assert "2 damaged lines" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--x hours", "do not give that"),
        ("--loss loss", "They have train/lm_loss"),
        ("--metrics valid*", "no run logged that"),
        ("--format svg", "Add --figures"),
    ],
)
def test_an_option_that_the_logs_cannot_serve_is_explained(tmp_path, capsys, options, message):
    (tmp_path / "metrics.jsonl").write_text('{"step": 5, "train/lm_loss": 4}\n')
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "report.html"), *options.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_report_does_not_load_torch(tmp_path):
    arguments = ["report", str(SAMPLE), "--output", str(tmp_path / "report.html"), *LOSS_ONLY]
    python("-c", f"import sys, megatron_lite.cli as c; sys.exit(c.main({arguments}) or 'torch' in sys.modules)")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", "{", "it is not JSON"),
        ("run.json", '{"version": 2, "run_id": "x"}', "newer release"),
        ("run.json", '{"version": 1, "run_id": "x", "events": 3}', "events: "),
        ("metrics.jsonl", "step,loss\n1,2\n", "holds no metrics"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, capsys, name, content, message):
    (copy_of_sample(tmp_path / "run") / name).write_text(content)
    assert main(["report", str(tmp_path / "run"), "--output", str(tmp_path / "report.html")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "report.html").exists()


def test_wrong_paths_are_explained(tmp_path, capsys):
    folder = copy_of_sample(tmp_path / "run")
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "report.html")]) == 2
    assert f"Did you mean {folder}?" in capsys.readouterr().err
    assert main(["report", str(folder), "--output", str(folder / "run.json")]) == 2
    assert run_record(folder) == run_record(SAMPLE)
