"""Work that ranks do together, so that one rank's failure is raised on all of them instead of hanging the rest."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from megatron_lite.utils.errors import TrainingError, UserError

Part = TypeVar("Part")
Result = TypeVar("Result")


class _Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None


class Ranks:
    """The ranks of a gloo group, or a lone process. Only one thread at a time may use it."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank. All ranks get its result."""
        if self.size == 1:
            return work()
        import torch.distributed as dist

        outcome = [self._attempt(work) if self.rank == 0 else _Outcome()]
        dist.broadcast_object_list(outcome, group=self._group, group_src=0)
        return _unwrap(outcome[0])

    def on_each(self, work: Callable[[], Part], then: Callable[[list[Part]], Result]) -> Result:
        """Run `work` on every rank, `then` on the first with their results. All ranks get what that returns."""
        if self.size == 1:
            return then([work()])
        import torch.distributed as dist

        outcomes = [_Outcome()] * self.size
        dist.gather_object(self._attempt(work), outcomes if self.rank == 0 else None, group=self._group, group_dst=0)
        return self.on_first(lambda: then([_unwrap(outcome) for outcome in outcomes]))

    def _attempt(self, work: Callable[[], Any]) -> _Outcome:
        try:
            return _Outcome(work())
        except (UserError, TrainingError) as error:
            return _Outcome(error=error)
        except Exception:  # a fault of ours: neither its type nor its traceback would survive the journey
            return _Outcome(error=RuntimeError(f"rank {self.rank} failed:\n{traceback.format_exc()}"))


def _unwrap(outcome: _Outcome) -> Any:
    if outcome.error is not None:
        raise outcome.error
    return outcome.value
