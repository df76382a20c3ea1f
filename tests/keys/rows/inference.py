"""Generation, and evaluation on tasks."""

import json
import os
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from megatron_lite.cli import eval as eval_script
from megatron_lite.cli import generate as generate_script
from megatron_lite.config import load_config
from tests.keys.rows.launch import cluster_programs
from tests.keys.runs import Launches, names_in, trained
from tests.keys.table import Observation, row, rows


class Finished(NamedTuple):
    folder: Path
    launches: list

    def read(self, pattern):
        (file,) = self.folder.glob(pattern)
        return file.read_text()


def _run_script(script, keys):
    with Launches() as launches:
        script.run_with_config(load_config([], keys))
    return Finished(Path.cwd(), launches.calls)


def generated(keys):
    return _run_script(generate_script, keys)


def evaluated(keys):
    with patch.dict(os.environ, HF_UPDATE_DOWNLOAD_COUNTS="0"):
        return _run_script(eval_script, keys)


def submitted(keys):
    with cluster_programs() as calls, patch.dict(os.environ, HF_UPDATE_DOWNLOAD_COUNTS="0"):
        trained(keys)
    return calls.read_text().splitlines()


def samples(field):
    return Observation(generated, lambda run: [json.loads(line).get(field) for line in run.read("*.txt").splitlines()])


def _embedded(run):
    """The tokens of each forward pass."""
    return [call for call in run.launches if call.startswith("aten::embedding")]


GREEDY = {"load": "../trunk", "maximum_tokens": 4}
SAMPLED = GREEDY | {"temperature": 1}
PROMPTED = GREEDY | {"sample_input_file": "../prompts.txt"}
CLOZE = {"load": "../trunk", "eval_tasks": "cloze", "eval_include_path": "../tasks"}
WHILE_TRAINING = {"eval_tasks": "cloze", "eval_include_path": "../tasks", "save": "saved", "train_iters": 1}

ROWS = [
    row("maximum_tokens", 2, samples("length"), GREEDY, becomes=[2]),
    row("num_samples", 2, samples("length"), GREEDY, becomes=[4, 4]),
    row("return_logits", True, samples("logits"), GREEDY),
    row("sample_output_file", "mine.txt", names_in("*.txt", generated), GREEDY, becomes=["mine.txt"]),
    *rows(samples("text"), {"temperature": 0.05, "top_k": 1, "top_p": 0.01}, SAMPLED),
    row("text_gen_type", "unconditional", samples("context"), PROMPTED, becomes=[""]),
    row("sample_input_file", "../questions.txt", samples("context"), PROMPTED, becomes=["Why?"]),
    row("prompt_end", ";", samples("context"), PROMPTED),
    row("recompute", True, Observation(generated, _embedded), PROMPTED),
    *rows(
        Observation(evaluated, _embedded),
        {
            "eval_tasks": "writing",
            "eval_include_path": "../more-tasks",
            "eval_num_fewshot": 1,
            "eval_limit": 1,
            "eval_task_options.cloze.num_fewshot": 1,
            "eval_task_options.cloze.limit": 1,
            "inference_batch_tokens": 8,
        },
        CLOZE,
        wide=True,
    ),
    row(
        "eval_task_options.writing.generation_kwargs",
        {"max_gen_toks": 1},
        Observation(evaluated, _embedded),
        CLOZE | {"eval_tasks": "writing"},
        wide=True,
    ),
    row(
        "eval_apply_chat_template",
        True,
        Observation(evaluated, _embedded),
        CLOZE | {"chat_template": "plain"},
        wide=True,
    ),
    row("eval_results_prefix", "mine", names_in("mine_eval_results*", evaluated), CLOZE, wide=True),
    row("eval_launcher", "slurm", Observation(submitted, len), WHILE_TRAINING, becomes=1, wide=True),
    row(
        "eval_sbatch_options",
        "--partition=small",
        Observation(submitted, lambda calls: ["--partition=small" in call for call in calls]),
        WHILE_TRAINING | {"eval_launcher": "slurm"},
        becomes=[True],
        wide=True,
    ),
]
