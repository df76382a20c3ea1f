"""Look inside a step: statistics of each weight, gradient and layer output. Looking changes nothing."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor

from megatron_lite.checkpoint import WEIGHT
from megatron_lite.config import NeoXArgs
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.vocabulary import Head
from megatron_lite.monitoring import Monitor
from megatron_lite.monitoring.tensor_statistics import TensorStatistics
from megatron_lite.training.batches import MicroBatch
from megatron_lite.training.diagnosis import watched_forward
from megatron_lite.training.engine.engine import Engine

GRADIENT = "gradient"

Statistics = dict[str, dict[str, Any]]


class Probes:
    """Every method is collective."""

    def __init__(self, args: NeoXArgs, engine: Engine, monitor: Monitor) -> None:
        self._args, self._engine, self._monitor = args, engine, monitor
        self._activations: Statistics | None = None

    def before_step(self, step: int, batch: list[MicroBatch]) -> None:
        """Activations get a forward pass of their own, so that checkpointing, compiling and dropout play no part."""
        interval = self._args.logging.probe_interval
        self._activations = self._watch_activations(batch) if interval and step % interval == 0 else None

    def before_update(self, step: int, divisor: float) -> dict[str, float]:
        """Write the probe if one is due. Returns the metrics that the `log_*` keys ask for."""
        config = self._args.logging
        metrics: dict[str, float] = {}
        if self._activations is not None:
            tensors = {"weights": self._measure(WEIGHT, True), "gradients": self._measure(GRADIENT, True, divisor)}
            self._monitor.record_probe(step, tensors | {"activations": self._activations})
        if config.log_param_norm:
            metrics |= _named("parameter_norms/", self._measure(WEIGHT), _norm)
        gradients = (
            self._measure(GRADIENT, divisor=divisor) if config.log_grad_norm or config.log_grad_pct_zeros else {}
        )
        if config.log_grad_norm:
            metrics |= _named("gradient_norms/", gradients, _norm)
        if config.log_grad_pct_zeros:
            metrics |= _named("pct_grad_zeros/", gradients, lambda each: 100 * each["zeros"] / each["count"])
        for kind in self._engine.optimizers.state_names if config.log_optimizer_states else ():
            metrics |= _named(f"optimizer_state_norms/{kind}_", self._measure(kind), _norm)
        return metrics

    @cached_property
    def _names(self) -> list[str]:
        return list(adapt(LanguageModel(Build(self._args.model)), self._args.adaptation).specs)

    def _measure(self, kind: str, in_detail: bool = False, divisor: float = 1.0) -> Statistics:
        engine = self._engine
        statistics = TensorStatistics(self._names, engine.device, in_detail)
        for name, zero_shard in engine.zero_shards.items():
            values = zero_shard.gradient() if kind == GRADIENT and zero_shard.gradient else zero_shard.tensors.get(kind)
            if values is not None and engine.owns(name):
                # As logical shards, which leave out the padding of a vocabulary that does not divide.
                for shard in engine.model.specs[name].shards(values, engine.mesh.axes, zero_shard.start):
                    statistics.add(name, shard.data, divisor)
        for name, state in engine.matrix_states():
            if state.kind == kind:
                statistics.add(name, state.data)
        return statistics.results()

    def _watch_activations(self, batch: list[MicroBatch]) -> Statistics:
        engine, model = self._engine, self._engine.model
        blocks = (f"blocks.{depth}" for depth in range(model.config.num_layers))
        statistics = TensorStatistics(["embedding", *blocks, "head.norm"], engine.device, in_detail=True)

        def watch(name: str, output: Tensor) -> None:
            if model.tp.sequence_parallel or model.tp.rank == 0:  # else the stream is a copy
                statistics.add(name, output)

        watched_forward(engine, batch, [each.norm if isinstance(each, Head) else each for each in model.layers], watch)
        return statistics.results()


def _named(prefix: str, statistics: Statistics, figure: Callable[[dict[str, Any]], float]) -> dict[str, float]:
    return {prefix + name: figure(each) for name, each in statistics.items()}


def _norm(statistics: dict[str, Any]) -> float:
    return statistics["norm"]
