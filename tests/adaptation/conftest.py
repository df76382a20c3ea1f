import json
import random

import pytest

from megatron_lite.cli import main

WORDS = "der die das Hund Katze Maus läuft schläft frisst über unter dem großen kleinen Tisch Baum heute nie 12 345"


@pytest.fixture(scope="session")
def run():
    """The command line, in this process."""

    def run(*words, expect=0):
        assert main([str(word) for word in words]) == expect

    return run


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    draw, path = random.Random(0), tmp_path_factory.mktemp("german") / "text.jsonl"
    texts = (" ".join(draw.choices(WORDS.split(), k=draw.randint(3, 12))) + "." for _ in range(400))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def trained_tokenizers(corpus, run):
    folders = {kind: corpus.parent / kind for kind in ("byte-level", "sentencepiece")}
    for kind, folder in folders.items():
        run("train-tokenizer", folder, "--input", corpus, "--type", kind, "--vocab-size", 320)
    return folders


@pytest.fixture(scope="session")
def mistral(corpus, trained_tokenizers, run):
    """A tiny model of transformers with the byte-level tokenizer, imported."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=328, num_hidden_layers=2, rms_norm_eps=1e-5, initializer_range=0.1, **sizes
    )
    theirs, ours = corpus.parent / "mistral-hf", corpus.parent / "mistral"
    transformers.MistralForCausalLM(config).save_pretrained(theirs)
    run("import", theirs, ours, "--tokenizer", trained_tokenizers["byte-level"], "--no-check")
    return ours
