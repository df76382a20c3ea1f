"""The data position that a checkpoint keeps, and how a resumed run goes on from it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from megatron_lite.config.data import PackImpl
from megatron_lite.config.section import Count, Positive
from megatron_lite.data.index_size import samples_to_plan
from megatron_lite.data.samples import EarlierPacking, Packing
from megatron_lite.data.source import Source
from megatron_lite.utils.errors import CheckpointError, DataChanged
from megatron_lite.utils.notices import notice
from megatron_lite.utils.redaction import redact

_BLEND_MARGIN = 1.005  # NeoX plans this much more for each dataset of a list; it can change the number of passes


class _PlanModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Member(_PlanModel):
    """One dataset of a mix."""

    name: str
    fingerprint: str
    documents: Count
    tokens: Count
    weight: float
    planned: Positive | None  # the samples that its first order was built for; None for one pass
    served: Count  # its samples that were read, under this packing, before this mix began
    earlier: list[EarlierPacking] = []  # what was read under other packings, oldest first
    stage_weights: list[float] = []  # one for each of the plan's `stage_starts`

    @property
    def is_used(self) -> bool:
        return bool(self.weight or any(self.stage_weights))


class Plan(_PlanModel):
    version: Literal[1] = 1
    consumed: Count
    start: Count  # the sample at which this mix began: 0, unless the data was changed on purpose
    seed: Count = Field(lt=2**32)
    seq_length: Positive
    pack_impl: PackImpl
    allow_chopped: bool
    members: list[Member] = Field(min_length=1)
    former_members: list[Member]  # datasets of earlier mixes, which go on where they were if they come back
    stage_starts: list[Count] = []  # the samples at which the weights change

    def stages_within(self, first: int, end: float) -> slice:
        """Those that begin after sample `first` and before `end`."""
        earlier = bisect_right(self.stage_starts, first)
        return slice(earlier, max(earlier, bisect_left(self.stage_starts, end)))

    def between(self, first: int, end: float = math.inf) -> "Plan":
        """With only the weights that the samples from `first` to `end` are read under."""
        own = self.stages_within(first, end)
        members = [
            each.model_copy(
                update={
                    "weight": [each.weight, *each.stage_weights][own.start],
                    "stage_weights": each.stage_weights[own],
                }
            )
            for each in self.members
        ]
        return self.model_copy(update={"members": members, "stage_starts": self.stage_starts[own]})

    def stored_at(self, consumed: int) -> dict[str, Any]:
        """Stages that have not begun are left out, so a resume is free to change them."""
        begun = self.between(self.start, consumed)
        of_members = {"__all__": {"stage_weights"}}
        without_stages: Any = {"stage_starts": True, "members": of_members, "former_members": of_members}
        return begun.model_dump(exclude=None if begun.stage_starts else without_stages) | {"consumed": int(consumed)}


def read_plan(state: dict[str, Any]) -> Plan:
    try:
        plan = Plan.model_validate(state)
    except ValidationError as error:
        problem = error.errors()[0]
        raise CheckpointError(
            f"The checkpoint's data position cannot be read ({'.'.join(map(str, problem['loc']))}: {problem['msg']}). "
            "It is damaged, or a newer megatron-lite wrote it."
        ) from error
    if any(len(member.stage_weights) != len(plan.stage_starts) for member in plan.members):
        raise CheckpointError("The checkpoint's data position is damaged: its stages do not match their weights.")
    if plan.consumed < plan.start:
        raise CheckpointError("The checkpoint's data position is damaged: it lies before the start of its own plan.")
    return plan


def new_plan(
    sources: Sequence[Source],
    packing: Packing,
    seed: int,
    samples: range | None,
    blended: bool,
    stages: Sequence[int] = (),
) -> Plan:
    """`samples` are those that will be read, or None for a run that is counted in passes. `stages` are their starts."""
    margin = _BLEND_MARGIN if blended else 1

    def planned(source: Source) -> int | None:
        if samples is None or packing.of(source).pack_impl == "best_fit":  # which packs each pass by itself
            return None
        edges = [samples.start, *(min(max(start, samples.start), samples.stop) for start in stages), samples.stop]
        spans = zip(pairwise(edges), (source.weight, *source.stage_weights), strict=True)
        share = max(1, math.ceil(sum((end - first) * weight for (first, end), weight in spans) * margin))
        return samples_to_plan(source, packing.seq_length, packing.pack_impl, share)

    members = [
        Member(
            name=redact(source.name),
            fingerprint=source.fingerprint,
            documents=len(source.file),
            tokens=source.file.token_count,
            weight=source.weight,
            planned=planned(source),
            served=0,
            stage_weights=list(source.stage_weights),
        )
        for source in sources
    ]
    return Plan(
        consumed=0,
        start=0,
        seed=seed,
        seq_length=packing.seq_length,
        pack_impl=packing.pack_impl,
        allow_chopped=packing.allow_chopped or all(packing.of(source).pack_impl == "packed" for source in sources),
        members=members,
        former_members=[],
        stage_starts=list(stages),
    )


def changes_between(stored: Plan, wanted: Plan) -> list[str]:
    """How the config's data differs from the checkpoint's. Paths, the run's length and later stages do not count."""
    changes = [
        f"{key} was {getattr(stored, key)} and is {getattr(wanted, key)}"
        for key in ("seq_length", "pack_impl", "allow_chopped")
        if getattr(stored, key) != getattr(wanted, key)
    ]
    wanted = wanted.between(stored.start, stored.consumed)
    used, asked = ([member for member in plan.members if member.is_used] for plan in (stored, wanted))
    if len(used) != len(asked):
        before, now = (", ".join(member.name for member in members) for members in (used, asked))
        return [*changes, f"the datasets were {before} and are {now}"]
    if stored.stage_starts != wanted.stage_starts:
        before, now = (", ".join(f"{each:,}" for each in plan.stage_starts) or "none" for plan in (stored, wanted))
        return [*changes, f"the samples at which data_stages have changed the mix were {before} and are {now}"]
    for old, new in zip(used, asked, strict=True):
        weights = zip((old.weight, *old.stage_weights), (new.weight, *new.stage_weights), strict=True)
        if old.fingerprint != new.fingerprint:
            changes.append(
                f"the tokens read from {new.name} ({new.documents:,} documents, {new.tokens:,} tokens) are not those "
                f"that were read from {old.name} ({old.documents:,} documents, {old.tokens:,} tokens)"
            )
        elif other := next((pair for pair in weights if not math.isclose(*pair, rel_tol=1e-9)), None):
            changes.append(f"the weight of {new.name} was {other[0]:.6g} and is {other[1]:.6g}")
    return changes


def resumed_plan(stored: Plan, served: Sequence[int], wanted: Plan, allow_change: bool) -> Plan:
    """`served` is what each member of the stored plan has given by now."""
    changes = changes_between(stored, wanted)
    if changes and not allow_change:
        raise DataChanged(
            f"The data differs from the checkpoint's: {'; '.join(changes)}. "
            "Restore it, or set allow_data_change: true if this is meant.",
            "allow_data_change",
        )
    if wanted.seed != stored.seed and allow_change:
        changes.append(f"the data seed was {stored.seed} and is {wanted.seed}")
    elif wanted.seed != stored.seed:
        notice(
            f"the data order keeps the checkpoint's seed, {stored.seed}; allow_data_change would switch to the new one"
        )
    if not changes:
        return _with_later_stages(stored, wanted)

    wanted = wanted.between(stored.consumed)
    notice(f"the data changes at sample {stored.consumed:,}: {'; '.join(changes)}")
    history = [
        member.model_copy(update={"served": given, "stage_weights": []})
        for member, given in zip(stored.members, served, strict=True)
    ] + stored.former_members
    names_read = {member.name for member in history}
    if wanted.seed != stored.seed:
        history = []
    elif not _same_order(stored, wanted):
        history = [_before_new_packing(member, stored) for member in history if member.served or member.earlier]
        _point_out_new_packing(stored, wanted, {member.fingerprint for member in history})
    members = []
    for member in wanted.members:
        if known := _going_on(member, history):
            member = known
        elif member.name in names_read and stored.consumed:
            notice(f"{member.name} starts from the beginning of a new order, so what was read of it comes again")
        members.append(member)
    at_the_change = {"consumed": stored.consumed, "start": stored.consumed}
    return wanted.model_copy(update={**at_the_change, "members": members, "former_members": history})


def _with_later_stages(stored: Plan, wanted: Plan) -> Plan:
    """The stored plan, and the config's stages that have not begun, with any datasets that only those read."""
    later = slice(wanted.stages_within(stored.start, stored.consumed).stop, None)
    used = (member for member in stored.members if member.is_used)
    idle = [*(member for member in stored.members if not member.is_used), *stored.former_members]
    members = []
    for so_far, whole in zip(wanted.between(stored.start, stored.consumed).members, wanted.members, strict=True):
        member = next(used) if so_far.is_used else _going_on(so_far, idle) or so_far
        members.append(member.model_copy(update={"stage_weights": member.stage_weights + whole.stage_weights[later]}))
    starts = stored.stage_starts + wanted.stage_starts[later]
    return stored.model_copy(update={"members": members, "former_members": idle, "stage_starts": starts})


def _going_on(member: Member, history: list[Member]) -> Member | None:
    """`member` at the position that the same tokens have in `history`, from which they are then removed."""
    if (known := next((old for old in history if old.fingerprint == member.fingerprint), None)) is None:
        return None
    history.remove(known)
    return member.model_copy(update={key: getattr(known, key) for key in ("planned", "served", "earlier")})


def _same_order(stored: Plan, wanted: Plan) -> bool:
    if (stored.pack_impl, stored.allow_chopped) != (wanted.pack_impl, wanted.allow_chopped):
        return False
    has_a_sample_per_document = stored.pack_impl in ("unpacked", "prepacked") and stored.allow_chopped
    return has_a_sample_per_document or stored.seq_length == wanted.seq_length


def _before_new_packing(member: Member, stored: Plan) -> Member:
    if not member.served:
        return member
    packing = stored.model_dump(include={"seq_length", "pack_impl", "allow_chopped"})
    reading = EarlierPacking(**packing, planned=member.planned, served=member.served)
    return member.model_copy(update={"served": 0, "earlier": [*member.earlier, reading]})


def _point_out_new_packing(stored: Plan, wanted: Plan, begun: set[str]) -> None:
    if begun.isdisjoint(member.fingerprint for member in wanted.members):
        return
    if stored.pack_impl != "packed":
        notice("the unread documents are packed anew, and come before any that were read")
    elif wanted.pack_impl != "packed":
        notice("the unread documents are packed anew. Those that were read in part come again in the next pass")
    else:
        notice(
            "what is unread is packed anew, and comes before any repeat. A document that was read in part gives its "
            "unread parts, which are shorter. For whole documents, set another data_seed, which starts the data again"
        )
