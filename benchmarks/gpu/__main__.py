"""Check and time the trainer on this machine's first GPU, with no network. On a CPU the stages run at toy sizes.

DIR gets results.md, results.json and logs.txt, which are kept current as the jobs end. The exit code is 0 if every job
of ours passed, and else 1. A missed aim or a peer's failure is shown, and does not change it.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import stages
from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import Job, Runner
from megatron_lite.cli import exit_code_of
from megatron_lite.cli.checkpoint_options import check_writable
from megatron_lite.config import load_config
from megatron_lite.config.loading import parse_override

MINUTES = {"cuda": 8.6, "cpu": 60.0}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    for option, known in (("stages", stages.STAGES), ("models", stages.ALL_MODELS)):
        words = f"only these, of {', '.join(known)}"
        parser.add_argument(f"--{option}", nargs="+", choices=known, metavar=option[:-1].upper(), help=words)
    parser.add_argument("--device", choices=list(MINUTES), help="default: cuda if there is a GPU")
    parser.add_argument("--minutes", type=float, metavar="N", help="the time limit; by default 8.6, or 60 on a CPU")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="a config key for every model that is verified or timed, such as compile=true; repeatable",
    )
    options = parser.parse_args(argv)
    if options.minutes is not None and not options.minutes > 0:
        parser.error("--minutes must be above 0")
    return options


def run(options: argparse.Namespace) -> int:
    overrides = dict(map(parse_override, options.overrides))
    for model in options.models or stages.ALL_MODELS:
        load_config(model, stages.demo_keys(model, toy=False) | overrides)
    check_writable(options.output / "results.json")
    report = Report(options.output, overrides)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, Runner(Path(scratch), report) as runner:
        probe = Job("machine", "benchmarks.gpu.machine:describe", {"device": options.device, "models": stages.TIMED})
        runner.alone(runner.add([probe]), lambda job: 180)
        if probe.status == "passed":
            machine = probe.result
            budget = stages.Budget(60 * (options.minutes or MINUTES[machine["device"]]), 60 * MINUTES["cuda"])
            jobs = runner.add(stages.jobs(options.stages or stages.STAGES, options.models, machine, overrides))
            timed = [job for job in jobs if job.stage in stages.TIMED_ALONE]
            others = [job for job in jobs if job.stage not in stages.TIMED_ALONE]
            slots, on_gpu = stages.slots(machine), machine["device"] == "cuda"
            runner.side_by_side(others, slots, budget.end_before(timed), stages.sharing_a_gpu if on_gpu else None)
            runner.alone(timed, lambda job: budget.seconds_for(job, timed, runner.elapsed))
    print(report.text)
    return int(not report.passed)


def main(argv: list[str] | None = None) -> int:
    options = parse_arguments(argv)
    return exit_code_of(lambda: run(options))


if __name__ == "__main__":
    sys.exit(main())
