"""The datasets that a config names, divided into training, validation and test."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, product
from typing import Any

from megatron_lite.config.data import SPLITS, DataConfig, Split
from megatron_lite.config.objectives import ExampleKind
from megatron_lite.data.fixed_set import FixedSet
from megatron_lite.data.mix import Mix
from megatron_lite.data.opening import open_demo_source, open_source
from megatron_lite.data.plan import new_plan, read_plan, resumed_plan
from megatron_lite.data.preferences.opening import ExampleOpener
from megatron_lite.data.samples import Packing, Samples
from megatron_lite.data.source import Source
from megatron_lite.data.stream import SampleStream
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice


class Corpus:
    def __init__(
        self, data: DataConfig, sources: dict[Split, list[Source]], sets: dict[str, Source], packing: Packing, seed: int
    ) -> None:
        self._data, self._sources, self._sets, self._packing, self._seed = data, sources, sets, packing, seed

    def stream(
        self,
        split: Split,
        samples: int,
        resume: dict[str, Any] | None = None,
        by_epochs: bool = False,
        stages: Sequence[int] = (),
    ) -> SampleStream | None:
        """The samples of a split, or None if the config gives it no data.

        `samples` is the total that will have been read at the end, and `resume` is an earlier stream's `state`.
        With `by_epochs`, each pass ends before the next begins; otherwise the passes are shuffled together.
        `stages` are the samples at which `data_stages` begin.
        """
        sources = self._sources[split]
        if not sources or (samples == 0 and not all(source.file.token_count for source in sources)):
            return None
        self._require_documents(split)
        stored = None if resume is None else read_plan(resume)
        if stored and stored.pack_impl == "packed" and not self._kept_whole(sources):
            stored = stored.model_copy(update={"allow_chopped": True})  # the first release stored it even so
        to_come = None if by_epochs else range(stored.consumed if stored else 0, samples)
        plan = new_plan(sources, self._packing, self._seed, to_come, bool(self._data.paths(split)), stages)
        if stored is None:
            plan = plan.between(0)
        else:
            served = Mix(stored, max(samples, stored.consumed), sources[0].cache).served(stored.consumed)
            plan = resumed_plan(stored, served, plan, self._data.allow_data_change)
        stream = SampleStream(sources, self._packing, plan, samples)
        if split == "train":
            for source, passes in zip(sources, stream.passes, strict=True):
                if round(passes, 2) > 1:
                    notice(f"training makes {passes:,.2f} passes over {source.name}")
        return stream

    def fixed_sets(self, masked: bool = False) -> dict[str, FixedSet]:
        """`masked` says that the documents of a row do not see each other."""
        tokens, packing = self._data.valid_tokens, replace(self._packing, pack_impl=self._data.pack_impl)
        return {name: FixedSet(source, packing, tokens, masked) for name, source in self._sets.items()}

    def needs_masking(self, split: Split = "train") -> bool:
        """Whether rows join conversations, or other documents that were packed to be read apart."""
        return any(
            (pack_impl := self._packing.of(source).pack_impl) == "best_fit"
            or (source.holds_conversations and pack_impl == "pack_until_overflow")
            for source in self._sources[split]
        )

    @property
    def trains_on_conversations(self) -> bool:
        return any(source.holds_conversations for source in self._sources["train"])

    def epoch_samples(self) -> int:
        """The samples in one pass over every training dataset."""
        if not self._sources["train"]:
            raise DataError("There is no training data to count epochs in. Set train_data_paths, or a split with some.")
        self._require_documents("train")
        return sum(
            Samples(source, self._packing, self._seed, None).first_order_length() for source in self._sources["train"]
        )

    def check_files(self) -> None:
        """Refuse to go on if a token file has changed since it was opened. Costs one `stat` for each file."""
        token_files = [file for source in self._all_sources for file in source.token_files]
        for file in dict.fromkeys(file for token_file in token_files for file in token_file.files):
            file.check_name()

    def inert_keys(self) -> dict[str, str]:
        """The data keys that made no difference to any dataset, whether or not they were set, each with the reason."""
        each = [source.inert_keys for source in self._all_sources]
        shared = [key for first in each[:1] for key in first if all(key in keys for keys in each)]
        inert = {key: ", and ".join(dict.fromkeys(keys[key] for keys in each)) for key in shared}
        return inert if self._kept_whole(self._all_sources) else inert | {"allow_chopped": "pack_impl is packed"}

    def describe(self) -> dict[str, Any]:
        splits: dict[str, Any] = {
            split: [
                {
                    "path": source.name,
                    "documents": len(source.file),
                    "tokens": source.file.token_count,
                    "weight": source.weight,
                    "fingerprint": source.fingerprint,
                }
                for source in sources
            ]
            for split, sources in self._sources.items()
        }
        if self._sets:
            splits["valid_sets"] = {
                name: {
                    "path": each.source.name,
                    "tokens": each.source.file.token_count,
                    "fingerprint": each.source.fingerprint,
                }
                for name, each in self.fixed_sets().items()
            }
        return {"pack_impl": self._packing.pack_impl, "seed": self._seed, **splits}

    @property
    def _all_sources(self) -> list[Source]:
        return [*(source for split in self._sources.values() for source in split), *self._sets.values()]

    def _kept_whole(self, sources: Sequence[Source]) -> bool:
        return any(self._packing.of(source).pack_impl != "packed" for source in sources)

    def _require_documents(self, split: Split) -> None:
        for source in self._sources[split]:
            if source.file.token_count:
                continue
            if self._data.paths(split):
                raise DataError(f"{source.name}, in {split}_data_paths, holds no documents. Remove it from the list.")
            remedy = "" if split == "train" else ", or a share of 0"
            raise DataError(
                f'split "{self._data.split}" leaves the {split} part of {source.name} without a document. '
                f'Give that part a larger share, as in split: "90,5,5"{remedy}.'
            )


def open_corpus(
    data: DataConfig,
    tokenizer: Tokenizer,
    *,
    seq_length: int,
    vocab_size: int,
    seed: int,
    validates: bool = True,
    examples: ExampleKind | None = None,
) -> Corpus:
    """Open and check every dataset, tokenising raw ones. `vocab_size` is the model's, and `seed` the run's.

    With `examples`, each sample of the three splits is one example of that kind.
    """
    preferences = examples and ExampleOpener(examples, data, tokenizer, vocab_size, seq_length)
    pack_impl = "unpacked" if examples else data.pack_impl

    @cache
    def opened(name: str, labels: bool = False, own_labels: bool = True) -> Source:
        keys = data if own_labels else data.model_copy(update={"use_labels": False})
        return open_source(name, keys, tokenizer, vocab_size, labels)

    def with_labels(name: str, labels: str | None) -> Source:
        return opened(name, own_labels=False).with_labels(opened(labels, True)) if labels else opened(name)

    def listed(split: Split) -> list[Source]:
        stages = [each.train_data_weights for each in data.data_stages if split == "train"]
        entries = zip(data.paths(split), data.label_paths(split), data.weights(split), *stages, strict=True)
        return [
            replace(
                preferences.listed(split, entry) if preferences else with_labels(name, labels),
                weight=weight,
                stage_weights=tuple(own / sum(stage) for own, stage in zip(later, stages, strict=True)),
            )
            for entry, (name, labels, weight, *later) in enumerate(entries)
            if weight > 0 or any(later) or data.weight_by_num_documents
        ]

    sets = {name: opened(path) for name, path in data.valid_sets.items() if validates}
    if data.is_demo:
        sources = _divide(open_demo_source(data, tokenizer, vocab_size), data.split_fractions)
    elif data.data_path is not None:
        sources = _divide(
            preferences.raw(data.data_path) if preferences else opened(data.data_path), data.split_fractions
        )
    else:
        sources = {split: _weigh(listed(split), data) for split in SPLITS}
        _point_out_shared_files(sources["train"], sources["valid"] + sources["test"])
    _point_out_shared_files(sources["train"], list(sets.values()))
    for name, source in sets.items():
        if source.name in {each.name for each in sources["train"]}:
            notice(f"the validation set '{name}' is {source.name}, which training reads too")
    if pack_impl == "packed":
        _point_out_ready_rows(sources["train"], seq_length)
    seed = seed if data.data_seed is None else data.data_seed
    packing = Packing(seq_length, pack_impl, data.allow_chopped, vocab_size, tokenizer.eod_id)
    return Corpus(data, sources, sets, packing, seed % 2**32)


def _divide(source: Source, fractions: Sequence[float]) -> dict[Split, list[Source]]:
    """Contiguous parts, rounded as NeoX rounds them. Plain text may be one long document, so it is cut by tokens."""
    file = source.file
    total, between = (
        (file.token_count, file.between_tokens) if source.is_plain_text else (len(file), file.between_documents)
    )
    ends = list(accumulate(round(fraction * total) for fraction in fractions))
    edges = [0, *(max(0, end - (ends[-1] - total)) for end in ends)]
    return {
        split: [source.part(between(edges[n], edges[n + 1]))] if fractions[n] > 0 else []
        for n, split in enumerate(SPLITS)
    }


def _weigh(sources: list[Source], data: DataConfig) -> list[Source]:
    weights = [source.weight for source in sources]
    if data.weight_by_num_documents:
        weights = [max(1, len(source.file)) ** data.weighted_sampler_alpha for source in sources]
    return [replace(source, weight=weight / sum(weights)) for source, weight in zip(sources, weights, strict=True)]


def _point_out_shared_files(trained: Sequence[Source], held_out: Sequence[Source]) -> None:
    """A folder or a glob can take in the validation file that lies among the training files."""
    for source, other in product(trained, held_out):
        if source.name != other.name and (shared := source.raw_files & other.raw_files):
            notice(f"{min(shared)} is held out, but training reads it too, as part of {source.name}")


def _point_out_ready_rows(sources: Sequence[Source], seq_length: int) -> None:
    for source in sources:
        lengths = source.file.lengths[:1000]
        if len(lengths) > 1 and ((lengths == seq_length) | (lengths == seq_length + 1)).all():
            notice(f"{source.name} seems to hold rows that are packed already; pack_impl: prepacked keeps them whole")
