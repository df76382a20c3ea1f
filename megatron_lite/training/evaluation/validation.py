"""The loss on held-out samples."""

import math

from megatron_lite.data import SampleStream
from megatron_lite.monitoring import Monitor
from megatron_lite.training.batches import BatchLoader
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.evaluation.text_size import TextSize
from megatron_lite.training.job import Job
from megatron_lite.training.passes import Pass
from megatron_lite.training.totals import Sums
from megatron_lite.utils.notices import notice
from megatron_lite.utils.phases import enter_phase


def measure_loss(
    job: Job, engine: Engine, monitor: Monitor, name: str, stream: SampleStream, step: int, first_sample: int
) -> None:
    """Collective. Reads `eval_iters` batches of a stream, and records their loss under `name`."""
    args, mesh, batch_size = job.args, engine.mesh, job.sizes.samples
    sizes, batches = args.batch.eval_sizes(job.sizes), args.run.eval_iters
    loader = BatchLoader(stream, sizes, job.objective, job.tokenizer.eod_id, mesh.dp.rank, engine.device)
    text = TextSize(job.tokenizer) if args.evaluation.char_level_ppl else None

    sums, divisor, documents = Sums(mesh, engine.device), 0.0, 0
    for index in range(batches):
        enter_phase(f"{name} after step {step}")
        monitor.show_activity(f"{name} {index + 1}/{batches}")
        first = first_sample + index * batch_size
        local = loader.load(first, first + batch_size if index + 1 < batches else None)
        forward = Pass(engine, job.objective, loader.to_device(local))
        engine.forward(forward.micro_batches)
        forward.add_to(sums)
        divisor += local.divisor
        documents += local.document_count()
        for micro_batch in local.micro_batches if text else ():
            text.add(micro_batch.targets)

    totals = sums.all_reduce(divisor, documents=documents)
    if not totals.divisor:
        notice(f"every target of the {name} batches is masked, so their loss of 0 means nothing")
    metrics = {key: value for key, value in totals.metrics.items() if key not in ("z_loss", "logit_mean")}
    if "lm_loss" in metrics:
        summed = metrics["lm_loss"] * totals.divisor
        metrics["lm_loss_ppl"] = math.exp(metrics["lm_loss"]) if metrics["lm_loss"] < 700 else math.inf
        metrics |= text.metrics(summed, mesh.dp, engine.device) if text else {}
        if args.data.pack_impl != "packed":  # whose samples cut documents apart
            metrics["loss_per_document"] = summed / max(1.0, totals.documents)
    monitor.record_evaluation(name, step, metrics)
