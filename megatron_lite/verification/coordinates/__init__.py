"""muP's coordinate check: do the activations, and what training changes in them, keep their size as the model widens?

`trials` makes a small config for each width, `measuring` trains it, `verdict` fits the growth, and `page` draws it.
"""

from pathlib import Path

from megatron_lite.config import NeoXArgs
from megatron_lite.launch.alone import as_only_rank
from megatron_lite.utils.notices import notice, say
from megatron_lite.verification.coordinates.verdict import Verdict

PAGE = "coord_check.html"
_MOST_SEEDS = 4


def check_coordinates(args: NeoXArgs, nproc: int | None = None) -> bool:
    """Whether it passes. Of the run's own files it reads none, and writes only the page."""
    if max(nproc or 1, args.layout.fewest_ranks) > 1:
        notice("the coordinate check runs in one process, since no layout changes the result")
    if args.checkpoint.finetune:
        notice("the coordinate check starts from new weights, since those in `load` have only one width")
    verdict = judge_coordinates(args)
    print(verdict.text(), flush=True)

    from megatron_lite.verification.coordinates.page import write_page

    write_page(page := Path(args.logging.log_dir, PAGE), verdict)
    say(f"The plots are in {page}")
    return verdict.passes


def judge_coordinates(args: NeoXArgs) -> Verdict:
    with as_only_rank(args) as device:
        from megatron_lite.verification.coordinates.measuring import measure  # these load torch
        from megatron_lite.verification.coordinates.trials import trials_for

        trials, repeats = trials_for(args, device), []
        for repeat in range(_MOST_SEEDS):
            repeats.append({width: measure(trial, device, repeat) for width, trial in trials.items()})
            if (verdict := Verdict(repeats, args.model.use_mup)).is_clear:
                break
        return verdict
