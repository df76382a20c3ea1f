"""The keys of text generation, and of evaluation on tasks."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megatron_lite.config.conditions import EVALUATES, HOLDS_OUT, OnlyIf
from megatron_lite.config.objectives import FOR_A_LANGUAGE_MODEL
from megatron_lite.config.section import (
    ONE_OR_MANY,
    Count,
    FilePath,
    Fraction,
    KeyProblem,
    NonNegative,
    Positive,
    Section,
)

_UNPROMPTED = OnlyIf(lambda keys: keys.source == "unconditional", "text_gen_type is not unconditional")
_PROMPTED = OnlyIf(lambda keys: keys.source != "unconditional", "text_gen_type is unconditional")
_FROM_A_FILE = OnlyIf(lambda keys: keys.source == "input-file", "text_gen_type is not input-file")
_TO_A_FILE = OnlyIf(lambda keys: keys.source != "interactive", "text_gen_type is interactive")
_HAS_TASKS = OnlyIf(lambda keys: keys.eval_tasks, "eval_tasks is not set")


class GenerationConfig(Section):
    text_gen_type: Literal["unconditional", "input-file", "interactive"] | None = None
    """Where `generate.py` gets its prompts. By default `input-file` if `sample_input_file` is set, else
    `unconditional`."""

    maximum_tokens: Positive = 64
    """The most new tokens in a sample."""

    temperature: NonNegative = 0.0
    """Divides the logits. Decoding is greedy if this, `top_k` and `top_p` are all 0."""

    top_k: Count = 0
    """Sample among this many of the likeliest tokens. 0 sets no limit."""

    top_p: Fraction = 0.0
    """Sample among the fewest likeliest tokens whose probabilities reach this sum. 0 sets no limit."""

    recompute: bool = False
    """Run the whole text through the model for each new token, and keep no cache."""

    num_samples: Annotated[Positive, _UNPROMPTED] = 1
    """How many `unconditional` samples to draw."""

    prompt_end: Annotated[str, Field(min_length=1), _PROMPTED] = "\n"
    """What ends a prompt, in `sample_input_file` and when typing."""

    sample_input_file: Annotated[FilePath | None, _FROM_A_FILE] = None
    """The prompts, as text."""

    sample_output_file: Annotated[FilePath, _TO_A_FILE] = "samples.txt"
    """Gets a line of JSON for each sample."""

    return_logits: Annotated[bool, _TO_A_FILE] = False
    """Add each new token's logits to those lines."""

    @property
    def source(self) -> str:
        return self.text_gen_type or ("input-file" if self.sample_input_file else "unconditional")


class TaskOptions(Section):
    num_fewshot: Count | None = None
    """In place of `eval_num_fewshot`."""

    limit: Positive | None = None
    """In place of `eval_limit`."""

    generation_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Changes to the task's own, such as `max_gen_toks` or `until`."""


class EvaluationConfig(Section):
    eval_tasks: Annotated[tuple[str, ...], ONE_OR_MANY] = ()
    """Tasks, groups or globs of lm-evaluation-harness, for `eval.py` and during training."""

    eval_include_path: Annotated[tuple[FilePath, ...], ONE_OR_MANY, _HAS_TASKS] = ()
    """Folders with task files of your own."""

    eval_num_fewshot: Annotated[Count | None, _HAS_TASKS] = None
    """Solved examples before each question. By default, what each task says."""

    eval_limit: Annotated[Positive | None, _HAS_TASKS] = None
    """Score only the first so many documents of each task. By default all."""

    eval_task_options: Annotated[dict[str, TaskOptions], _HAS_TASKS] = Field(default_factory=dict)
    """Settings for single tasks, by name, group or glob, as in `{hellaswag: {num_fewshot: 10, limit: 500}}`."""

    eval_apply_chat_template: Annotated[bool, _HAS_TASKS] = False
    """Put each question through the chat template, with solved examples as earlier turns."""

    eval_results_prefix: str = ""
    """Goes before the name of the file that `eval.py` writes."""

    eval_launcher: Annotated[Literal["inline", "process", "slurm"], _HAS_TASKS] = "inline"
    """Where `eval_tasks` run during training. `inline`: on the job's own ranks, at each `eval_interval`. `process`
    and `slurm`: on each saved checkpoint while training goes on, beside the first rank or as a job of their own."""

    eval_sbatch_options: Annotated[tuple[str, ...], ONE_OR_MANY, _HAS_TASKS] = ()
    """Arguments of `sbatch` for `eval_launcher: slurm`, such as `[--partition=small, --gpus=1]`."""

    inference_batch_tokens: Annotated[Positive, _HAS_TASKS] = 4096
    """The tokens in a batch, padding included, when generating or scoring. A longer text goes alone."""

    use_ema: Annotated[bool, _HAS_TASKS] = False
    """Generate and score with the running average of the weights, also in `eval_tasks` during training."""

    char_level_ppl: Annotated[bool, EVALUATES, HOLDS_OUT, FOR_A_LANGUAGE_MODEL] = False
    """With the validation and test loss, also report perplexity per character and bits per byte."""

    @model_validator(mode="after")
    def _check_launcher(self) -> Self:
        if self.eval_sbatch_options and self.eval_launcher != "slurm":
            raise KeyProblem("these need eval_launcher: slurm", "eval_sbatch_options")
        return self
