"""`eval_tasks` during training: on the job's own ranks, or by `task_jobs` on each saved checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from megatron_lite.inference.requests import Server
from megatron_lite.inference.tasks import Results, Tasks, flat_metrics, write_results
from megatron_lite.inference.text import Codec
from megatron_lite.monitoring import Monitor
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.evaluation.sharded_predictor import ShardedPredictor
from megatron_lite.training.evaluation.task_jobs import TaskJobs, check_launcher, results_file
from megatron_lite.training.job import Job
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice, say
from megatron_lite.utils.phases import enter_phase


class TaskEvaluation:
    """Every rank calls every method. Without `eval_tasks`, none does anything."""

    def __init__(self, job: Job, engine: Engine, monitor: Monitor, stop_requested: Callable[[], str | None]) -> None:
        args, config = job.args, job.args.evaluation
        self._args, self._monitor, self._stop_requested = args, monitor, stop_requested
        self._average = engine.average if config.use_ema else None
        self._server: _SharedServer | None = None
        self._tasks: Tasks | None = None
        self._jobs: TaskJobs | None = None
        if not config.eval_tasks:
            return
        check_launcher(args)
        enter_phase("reading eval_tasks", bounded=False)
        if dist.get_rank() == 0:
            self._tasks = Tasks(config)
            self._tasks.check_fits(args.model.max_position_embeddings)
        dist.barrier()
        if config.eval_launcher == "inline":
            self._server = _SharedServer(ShardedPredictor(engine, args), Codec(job.tokenizer, args.data.prepend_bos))

    @contextmanager
    def running(self, first_step: int) -> Iterator[None]:
        """Around the whole loop, once the monitor has begun."""
        if self._tasks is None or self._server is not None:
            yield
            return
        with closing(TaskJobs(self._args, first_step)) as self._jobs:
            yield

    def evaluate(self, step: int) -> None:
        """The first rank runs the harness, and all ranks answer its requests together."""
        if (server := self._server) is None:
            return
        enter_phase(f"eval_tasks after step {step}", bounded=False)
        self._monitor.show_activity("eval_tasks")
        with self._average.in_model() if self._average else nullcontext(), server.predictor.in_use():
            if self._tasks is None:
                server.serve()
                return
            results = self._tasks.run(server, step)
            server.dismiss()
        self._record(step, results)
        try:
            write_results(results, results_file(self._args, step))
        except UserError as error:
            notice(f"{error}; training goes on")

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        if self._jobs is not None:
            self._jobs.expect(step)
        yield
        self.poll()

    def poll(self) -> None:
        """Start what can be started, and record what has come in."""
        for step, results in self._jobs.poll() if self._jobs else ():
            self._record(step, results)

    def go_back_to(self, step: int) -> None:
        if self._jobs is not None:
            self._jobs.go_back_to(step)

    def finish(self) -> None:
        """After the last checkpoint is on disk. Waits for processes, but not for SLURM jobs, nor once asked to stop."""
        if not self._args.evaluation.eval_tasks:
            return
        enter_phase("finishing eval_tasks", bounded=False)
        self.poll()
        while self._jobs is not None and not self._stop_requested() and self._jobs.wait(seconds=0.5):
            self.poll()
        self.poll()

    def _record(self, step: int, results: Results) -> None:
        metrics = flat_metrics(results)
        self._monitor.record_metrics(step, metrics)
        shown = (f"{name.removeprefix('eval/')} {value:.4g}" for name, value in metrics.items() if "stderr" not in name)
        say(f"tasks at step {step:,} | {' | '.join(shown)}")


class _SharedServer(Server):
    predictor: ShardedPredictor

    def answer(self, method: str, items: Sequence[Any]) -> list[Any]:
        _from_first_rank((method, items))
        return super().answer(method, items)

    def dismiss(self) -> None:
        _from_first_rank(None)

    def serve(self) -> None:
        while (request := _from_first_rank(None)) is not None:
            super().answer(*request)


def _from_first_rank(value: Any) -> Any:
    holder = [value]
    dist.broadcast_object_list(holder)
    return holder[0]
