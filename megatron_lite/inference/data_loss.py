"""A checkpoint's loss on whole files. It equals the one that `valid_sets` logs during training."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from megatron_lite.config import NeoXArgs
from megatron_lite.config.data import ROW_KEYS
from megatron_lite.data import FixedSet
from megatron_lite.data.opening import open_source
from megatron_lite.data.samples import Packing
from megatron_lite.data.source import Source
from megatron_lite.data.targets import mask_targets, text_size
from megatron_lite.inference.loading import Loaded
from megatron_lite.model import Context
from megatron_lite.model.output import ModelOutput
from megatron_lite.utils.errors import DataError, UserError
from megatron_lite.utils.notices import notice


def losses_on(paths: Sequence[str], args: NeoXArgs, loaded: Loaded) -> dict[str, dict[str, Any]]:
    """The keys that make rows and targets are the checkpoint's, unless `args` sets them."""
    stored, predictor, tokenizer = loaded.checkpoint.config, loaded.predictor, loaded.codec.tokenizer
    args = args.with_keys(**{key: stored[key] for key in ROW_KEYS if key in stored and not args.is_set(key)})
    length, vocab_size = args.batch.seq_length or predictor.context_length, predictor.model.config.vocab_size
    if length > predictor.context_length and not predictor.is_unbounded:
        if predictor.model.config.pos_emb == "learned":
            raise UserError(
                f"seq_length is {length:,}, and the model has {predictor.context_length:,} positions. Lower it"
            )
        notice(
            f"seq_length is {length:,}, beyond the {predictor.context_length:,} positions that the model was made for"
        )
    packing = Packing(length, args.data.pack_impl, True, vocab_size, tokenizer.eod_id)
    sources = {path: open_source(path, args.data, tokenizer, vocab_size, False) for path in paths}

    def score(source: Source) -> dict[str, Any]:
        masked = args.loss.document_masking or (source.holds_conversations and predictor.can_pad)
        data = FixedSet(source, packing, args.data.valid_tokens, masked)
        return _score(data, length, args.with_keys(document_masking=masked), loaded) | {"seq_length": length}

    return {path: score(source) for path, source in sources.items()}


def describe(results: dict[str, dict[str, Any]]) -> str:
    width = max(map(len, ["data", *results]))
    rows = (
        f"{path:<{width}}  {each['loss']:8.4f}  {each['bits_per_byte']:13.4f}  {each['tokens']:13,}"
        for path, each in results.items()
    )
    return "\n".join([f"{'data':<{width}}  {'loss':>8}  {'bits per byte':>13}  {'tokens':>13}", *rows])


@torch.no_grad()
def _score(data: FixedSet, length: int, args: NeoXArgs, loaded: Loaded) -> dict[str, Any]:
    predictor, tokenizer = loaded.predictor, loaded.codec.tokenizer
    model, batch_size = predictor.model, max(1, predictor.batch_tokens // length)
    assert model.head is not None
    nats, tokens, utf8_bytes = 0.0, 0, 0
    for first in tqdm(range(0, len(data), batch_size), data.source.name, leave=False, delay=2, disable=None):
        rows = data.rows(first, min(batch_size, len(data) - first))
        mask_targets(rows.tokens[:, :-1], rows.targets, args.loss, tokenizer.eod_id)
        tokens += int((rows.targets >= 0).sum())
        utf8_bytes += text_size(rows.targets, tokenizer).utf8_bytes
        ids, targets, documents = (torch.from_numpy(each).to(predictor.device) for each in rows)
        masks = documents if args.loss.document_masking else None
        context = Context((len(ids), length), masks, loss=partial(_summed_loss, targets))
        nats += float(model.head(model.transform(ids[:, :-1], context), context))
    if not tokens:
        raise DataError(
            f"Every target of {data.source.name} is masked. Check its labels, or add --set use_labels=false."
        )
    return {"loss": nats / tokens, "tokens": tokens, "bits_per_byte": nats / max(1, utf8_bytes) / math.log(2)}


def _summed_loss(targets: Tensor, output: ModelOutput) -> Tensor:
    return output.cross_entropy(targets).loss
