"""Any of our tokenizers as files that `AutoTokenizer` loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from megatron_lite.data import Tokenizer
from megatron_lite.data.tokenizers.byte_level import ByteTokenizer
from megatron_lite.data.tokenizers.tiktoken_ranks import TiktokenTokenizer
from megatron_lite.errors import CheckpointError
from megatron_lite.interop.comparison import import_transformers
from megatron_lite.interop.hf_folder import write_json

_PROBE = "It's 1984:  the naïve\tfox (狐) jumps.\n\n    return x"


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    if isinstance(tokenizer, ByteTokenizer):
        ranks = {bytes([byte]): byte for byte in range(1, 256)}
        _byte_pairs(ranks, {"<|endoftext|>": 0}, pattern=None).save(str(folder / "tokenizer.json"))
    elif isinstance(tokenizer, TiktokenTokenizer):
        encoding = tokenizer.backend
        backend = _byte_pairs(encoding._mergeable_ranks, encoding._special_tokens, encoding._pat_str)
        backend.save(str(folder / "tokenizer.json"))
    else:
        tokenizer.save(folder)
    kind = "PreTrainedTokenizerFast"  # takes the file as it is, where a model's own class would alter it
    settings = {"tokenizer_class": kind, "bos_token": tokenizer.bos_token, "eos_token": tokenizer.eod_token}
    write_json(folder / "tokenizer_config.json", settings | {"clean_up_tokenization_spaces": False})


def compare_tokenizers(tokenizer: Tokenizer, folder: Path) -> None:
    theirs = import_transformers("the check").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if theirs.encode(_PROBE, add_special_tokens=False) != tokenizer.encode(_PROBE):
        raise CheckpointError(
            f"transformers reads this {tokenizer.saved_type} differently, so nothing was written. "
            "Export with --no-check, and tokenise with the original"
        )


def _byte_pairs(ranks: Mapping[bytes, int], special: Mapping[str, int], pattern: str | None) -> Any:
    """Byte-level BPE in which, as in tiktoken, two neighbours merge in the order of their result's rank."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = {byte: 256 + number for number, byte in enumerate(sorted(set(range(256)) - set(printable)))}

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(letters)

    merges = [
        (spell(token[:cut]), spell(token[cut:]))
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    vocabulary = {spell(token): rank for token, rank in ranks.items()} | dict(special)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=True))
    split = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return backend
