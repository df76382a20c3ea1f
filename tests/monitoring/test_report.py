import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from megatron_lite.cli import main
from tests.support import run_record

SAMPLE = Path(__file__).parent / "samples" / "run-1"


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

    def points(self, name):
        found = (attributes["points"].split() for tag, attributes in self.tags if tag == name)
        return [[tuple(map(float, point.split(","))) for point in points] for points in found]


def copy_of_sample(folder, **config):
    shutil.copytree(SAMPLE, folder)
    record = run_record(folder)
    (folder / "run.json").write_text(json.dumps(record | {"config": record["config"] | config}))
    return folder


def report(tmp_path, *folders):
    assert main(["report", *map(str, folders), "--output", str(tmp_path / "report.html")]) == 0
    return Page(tmp_path / "report.html")


def test_the_page_has_curves_events_energy_and_only_the_keys_that_differ(tmp_path):
    other = {"type": "adam", "params": {"lr": 0.5}}
    page = report(tmp_path, copy_of_sample(tmp_path / "a"), copy_of_sample(tmp_path / "b", optimizer=other))

    titles = [attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"]
    assert len(titles) == 6 and len(page.points("polyline")) == 12
    assert "a, step 2: stopped reason: exit_interval" in "\n".join(page.texts)
    assert {"3 Wh (100% estimated)", "about 0.6 g"} <= set(page.rows[1])
    start = page.rows.index(["Key", "a", "b"])
    assert page.rows[start + 1][:3] == ["optimizer.params.lr", "0.01", "0.5"]
    assert page.rows[start + 2][0] == "Stage"


def test_a_point_lies_where_the_axis_labels_say(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 5, "train/lm_loss": 4}\n{"step": 10, "train/lm_loss": 2}\n')
    page = report(tmp_path, tmp_path)
    places = [attributes for tag, attributes in page.tags if tag == "text"]
    labels = list(zip(page.texts[page.texts.index("Training loss") + 1 :], places, strict=False))
    heights = {text: float(place["y"]) - 4 for text, place in labels if place["text-anchor"] == "end"}
    across = {text: float(place["x"]) for text, place in labels if place["text-anchor"] == "middle"}
    expected = [((across["4"] + across["6"]) / 2, heights["4"]), (across["10"], heights["2"])]
    assert page.points("polyline")[0] == [pytest.approx(point, abs=0.1) for point in expected]


def test_text_stays_text_and_nothing_is_loaded(tmp_path):
    text = "</td><script>alert(1)</script><img src='x'>\" & {braces}"
    folder = copy_of_sample(tmp_path / "<b>", wandb_group=text, env={text: text})
    record = run_record(folder)
    record["notes"], record["stages"] = [text], {text: record["stages"]["base"]}
    record["events"].append({"event": text, "time": 0, "step": 1, text: text})
    (folder / "run.json").write_text(json.dumps(record))

    page = report(tmp_path, folder, copy_of_sample(tmp_path / "plain"))
    assert page.texts.count(text) >= 5 and "<b>" in page.texts
    assert not {"script", "img", "b", "link"} & {tag for tag, _ in page.tags}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


def test_a_long_run_stays_small_and_keeps_its_spike(tmp_path):
    lines = ({"step": step, "train/lm_loss": 9.0 if step == 7777 else 3.0} for step in range(1, 20001))
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (band,) = report(tmp_path, tmp_path).points("polygon")
    assert (tmp_path / "report.html").stat().st_size < 50_000
    assert max(y for _, y in band) - min(y for _, y in band) > 150


def test_skipped_steps_and_a_cut_line_are_left_out(tmp_path, capsys):
    folder = copy_of_sample(tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "train/lm_loss": null}\n{"step": 5, "train/lm_loss": "x"}\n{"step": 6, "tra')
    assert len(report(tmp_path, folder).points("polyline")[0]) == 3
    assert "2 damaged lines" in capsys.readouterr().err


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
