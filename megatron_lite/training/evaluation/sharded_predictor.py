"""Generate and score with the model as it lies on the job's ranks. Every method is collective."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.config import NeoXArgs
from megatron_lite.inference.graphs import CudaGraphs
from megatron_lite.inference.predictor import Job, Predictor, Result
from megatron_lite.model import Context, DecodingCache
from megatron_lite.training.engine.engine import Engine


class ShardedPredictor(Predictor):
    def __init__(self, engine: Engine, args: NeoXArgs) -> None:
        super().__init__(engine.model, args.evaluation.inference_batch_tokens)
        self.device, self._dtype, self._grid = engine.device, engine.dtype, engine.mesh
        self.can_pad = self.can_pad and args.loss.document_masking  # else its kernels may not know boundaries
        obstacle = "the model is in use for training (eval_launcher: slurm evaluates a checkpoint instead)"
        self.graphs = CudaGraphs(self.device, obstacle) if self.device.type == "cuda" else None
        # Under ZeRO-3 each use of a layer is a collective, so all data-parallel ranks run the same batches.
        # So do the ranks that divide the experts.
        self._dp_size = 1 if args.layout.zero_optimization.stage == 3 else engine.mesh.edp_cp.size

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Batches come in all shapes here: too many to compile for, and not always divisible among ranks."""
        settings, was_training = vars(self.model.tp), self.model.training
        divided, settings["sequence_parallel"] = settings["sequence_parallel"], False
        self.model.eval()
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            settings["sequence_parallel"] = divided
            self.model.train(was_training)

    def transform(self, tokens: Tensor, documents: Tensor | None = None, cache: DecodingCache | None = None) -> Tensor:
        """Only the last stage's result is the real one, and only that stage's is used by `logits`."""
        pipe, x = self._grid.pp, tokens
        if pipe.rank > 0:
            x = tokens.new_empty(tokens.numel(), self.model.config.hidden_size, dtype=self._dtype)
            dist.recv(x, group=pipe.handle, group_src=pipe.rank - 1)
        x = self.model.transform(x, Context((len(tokens), tokens.shape[1]), documents), cache)
        if pipe.rank < pipe.size - 1:
            dist.send(x.contiguous(), group=pipe.handle, group_dst=pipe.rank + 1)
        return x.unflatten(0, tokens.shape)

    def logits(self, stream: Tensor) -> Tensor:
        pipe = self._grid.pp
        if self.model.head is None:
            logits = stream.new_empty(len(stream), self.model.config.vocab_size, dtype=torch.float32)
        else:
            logits = super().logits(stream).contiguous()
        if pipe.size > 1:
            dist.broadcast(logits, group=pipe.handle, group_src=pipe.size - 1)
        return logits

    def map(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """The data- and context-parallel ranks take the jobs in turn, each with whole rows."""
        count, data = self._dp_size, self._grid.edp_cp
        shares: list[Any] = [[work(job) for job in jobs[data.rank % count :: count]]] * count
        if count > 1:
            dist.all_gather_object(shares, shares[0], group=data.handle)
        return [shares[index % count][index // count] for index in range(len(jobs))]
