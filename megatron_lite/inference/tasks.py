"""Find and run lm-evaluation-harness's tasks."""

import json
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from fnmatch import filter as matching
from importlib.metadata import version
from pathlib import Path
from typing import Any

from megatron_lite.config.inference import EvaluationConfig
from megatron_lite.inference.requests import ModelFailure, Server
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.extras import import_extra
from megatron_lite.utils.files import write_text_atomically
from megatron_lite.utils.notices import notice

BOOTSTRAP_ROUNDS = 1000  # for standard errors only; the harness's 100,000 can take longer than the model
FEWSHOT_SEED = 1234  # the harness's own

Results = dict[str, Any]


class Tasks:
    """Making this reads the tasks' data, so that any mistake shows before a model has been loaded or trained."""

    def __init__(self, config: EvaluationConfig) -> None:
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # else even a local file is reported to a server
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # a rank must not fork
        if not config.eval_tasks:
            raise ConfigError("eval_tasks is not set, so there is nothing to evaluate. Add --eval_tasks NAME")
        self.config = config
        manager = _manager(config)
        with _blaming_the_task("loaded"):
            self._loaded = manager.load(_names(config, manager.all_tasks))
        self._limits: dict[str, int | None] = dict.fromkeys(self._loaded["tasks"], config.eval_limit)
        self._apply_options()

    def run(self, server: Server, step: int) -> Results:
        """The result is what the harness itself would save."""
        from lm_eval import evaluator

        from megatron_lite.inference.harness import HarnessModel

        tasks = self._loaded["tasks"]
        chosen = {name: range(min(self._limits[name] or sys.maxsize, len(tasks[name].eval_docs))) for name in tasks}
        model = HarnessModel(server, chat := self.config.eval_apply_chat_template)
        random.seed(0)
        for task in tasks.values():
            task.set_fewshot_seed(seed=FEWSHOT_SEED)
        with _blaming_the_task("run"):
            results: Results = evaluator.evaluate(
                lm=model,
                task_dict=self._loaded,
                samples={name: list(numbers) for name, numbers in chosen.items() if self._limits[name]} or None,
                bootstrap_iters=BOOTSTRAP_ROUNDS,
                log_samples=False,
                apply_chat_template=chat,
                fewshot_as_multiturn=chat,
            )
        for name, counts in results["n-samples"].items():
            counts["effective"] = len(chosen[name])
        settings = {
            "model": "megatron-lite",
            "step": step,
            "limit": self.config.eval_limit,
            "bootstrap_iters": BOOTSTRAP_ROUNDS,
        }
        if chat:
            results |= {"chat_template": server.codec.tokenizer.settings.templates["default"]}
        return results | {"config": settings, "lm_eval_version": version("lm_eval")}

    def check_fits(self, context_length: int) -> None:
        """Raise now the errors that would otherwise end a training run at its first evaluation."""
        from megatron_lite.inference.harness import generation_options

        for task in self._loaded["tasks"].values():
            if task.get_config("output_type") == "generate_until":
                generation_options(task.get_config("generation_kwargs"), context_length)

    def _apply_options(self) -> None:
        tasks = self._loaded["tasks"]
        shots: dict[str, int | None] = dict.fromkeys(tasks, self.config.eval_num_fewshot)
        for pattern, options in self.config.eval_task_options.items():
            names = matching(tasks, pattern)
            for group in matching(self._loaded["groups"], pattern):
                names += [task.task_name for task in self._loaded["groups"][group].get_all_tasks()]
            if not names:
                raise ConfigError(f"eval_task_options: '{pattern}' is none of the tasks ({', '.join(tasks)}). Mend it")
            for name in names:
                self._limits[name] = options.limit or self._limits[name]
                shots[name] = shots[name] if options.num_fewshot is None else options.num_fewshot
                if options.generation_kwargs and tasks[name].get_config("output_type") == "generate_until":
                    tasks[name].set_config("generation_kwargs", options.generation_kwargs, update=True)
        for name, task in tasks.items():
            own = task.get_config("num_fewshot")
            if own == 0 and shots[name]:  # the harness's way of saying that a task's prompt is fixed
                notice(f"{name} fixes num_fewshot at 0, so it gets no examples")
            task.set_config("num_fewshot", (own or 0) if own == 0 or shots[name] is None else shots[name])
            if getattr(task, "UNSAFE_CODE", False):
                raise ConfigError(f"the task {name} would run code that the model wrote. Export the model to do that")


def _manager(config: EvaluationConfig) -> Any:
    manager = import_extra("lm_eval.tasks", extra="eval", needed_for="evaluation on tasks").TaskManager
    logging.getLogger("lm_eval").setLevel(logging.WARNING)
    folders = list(config.eval_include_path)
    if missing := [folder for folder in folders if not Path(folder).is_dir()]:
        raise ConfigError(f"{missing[0]} is not a folder. Name the one that holds your tasks' .yaml files")
    with _blaming_the_task("loaded"):
        local = manager(include_path=folders, include_defaults=False)
        # Indexing the harness's own thousands of files takes many seconds.
        return local if set(config.eval_tasks) <= set(local.all_subtasks) else manager(include_path=folders)


def _names(config: EvaluationConfig, known: list[str]) -> list[str]:
    for pattern in config.eval_tasks:
        if not matching(known, pattern):
            nearest = get_close_matches(pattern, known, n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else "`lm-eval ls tasks` lists the harness's."
            raise ConfigError(f"there is no task '{pattern}'. {advice} Your own need --include-path, and valid .yaml")
    return list(dict.fromkeys(name for pattern in config.eval_tasks for name in matching(known, pattern)))


@contextmanager
def _blaming_the_task(verb: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):
            yield
    except UserError:
        raise
    except ModelFailure as failure:
        raise failure.args[0] from None
    except Exception as error:  # templates, data sets and metrics raise anything
        raise ConfigError(
            f"a task cannot be {verb} ({type(error).__name__}: {' '.join(str(error).split())[:400]}). "
            "Check its .yaml file and its data; the harness's own tasks fetch theirs from the Hugging Face hub"
        ) from error


def flat_metrics(results: Results) -> dict[str, float]:
    """Named `eval/<task>_<metric>`, with `_<filter>` after it if the task filters its answers."""
    return {
        f"eval/{task}_{key.removesuffix(',none').replace(',', '_')}": float(value)
        for task, figures in results["results"].items()
        for key, value in figures.items()
        if "," in key and isinstance(value, int | float)
    }


def describe(results: Results) -> str:
    from lm_eval.utils import make_table

    return make_table(results).rstrip()


def write_results(results: Results, file: Path) -> None:
    def plain(value: Any) -> Any:  # the harness is an extra, which results on data alone do not need
        from lm_eval.utils import handle_non_serializable

        return handle_non_serializable(value)

    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text_atomically(file, json.dumps(results, indent=2, default=plain) + "\n")
    except OSError as error:
        raise UserError(f"{file} cannot be written ({error.strerror}). Choose another place") from None
