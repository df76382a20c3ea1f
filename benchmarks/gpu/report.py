"""The three files that the command leaves: results.json, results.md and logs.txt."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.aims import compare_with_aims
from benchmarks.gpu.runner import Job
from megatron_lite.utils.files import write_text_atomically
from megatron_lite.utils.notices import say

RESULTS_VERSION = 1
LOG_CHARACTERS = 100_000  # of each job's output, from its end

Results = dict[str, Any]
_WORST_FIRST = ("failed", "timed out", "waiting", "skipped", "passed")
_FIELDS = ("subject", "variant", "required", "status", "reason", "seconds", "result")


class Report:
    def __init__(self, folder: Path, overrides: dict[str, Any]) -> None:
        self._folder, self._overrides = folder, overrides
        self.passed, self.text = False, ""
        (folder / "logs.txt").write_text("")

    def log(self, job: Job, output: str) -> None:
        heading = f"{job.name}: {job.status}" + (f" ({job.reason})" if job.reason else f" in {job.seconds:.0f} s")
        say(heading)
        with (self._folder / "logs.txt").open("a", encoding="utf-8") as file:
            file.write(f"======== {heading}\n{output[-LOG_CHARACTERS:]}\n")

    def write(self, jobs: list[Job], seconds: float) -> None:
        machine = next((job.result for job in jobs if job.stage == "machine"), {})
        stages = {name: [job for job in jobs if job.stage == name] for name in dict.fromkeys(j.stage for j in jobs)}
        self.passed = all(job.status == "passed" for job in jobs if job.required)
        results = {
            "version": RESULTS_VERSION,
            "finished": all(job.status != "waiting" for job in jobs),
            "passed": self.passed,
            "seconds": seconds,
            "machine": machine,
            "overrides": self._overrides,
            "stages": {name: _stage(own) for name, own in stages.items()},
            "aims": list(compare_with_aims(jobs, machine["name"] if machine.get("device") == "cuda" else "")),
        }
        write_text_atomically(self._folder / "results.json", json.dumps(results, indent=1) + "\n")
        self.text = "\n".join(markdown(results))
        write_text_atomically(self._folder / "results.md", self.text + "\n")


def _stage(jobs: list[Job]) -> Results:
    """Its status is the worst among the jobs that were meant to run."""
    statuses = {job.status for job in jobs if job.required or job.status != "skipped"} or {"skipped"}
    entries = [{name: getattr(job, name) for name in _FIELDS} for job in jobs]
    return {"status": min(statuses, key=_WORST_FIRST.index), "jobs": entries}


def markdown(results: Results) -> Iterator[str]:
    """The details come first and the verdict last, where a terminal leaves it in view."""
    machine = results["machine"]
    yield f"# {machine.get('name', 'An unknown machine')}"
    if "versions" in machine:
        versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
        yield "\n{memory_gib:.0f} GiB, matmul at {matmul_tflops:.3g} TFLOP/s, {cores} CPU cores.".format(**machine)
        yield f"{versions}."
    if machine.get("device") == "cpu":
        yield "\n**This is a CPU at toy sizes. The speeds mean nothing, and no GPU code has run.**"
    if results["overrides"]:
        yield f"\nWith the keys `{json.dumps(results['overrides'])}`."
    for section in (_profiles, _kernels, _verifications, _training, _speeds, _predictions, _aims, _stages):
        yield from section(results)
    verdict = "UNFINISHED" if not results["finished"] else "PASSED" if results["passed"] else "FAILED"
    yield f"\n**{verdict}** after {results['seconds']:.0f} s, on {machine.get('name', 'an unknown machine')}."


def _having(results: Results, stage: str, figure: str) -> list[Results]:
    """The results of a stage's jobs that got so far as to have this figure."""
    jobs = results["stages"].get(stage, {}).get("jobs", [])
    return [job["result"] | job for job in jobs if figure in job["result"]]


def _table(title: str, headings: str, rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [[str(cell).replace("|", "/") for cell in row] for row in (headings.split(" | "), *rows)]
    if len(cells) > 1:
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        yield f"\n## {title}\n"
        for row in (cells[0], ["-" * width for width in widths], *cells[1:]):
            yield f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |"


def _show(value: float | None, form: str = ",.0f", unit: float = 1) -> str:
    return "" if value is None else format(value / unit, form)


def _speed_cells(each: Results) -> list[str]:
    return [_show(each["tokens_per_second"]), _show(each["mfu"], ".1f"), _show(each["peak_memory_bytes"], ".1f", 1e9)]


def _profiles(results: Results) -> Iterator[str]:
    for each in _having(results, "profile", "top"):
        total = each["kernel_seconds"]
        title = f"Profile of {each['subject']}: {total * 1e3:,.0f} ms in a step of {each['step_seconds'] * 1e3:,.0f} ms"
        rows = (
            [top["name"][:90], top["calls"], f"{top['seconds'] * 1e3:,.1f}", f"{top['seconds'] / total:.1%}"]
            for top in each["top"]
        )
        yield from _table(title, "Kernel | Calls | ms | Share", rows)


def _kernels(results: Results) -> Iterator[str]:
    groups: dict[tuple[str, ...], list[Results]] = {}
    for row in (row for each in _having(results, "kernels", "comparisons") for row in each["comparisons"]):
        if row["status"] != "skipped":
            groups.setdefault((row["operation"], row["backend"], row["dtype"]), []).append(row)
    worst = {key: max(rows, key=lambda row: row.get("error", float("inf"))) for key, rows in sorted(groups.items())}
    rows = (
        [*key, _show(row.get("error"), ".1e"), row.get("worst") or row["reason"], row["status"]]
        for key, row in worst.items()
    )
    yield from _table("Kernels against the references", "Operation | Backend | Type | Error | In | Status", rows)


def _verifications(results: Results) -> Iterator[str]:
    names = ("loss_difference", "grad_norm_difference")
    rows = (
        [each["subject"], each["variant"], *(_show(each[name], ".1e") for name in names), each["status"]]
        for each in _having(results, "verify", "agrees")
    )
    yield from _table("verify", "Model | Precision | Loss difference | Gradient norm difference | Status", rows)


def _training(results: Results) -> Iterator[str]:
    for each in _having(results, "train", "losses"):
        row = [len(each["losses"]), *(_show(each["losses"][step], ".3f") for step in (0, -1)), *_speed_cells(each)]
        title = f"python deepy.py train.py configs/{each['subject']}.yml"
        yield from _table(title, "Steps | First loss | Last loss | Tokens/s | MFU, % | Peak GB", [row])
        yield f"\nKernels: {each['summary']['kernels']}"


def _speeds(results: Results) -> Iterator[str]:
    ours, peers = (_having(results, stage, "tokens_per_second") for stage in ("speed", "peers"))
    usual = {each["subject"]: each["tokens_per_second"] for each in ours if not each["variant"]}
    models = [each["subject"] for each in ours + peers]
    rows = (
        [
            each["subject"],
            each["variant"] or "megatron-lite",
            f"{each['micro_batch']} x {each['accumulation']}" + " (lowered to fit)" * bool(each.get("changed_to_fit")),
            *_speed_cells(each),
            _show(usual.get(each["subject"]), ".2f", each["tokens_per_second"]) if each["variant"] else "",
        ]
        for each in sorted(ours + peers, key=lambda each: models.index(each["subject"]))
    )
    yield from _table("Speeds", "Model | Trainer | Micro-batches | Tokens/s | MFU, % | Peak GB | Our lead", rows)


def _predictions(results: Results) -> Iterator[str]:
    ours = {each["subject"]: each for each in _having(results, "speed", "tokens_per_second") if not each["variant"]}
    figures = (("tokens_per_second", ",.0f", 1), ("peak_memory_bytes", ".2f", 1e9))
    rows = (
        [model, *(_show(side.get(key), *form) for key, *form in figures for side in (planned, ours.get(model, {})))]  # type: ignore[arg-type]
        for each in _having(results, "plan", "models")
        for model, planned in each["models"].items()
    )
    yield from _table("plan", "Model | Planned tokens/s | Measured | Planned GB | Measured", rows)


def _aims(results: Results) -> Iterator[str]:
    words = {True: "met", False: "MISSED", None: "not judged"}
    rows = (
        [aim["model"], aim["aim"], _show(aim["wanted"]), _show(aim["measured"]), words[aim["met"]]]
        for aim in results["aims"]
    )
    yield from _table("Aims", "Model | Aim | Tokens/s | Measured | Verdict", rows)


def _stages(results: Results) -> Iterator[str]:
    rows, others = [], []
    for name, stage in results["stages"].items():
        passed = sum(job["status"] == "passed" for job in stage["jobs"])
        longest = max(job["seconds"] for job in stage["jobs"])
        rows.append([name, stage["status"], f"{passed} of {len(stage['jobs'])}", f"{longest:.0f}"])
        others += [
            [name, job["subject"], job["variant"], job["status"], (job["reason"] or "")[:200]]
            for job in stage["jobs"]
            if job["status"] not in ("passed", "waiting")
        ]
    yield from _table("Jobs that did not pass (see logs.txt)", "Stage | Subject | Variant | Status | Reason", others)
    yield from _table("Stages", "Stage | Status | Jobs passed | Longest, s", rows)
