"""Each method on vocabularies small enough to work out on paper."""

import base64
import json

import numpy as np
import pytest
import tokenizers
import torch

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data import load_tokenizer
from megatron_lite.data.tokenizers.hugging_face import HuggingFaceTokenizer
from megatron_lite.interop.tokenizer_swap import rows as rows_module
from megatron_lite.interop.tokenizer_swap.alignment import read_dictionary
from megatron_lite.interop.tokenizer_swap.hidden import find_hidden
from megatron_lite.interop.tokenizer_swap.methods import METHODS, sparsemax
from megatron_lite.interop.tokenizer_swap.options import SwapOptions
from megatron_lite.interop.tokenizer_swap.overlap import find_overlap
from megatron_lite.interop.tokenizer_swap.rows import NewEmbeddings
from megatron_lite.interop.tokenizer_swap.vectors import by_word, load_vectors, train_vectors
from megatron_lite.interop.tokenizer_swap.vocabulary import TokenKind, Vocabulary
from megatron_lite.utils.errors import UserError


def vocabulary(spellings, kind="pieces"):
    """Id 0 ends a document, and the spellings follow."""
    end = "<|endoftext|>" if kind == "bytes" else "</s>"
    ids = {spelling: id_ for id_, spelling in enumerate([end, *spellings])}
    model = tokenizers.models.WordPiece(ids, unk_token=end) if kind == "words" else tokenizers.models.BPE(ids, [])
    backend = tokenizers.Tokenizer(model)
    if kind == "bytes":
        backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([end])
    return Vocabulary.of(HuggingFaceTokenizer(TokenizerConfig(), backend))


def made(old, new, old_values, method, **options):
    rows = NewEmbeddings(old, new, old_values, len(new.tokens), seed=1)
    METHODS[method](rows, SwapOptions(method, **options))
    return rows


def write_vectors(path, vectors):
    lines = [f"{word} {' '.join(map(str, np.asarray(values).tolist()))}\n" for word, values in vectors.items()]
    path.write_text(f"{len(lines)} {len(lines[0].split()) - 1}\n" + "".join(lines))
    return path


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        (["exact"], {1: 1, 2: 2, 3: 3}),
        (["symbols"], {3: 3, 5: 4}),
        (["exact", "symbols"], {1: 1, 2: 2, 3: 3, 5: 4}),
        (["fuzzy"], {1: 1, 2: 2, 3: 3, 4: 1, 5: 4, 6: 2}),
    ],
)
def test_three_spellings_overlap(match, expected):
    old = vocabulary(["ĠfÃ¼r", "en", "Ċ", "12", "fÃ¼r"], "bytes")
    pieces = vocabulary(["▁für", "en", "<0x0A>", "▁FÜR", "▁12", "▁En", "▁neu"])
    words = vocabulary(["für", "##en", "##\n", "FÜR", "12", "En", "neu"], "words")
    assert find_overlap(old, pieces, match) == find_overlap(old, words, match) == {0: 0} | expected


def test_a_letter_is_matched_before_its_fallback_byte():
    old = vocabulary(["<0x61>", "a"])
    assert find_overlap(old, vocabulary(["a"], "bytes"), ["exact"]) == {0: 0, 1: 2}
    assert find_overlap(old, old, ["exact"]) == {0: 0, 1: 1, 2: 2}


def test_every_kind_of_tokenizer_spells_out_the_text(trained_tokenizers, tmp_path):
    ranks = [*(bytes([byte]) for byte in range(256)), b" d", b"er"]
    (tmp_path / "r.tiktoken").write_text(
        "".join(f"{base64.b64encode(each).decode()} {n}\n" for n, each in enumerate(ranks))
    )
    configs = [
        TokenizerConfig(vocab_file=str(each)) for each in (*trained_tokenizers.values(), tmp_path / "r.tiktoken")
    ]
    text = "der  Hund läuft\n\t狐\xad\x7f"
    for config in (*configs, TokenizerConfig(tokenizer_type="CharLevelTokenizer")):
        tokenizer = load_tokenizer(config)
        tokens = Vocabulary.of(tokenizer).tokens
        assert b"".join(tokens[id_].content for id_ in tokenizer.encode(text)).decode().lstrip(" ") == text
        assert tokens[tokenizer.eod_id].kind == TokenKind.SPECIAL


def with_merges(merges, added=(), special=("<|endoftext|>",), **keys):
    """Byte-level BPE. The special tokens come first, then three letters, the merged tokens and the added ones."""
    spellings = [*special, "Ċ", "Ġ", "a", *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(spellings)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(added))
    return Vocabulary.of(HuggingFaceTokenizer(TokenizerConfig(**keys), backend))


@pytest.mark.parametrize("method", ["focus", "heuristic", "zipf"])
def test_rows_that_added_tokens_hid_are_made_from_the_tokens_that_were_given(method):
    merges = [("Ġ", "Ġ"), ("Ċ", "ĠĠ"), ("Ġ", "a")]
    old, new, eye = with_merges(merges, added=["  "]), with_merges(merges), torch.eye(8)  # as Pythia's and SmolLM2's
    rows = made(old, new, eye.clone(), method)
    assert torch.equal(rows.values, torch.stack([*eye[:4], eye[7], (eye[1] + eye[7]) / 2, eye[6]]))
    assert (rows.counts["copied"], rows.counts["combined"]) == (6, 1)
    assert torch.equal(made(old, old, eye.clone(), method).values, eye)


def test_only_what_no_text_gives_counts_as_hidden(trained_tokenizers):
    assert not find_hidden(
        Vocabulary.of(load_tokenizer(TokenizerConfig(vocab_file=str(trained_tokenizers["byte-level"]))))
    )
    pieces = Vocabulary.of(load_tokenizer(TokenizerConfig(vocab_file=str(trained_tokenizers["sentencepiece"]))))
    hidden = find_hidden(pieces)
    assert {pieces.tokens[id_].kind for id_ in hidden} == {TokenKind.FALLBACK}
    assert hidden[pieces.tokenizer.token_id("<0x65>")] == [pieces.tokenizer.token_id("e")]


def test_a_chat_models_two_end_tokens_keep_their_own_rows():
    special = ("<|endoftext|>", "<|im_end|>")
    chat, base = with_merges([], special=special, eod_token="<|im_end|>"), with_merges([], special=special)
    assert find_overlap(chat, base, match=()) == {0: 0, 1: 1}
    assert find_overlap(chat, with_merges([]), match=()) == {0: 1}


def test_the_sampling_methods_have_their_distributions():
    numbered = [f"{letter}{n}" for letter in ("a", "▁a", "я") for n in range(300)]
    old, new = vocabulary(numbered), vocabulary(["я7", *(f"{each}_" for each in numbered), *map(str, range(600))])
    centres = torch.tensor([0.0, *[10.0] * 300, *[20.0] * 300, *[30.0] * 300])
    values = centres[:, None] + torch.randn(901, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 3])

    def moments(rows):
        return pytest.approx([*rows.mean(0).tolist(), *rows.std(0).tolist()], rel=0.15, abs=0.003)

    assert moments(made(old, new, values, "random").values) == [0, 0, 0.02, 0.02]
    assert moments(made(old, new, values, "mean").values) == [20, 20, 8.2, 8.7]
    assert moments(made(old, new, values, "mean", spread=0.1).values) == [20, 20, 0.82, 0.87]
    zipf = made(old, new, values, "zipf").values
    assert torch.equal(zipf[:901], values)
    assert moments(zipf[901:]) == [0, 0, 0.02, 0.02]
    heuristic = made(old, new, values, "heuristic")
    assert torch.equal(heuristic.values[:2], values[[0, 608]])
    for group, centre in zip(heuristic.values[2:902].split(300), (10, 20, 30), strict=True):
        assert moments(group) == [centre, centre, 1, 3]


def test_sparsemax_is_the_projection_onto_the_simplex():
    torch.testing.assert_close(sparsemax(torch.tensor([0.9, 0.6, 0.1])), torch.tensor([0.65, 0.35, 0]))
    scores = torch.rand(6, 5000, generator=torch.Generator().manual_seed(0)) * torch.logspace(-5, 0.3, 6)[:, None]
    ordered = scores.double().sort(descending=True).values
    threshold = ((ordered.cumsum(1) - 1) / torch.arange(1, 5001)).amax(1, keepdim=True)
    torch.testing.assert_close(sparsemax(scores), (scores - threshold).clamp_min(0).float(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("flag", "mark"), [("token_vectors", "▁"), ("vectors", "")])
def test_focus_combines_the_shared_tokens(tmp_path, monkeypatch, flag, mark):
    monkeypatch.setattr(rows_module, "SIMILARITIES_AT_ONCE", 3)
    old, new = vocabulary(["Ġz", "Ġc", "Ġb", "Ġa"], "bytes"), vocabulary(["▁a", "▁b", "▁c", "▁x", "▁y", "▁rare"])
    vectors = {"a": [0.9, 0.19**0.5], "b": [1.2, 1.6], "c": [0.1, 0.99**0.5], "x": [5, 0], "y": [-5, 0]}
    file = write_vectors(tmp_path / "v.vec", {mark + word: each for word, each in vectors.items()})
    rows = made(old, new, torch.eye(5), "focus", **{flag: file})
    assert torch.equal(rows.values[:4], torch.eye(5)[[0, 4, 3, 2]])
    torch.testing.assert_close(rows.values[4:6], torch.tensor([[0, 0, 0, 0.35, 0.65], [0, 0, 0.75, 0.25, 0]]))
    assert (rows.unset, rows.counts["copied"], rows.counts["combined"]) == ({6}, 4, 2)


def test_focus_learns_which_tokens_are_used_alike(tmp_path):
    pairs = [("cat", "gato"), ("red", "rojo"), ("one", "uno")]
    settings = [[f"{n}{letter}" for letter in "abcd"] for n in range(3)]
    old = vocabulary([known for known, _ in pairs], "words")
    new = vocabulary([*(word for words in zip(*pairs, strict=True) for word in words), *np.ravel(settings)], "words")
    new.tokenizer.backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    texts = [" ".join([*around, word] * 40) for pair, around in zip(pairs, settings, strict=True) for word in pair]
    (text := tmp_path / "text.jsonl").write_text("".join(json.dumps({"de": each}) + "\n" for each in texts * 20))
    options = {"text": [str(text)], "jsonl_key": "de", "dimensions": 8, "epochs": 8}
    rows = made(old, new, torch.eye(4), "focus", **options)
    assert rows.values[4:7].argmax(1).tolist() == [1, 2, 3]
    assert torch.equal(rows.values, made(old, new, torch.eye(4), "focus", **options).values)
    frequent = train_vectors(new, SwapOptions("focus", **options | {"min_count": 1000, "epochs": 1})).known
    assert {word: each.shape for word, each in frequent.items()} == dict.fromkeys(np.ravel(settings), (8,))


def test_wechsel_finds_translations_that_the_dictionary_lacks(tmp_path):
    draw = np.random.default_rng(0)
    source, rotation = draw.normal(size=(30, 6)), np.linalg.qr(draw.normal(size=(6, 6)))[0]
    (dictionary := tmp_path / "d.txt").write_text("".join(f"en{n}\tde{n}\n" for n in range(15)) + "lost verloren\n")
    files = {
        "source_vectors": write_vectors(tmp_path / "en.vec", {f"en{n}": source[n] for n in range(30)}),
        "vectors": write_vectors(tmp_path / "de.vec", {f"De{n}": source[n] @ rotation for n in range(30)}),
        "dictionary": dictionary,
    }
    old, new = vocabulary([f"▁en{n}" for n in range(30)]), vocabulary([f"De{n}" for n in range(30)])
    unit = source / np.linalg.norm(source, axis=1, keepdims=True)
    cosines = unit @ unit.T
    weights = np.exp(cosines / 0.1) * (cosines >= np.sort(cosines)[:, [-10]])
    rows = made(old, new, torch.eye(31), "wechsel", **files)
    np.testing.assert_allclose(rows.values[1:, 1:], weights / weights.sum(1, keepdims=True), atol=1e-5)

    dictionary.write_text("de1 en1\n")
    with pytest.raises(UserError, match="exchange its columns"):
        made(old, new, torch.eye(31), "wechsel", **files)


def test_a_fasttext_model_gives_unseen_tokens_a_vector(tmp_path):
    from gensim.models.fasttext import FastText, save_facebook_model

    model = FastText([["haus", "maus"]] * 5, vector_size=4, bucket=50, workers=1)
    save_facebook_model(model, str(file := tmp_path / "de.bin"))
    found = by_word(vocabulary(["▁haus", "aus", "<0xC3>"]), load_vectors(file))
    assert found.ids == [1, 2]
    np.testing.assert_allclose(found.values, model.wv[["haus", "aus"]], rtol=1e-5)
    file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(UserError, match="not a whole"):
        load_vectors(file)


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (load_vectors, b"2 2\na 1 2\n", "announces 2 vectors and holds 1"),
        (load_vectors, b"a 1 2\nb 1\n", "line 2"),
        (load_vectors, b"a 1 nan\n", "line 1"),
        (load_vectors, b"\xfc 1 2\n", "line 1"),
        (load_vectors, b"\n", "no vectors"),
        (read_dictionary, b"cat Katze\ndog,Hund\n", "line 2"),
    ],
)
def test_a_broken_file_is_named(tmp_path, read, content, message):
    (tmp_path / "file.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "file.txt")
