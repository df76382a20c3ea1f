"""The loss on held-out samples."""

import torch

from megatron_lite.data import SampleStream
from megatron_lite.monitoring import Monitor
from megatron_lite.training.batches import BatchLoader
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.evaluation.text_size import TextSize
from megatron_lite.training.job import Job
from megatron_lite.training.totals import add_up
from megatron_lite.utils.notices import notice
from megatron_lite.utils.phases import enter_phase


def measure_loss(
    job: Job, engine: Engine, monitor: Monitor, name: str, stream: SampleStream, step: int, first_sample: int
) -> None:
    """Collective. Reads `eval_iters` batches of a stream, and records their loss under `name`."""
    args, mesh, batch_size = job.args, engine.mesh, job.sizes.samples
    sizes, batches = args.batch.eval_sizes(job.sizes), args.run.eval_iters
    dealer = BatchLoader(stream, sizes, args.loss, job.tokenizer.eod_id, mesh.dp.rank, engine.device)
    text = TextSize(job.tokenizer) if args.evaluation.char_level_ppl else None

    loss_sums, targets, documents = torch.zeros(3, dtype=torch.float64, device=engine.device), 0, 0
    for index in range(batches):
        enter_phase(f"{name} after step {step}")
        monitor.show_activity(f"{name} {index + 1}/{batches}")
        first = first_sample + index * batch_size
        share = dealer.share(first, first + batch_size if index + 1 < batches else None)
        loss_sums += engine.forward(dealer.micro_batches(share))
        targets += share.target_count
        documents += share.document_count()
        if text is not None:
            text.add(share.targets)

    totals = add_up(mesh, loss_sums, targets, documents=documents)
    if not totals.targets:
        notice(f"every target of the {name} batches is masked, so their loss of 0 means nothing")
    metrics = {} if text is None else text.metrics(name, totals.cross_entropy, mesh.dp, engine.device)
    if args.data.pack_impl != "packed":  # whose samples cut documents apart
        metrics[f"{name}/loss_per_document"] = totals.cross_entropy / max(1.0, totals.documents)
    monitor.record_evaluation(name, step, totals.loss, metrics)
