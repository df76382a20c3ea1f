"""Tokens that their own tokenizer never gives, so that a model has not trained their rows.

Pythia's added runs of spaces, for one, are cut out of a text first, which hides every piece that contains two spaces.
"""

from itertools import accumulate

from megatron_lite.data.tokenizers import UnencodableText
from megatron_lite.interop.tokenizer_swap.vocabulary import TokenKind, Vocabulary

# What may come before and after a token: a piece that continues a word needs one, and whitespace depends on both.
_CONTEXTS = (("", ""), ("\n", ""), ("0", "0"), ("a", ""), ("a", "\n"), ("", "a"), ("", " a"), ("狐", ""), (".", ""))


def find_hidden(vocabulary: Vocabulary) -> dict[int, list[int]]:
    """For each such token, those that the tokenizer gives for the same bytes."""
    tokens, instead = vocabulary.tokens, {}
    texts = {
        id_: token.content.decode()
        for id_, token in tokens.items()
        if token.word is not None and token.kind != TokenKind.SPECIAL
    }
    for before, after in _CONTEXTS:
        encodings = _encode(vocabulary, [before + text + after for text in texts.values()])
        for id_, ids in zip(list(texts), encodings, strict=True):
            if id_ in ids:
                del texts[id_]
            elif id_ not in instead and (parts := _spelling_out(vocabulary, ids, tokens[id_].content, len(after))):
                instead[id_] = parts
    return {id_: instead[id_] for id_ in texts if id_ in instead}


def _encode(vocabulary: Vocabulary, texts: list[str]) -> list[list[int]]:
    try:
        return vocabulary.tokenizer.encode_batch(texts)
    except UnencodableText:  # a tokenizer without an unknown token may lack some context's characters
        return [[] for _ in texts]


def _spelling_out(vocabulary: Vocabulary, ids: list[int], content: bytes, bytes_after: int) -> list[int]:
    """The run of `ids` that has just those bytes. It is counted from the end, since a text may get a space in front."""
    contents = [vocabulary.tokens[id_].content for id_ in ids]
    edges = [0, *accumulate(map(len, contents))]
    end = edges[-1] - bytes_after
    if end not in edges or end - len(content) not in edges:
        return []
    run = slice(edges.index(end - len(content)), edges.index(end))
    return ids[run] if b"".join(contents[run]) == content else []
