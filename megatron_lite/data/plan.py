"""The data position that a checkpoint keeps, and how a resumed run goes on from it."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from megatron_lite.config.data import PackImpl
from megatron_lite.config.section import Count, Positive
from megatron_lite.data.index_size import samples_to_plan
from megatron_lite.data.samples import EarlierPacking, Packing
from megatron_lite.data.source import Source
from megatron_lite.utils.errors import CheckpointError, DataError
from megatron_lite.utils.notices import notice
from megatron_lite.utils.redaction import redact

_BLEND_MARGIN = 1.005  # NeoX plans this much more for each dataset of a list; it can change the number of passes


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Member(_Record):
    """One dataset of a mix."""

    name: str
    fingerprint: str
    documents: Count
    tokens: Count
    weight: float
    planned: Positive | None  # the samples that its first order was built for; None for one pass
    served: Count  # its samples that were read, under this packing, before this mix began
    earlier: list[EarlierPacking] = []  # what was read under other packings, oldest first


class Plan(_Record):
    version: Literal[1] = 1
    consumed: Count
    start: Count  # the sample at which this mix began: 0, unless the data was changed on purpose
    seed: Count = Field(lt=2**32)
    seq_length: Positive
    pack_impl: PackImpl
    allow_chopped: bool
    members: list[Member] = Field(min_length=1)
    former_members: list[Member]  # datasets of earlier mixes, which go on where they were if they come back

    @field_validator("allow_chopped")
    @classmethod
    def _packed_always_chops(cls, allowed: bool, info: ValidationInfo) -> bool:
        return allowed or info.data.get("pack_impl") == "packed"


def read_plan(state: dict[str, Any]) -> Plan:
    try:
        plan = Plan.model_validate(state)
    except ValidationError as error:
        problem = error.errors()[0]
        raise CheckpointError(
            f"The checkpoint's data position cannot be read ({'.'.join(map(str, problem['loc']))}: {problem['msg']}). "
            "It is damaged, or a newer megatron-lite wrote it."
        ) from error
    if plan.consumed < plan.start:
        raise CheckpointError("The checkpoint's data position is damaged: it lies before the start of its own plan.")
    return plan


def new_plan(sources: Sequence[Source], packing: Packing, seed: int, samples: int | None, blended: bool) -> Plan:
    """`samples` is how many will be read, or None for a run that is counted in passes."""
    margin = _BLEND_MARGIN if blended else 1

    def planned(source: Source) -> int | None:
        if samples is None:
            return None
        share = max(1, math.ceil(samples * source.weight * margin))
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
        )
        for source in sources
    ]
    return Plan(
        consumed=0,
        start=0,
        seed=seed,
        seq_length=packing.seq_length,
        pack_impl=packing.pack_impl,
        allow_chopped=packing.allow_chopped,
        members=members,
        former_members=[],
    )


def changes_between(stored: Plan, wanted: Plan) -> list[str]:
    """How the config's data differs from the checkpoint's. Paths and the length of the run do not count."""
    changes = [
        f"{key} was {getattr(stored, key)} and is {getattr(wanted, key)}"
        for key in ("seq_length", "pack_impl", "allow_chopped")
        if getattr(stored, key) != getattr(wanted, key)
    ]
    if len(stored.members) != len(wanted.members):
        before, now = (", ".join(member.name for member in plan.members) for plan in (stored, wanted))
        return [*changes, f"the datasets were {before} and are {now}"]
    for old, new in zip(stored.members, wanted.members, strict=True):
        if old.fingerprint != new.fingerprint:
            changes.append(
                f"the tokens read from {new.name} ({new.documents:,} documents, {new.tokens:,} tokens) are not those "
                f"that were read from {old.name} ({old.documents:,} documents, {old.tokens:,} tokens)"
            )
        elif not math.isclose(old.weight, new.weight, rel_tol=1e-9):
            changes.append(f"the weight of {new.name} was {old.weight:.6g} and is {new.weight:.6g}")
    return changes


def resumed_plan(stored: Plan, served: Sequence[int], wanted: Plan, allow_change: bool) -> Plan:
    """`served` is what each member of the stored mix has given since that mix began."""
    changes = changes_between(stored, wanted)
    if changes and not allow_change:
        raise DataError(
            f"The data differs from the checkpoint's: {'; '.join(changes)}. "
            "Restore it, or set allow_data_change: true if this is meant."
        )
    if wanted.seed != stored.seed and allow_change:
        changes.append(f"the data seed was {stored.seed} and is {wanted.seed}")
    elif wanted.seed != stored.seed:
        notice(
            f"the data order keeps the checkpoint's seed, {stored.seed}; allow_data_change would switch to the new one"
        )
    if not changes:
        return stored

    notice(f"the data changes at sample {stored.consumed:,}: {'; '.join(changes)}")
    history = [
        member.model_copy(update={"served": member.served + more})
        for member, more in zip(stored.members, served, strict=True)
    ] + stored.former_members
    names_read = {member.name for member in history}
    if wanted.seed != stored.seed:
        history = []
    elif not _same_order(stored, wanted):
        history = [_before_new_packing(member, stored) for member in history if member.served or member.earlier]
        _point_out_new_packing(stored, wanted, {member.fingerprint for member in history})
    members = []
    for member in wanted.members:
        if known := next((old for old in history if old.fingerprint == member.fingerprint), None):
            history.remove(known)
            member = member.model_copy(update={key: getattr(known, key) for key in ("planned", "served", "earlier")})
        elif member.name in names_read and stored.consumed:
            notice(f"{member.name} starts from the beginning of a new order, so what was read of it comes again")
        members.append(member)
    at_the_change = {"consumed": stored.consumed, "start": stored.consumed}
    return wanted.model_copy(update={**at_the_change, "members": members, "former_members": history})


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
