"""What release b3719cf documented still works: its Python examples, config keys, flags and metric names."""

import pytest
import torch

import megatron_lite as ml
from tests.released import probes
from tests.support import write_config


@pytest.mark.slow
def test_the_examples_of_its_python_api_run(release_folder):
    write_config(release_folder, "my-run", train_iters=2)
    names = {}
    exec("\n".join(probes.code_blocks("python-api.md")), names)
    text = torch.tensor([names["tokenizer"].encode("def ")])
    for _ in range(8):
        text = torch.cat([text, names["model"](text)[:, -1:].argmax(-1)], dim=1)
    assert names["tokens"].item() == text[0, -1]
    assert "blocks.0.gate.weight" in ml.load_model("shifted").state_dict()


def test_the_rest_of_its_python_api_works(release_folder):
    assert issubclass(ml.UserError, Exception) and issubclass(ml.TrainingError, Exception)
    run = probes.stored("llama.json")
    config = ml.load_config(paths=[], overrides=run["keys"])
    assert config.with_keys(seed=7).resolved()["seed"] == 7 != config.resolved()["seed"]
    model = ml.build_model(config=config, device="cpu", dtype=torch.float32)
    assert model.training and not ml.load_model(checkpoint="llama", device="cpu", dtype=torch.float32).training
    for name, initial in run["initial"].items():
        assert probes.summary(model.state_dict()[name]) == pytest.approx(initial["values"], abs=1e-5)
    tokenizer = ml.load_tokenizer(checkpoint="llama")
    assert (tokenizer.decode(tokenizer.encode("é1")), tokenizer.eod_id, tokenizer.vocab_size) == ("é1", 0, 512)
    tokens, documents = torch.tensor([[5, 6, 7, 8]]), torch.tensor([[0, 0, 1, 1]], dtype=torch.int32)
    torch.testing.assert_close(model(tokens, documents)[:, 2:], model(tokens[:, 2:]))


def test_its_config_keys_are_accepted_and_keep_their_defaults():
    rows = probes.stored("keys.json")
    base = rows.pop("base")
    for overrides in rows.values():
        ml.load_config([], base | overrides)
    resolved, defaults = ml.load_config([], base).resolved(), probes.stored("defaults.json")
    assert known_part(resolved, defaults) == defaults


def known_part(value, old):
    """`value` without the keys that were added since `old`."""
    return {key: known_part(value[key], old[key]) for key in old} if isinstance(old, dict) else value


@pytest.mark.parametrize("program", probes.stored("flags.json"))
def test_its_flags_are_accepted(program):
    flags = probes.flags_of(program)
    for flag, old in probes.stored("flags.json")[program].items():
        assert flags[flag]["nargs"] == old["nargs"] or (flags[flag]["nargs"], old["nargs"]) == ("+", None), flag
        assert not flags[flag]["choices"] or set(flags[flag]["choices"]) >= set(old["choices"]), flag


def test_its_metrics_are_written(release_folder):
    run = probes.stored("metrics.json")
    assert set(probes.metric_names(probes.train(run["keys"]))) >= set(run["names"])
