"""How plugins are found, what is said when that fails, and what a checkpoint knows of them."""

import json
import os
import re
import shutil
import sys
import zipfile

import pytest
import torch

import megatron_lite as ml
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.manifest import MANIFEST
from megatron_lite.cli import VERBS, deepy, main
from megatron_lite.config.args import setting_keys
from megatron_lite.plugins import loading
from megatron_lite.plugins.registry import registered, unregister_after
from megatron_lite.utils.notices import forget_notices, notices_so_far
from tests.interop.models import run
from tests.support import ROOT, command, python, series, train_here, write_config

POOLING = re.search(r"```python\n(# pooling.py.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]
KEYS = """import megatron_lite as ml
class Keys(ml.ConfigSection):
    own_size: int = 1
ml.register_config(Keys)
"""
POOLED = {"attention_config": ["pooling", "global"], "pooling_window": 3, "train_iters": 2}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "pooling.py").write_text(POOLING)
    (tmp_path / "own_keys.py").write_text(KEYS)
    return tmp_path


def as_in_a_new_process():
    unregister_after(0)
    while loading.PLUGINS:
        del sys.modules[loading.PLUGINS.pop().module]


def with_stored_keys(folder, **keys):
    checkpoint = Checkpoint.open(folder)
    manifest = checkpoint.manifest.model_copy(update={"config": checkpoint.config | keys})
    (checkpoint.path / MANIFEST).write_bytes(manifest.to_bytes())


def test_every_command_has_the_option(capsys):
    for program, words in [*((main, [verb]) for verb in VERBS), (deepy.main, [])]:
        with pytest.raises(SystemExit):
            program([*words, "--help"])
        assert "--plugin FILE_OR_MODULE" in capsys.readouterr().out


@pytest.mark.parametrize(
    "source", ["own_keys.py", "own_keys", "odd dir/json.py", "odd dir/a-b.v2.py", "odd dir/package"]
)
def test_a_file_a_module_or_a_package_is_loaded_once(here, source, monkeypatch):
    (here / "odd dir/package").mkdir(parents=True)
    for name in ("json.py", "a-b.v2.py", "package/__init__.py"):
        (here / "odd dir" / name).write_text("import beside_it\r\n" + KEYS, encoding="utf-8-sig")
    (here / "odd dir/beside_it.py").touch()
    loading.load_plugins([source, "./own_keys.py" if source == "own_keys" else source])
    assert ml.load_config("demo", {"own-size": "2"}).resolved()["own_size"] == 2
    assert len(notices_so_far()) == 1 and "given twice" in notices_so_far()[0]
    assert sys.modules["json"] is json
    sys.modules.pop("beside_it", None)


@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        ("gone.py", None, r"there is no Python file .*/gone.py"),
        ("gone.layers", None, "there is no such module"),
        ("my-layers", None, "neither a .py file nor a module"),
        ("bad.py", "x = (\n", r"bad.py, line 1: SyntaxError"),
        (
            "bad",
            "\nimport not_installed_here",
            "bad.py, line 2: ModuleNotFoundError: No module named 'not_installed_here'",
        ),
        ("bad.py", "import json\ndef f():\n  json.loads('')\nf()", "bad.py, line 3: JSONDecodeError"),
        ("bad.py", "raise SystemExit(0)", "bad.py, line 1: SystemExit"),
        ("bad.py", POOLING, r"bad.py, line \d+: .*'pooling' is registered already, by pooling"),
        ("bad.py", POOLING.replace('"pooling"', '"mamba"'), "'mamba' is built in"),
        ("bad.py", KEYS.replace("own_size", "seed"), "the key seed, which exists already"),
        ("bad.py", KEYS + "ml.register_mixer('x', int)", "needs a subclass of megatron_lite.Sublayer"),
        ("bad.py", KEYS + "ml.register_schedule('cosine', max)", "'cosine' is built in"),
    ],
    ids=range(12),
)
def test_a_plugin_that_fails_gives_one_message_and_leaves_nothing(here, capsys, source, code, message):
    if code is not None:
        (here / "bad.py").write_text(code)
    (line,) = run(capsys, "plan", "demo", "--plugin", "pooling.py", "--plugin", source, expect=2).err.splitlines()
    assert line.startswith(f"error: --plugin {source}: ") and re.search(message, line)
    assert "own_size" not in setting_keys() and "bad" not in sys.modules


@pytest.mark.parametrize(("ending", "found"), [(")", r"\[1, 3, 32\]"), (".flatten(0, 1)), None", "a tuple")])
def test_a_layer_that_returns_something_else_is_named(here, ending, found):
    (here / "pooling.py").write_text(POOLING.replace(".flatten(0, 1))", ending))
    ml.load_plugin("pooling.py")
    with pytest.raises(ml.UserError, match=rf"'pooling' returns {found}.*which here is \[3, 32\]"):
        ml.build_model(ml.load_config(write_config(here, **POOLED)))(torch.ones(1, 3, dtype=torch.long))


def test_a_config_loads_no_code_and_its_unknown_names_mention_the_option(here):
    for keys in ({"attention_config": "pooling"}, {"pooling_window": 2}, {"lr_decay_style": "pooling"}):
        with pytest.raises(ml.UserError, match="add --plugin"):
            ml.load_config("demo", keys)
    assert "pooling" not in sys.modules


def test_a_checkpoint_names_the_plugin_that_its_model_needs_and_loads_none(here, capsys):
    loading.load_plugins(["pooling", "own_keys.py"])
    train_here(here, **POOLED, save="saved", own_size=5)
    train_here(here, "plain", train_iters=1, save="plain-saved", pooling_window=9)
    as_in_a_new_process()

    needs = "saved/global_step2 needs the mixer 'pooling': add --plugin pooling "
    for verb in (["generate", "saved"], ["export", "saved", "out"]):
        assert needs in run(capsys, *verb, expect=2).err
    with pytest.raises(ml.UserError, match=needs):
        train_here(here, "tuned", load="saved", finetune=True)
    assert "pooling" not in sys.modules
    ml.load_model("plain-saved")
    run(capsys, "generate", "saved", "--max-tokens", 1, "--plugin", "pooling.py")  # the other's keys do not matter

    as_in_a_new_process()
    (here / "pooling.py").write_text(POOLING.replace("pooling_window", "pooling_size"))
    refusal = run(capsys, "generate", "saved", "--plugin", "pooling.py", expect=2).err
    assert "may change its model: pooling_window. Use the version of the mixer 'pooling'" in refusal


def test_a_resume_points_out_changed_code_and_keys(here):
    def resume(steps, **keys):
        as_in_a_new_process()
        loading.load_plugins(["pooling.py", "own_keys.py"])
        train_here(here, **POOLED | {"train_iters": steps} | keys, save="saved", load="saved", lr_decay_iters=9)
        return [each for each in notices_so_far() if "plugin" in each.replace(str(here), "")]

    assert resume(1) == resume(2) == []
    (here / "pooling.py").write_text(POOLING.replace("mean(-1)", "sum(-1)"))
    code, keys = resume(3, own_size=2)
    assert f"the code of the plugin {here}/pooling.py has changed" in code
    assert "own_size was 1 and is now 2" in keys

    as_in_a_new_process()
    (here / "pooling.py").write_text(
        POOLING.replace("    pooling_window:", "    pooling_scale: int = 2\n    pooling_window:")
    )
    ml.load_plugin("pooling.py")
    ml.load_model("saved")
    code, keys = notices_so_far()[-2:]
    assert "pooling.py has changed" in code and keys.endswith("may change its result: pooling_scale")
    forget_notices()
    resume(4, pooling_scale=1)
    assert keys in notices_so_far()
    with pytest.raises(ml.UserError, match="pooling_scale was 1 and is now 2"):
        resume(5)


def test_keys_of_a_later_release_are_refused_by_name(here, capsys):
    train_here(here, train_iters=1, save="saved")
    with_stored_keys("saved", later_feature=None)
    ml.load_model("saved")
    with_stored_keys("saved", later_softcap=30.0)
    assert "may change its model: later_softcap. Upgrade" in run(capsys, "generate", "saved", expect=2).err
    with pytest.raises(ml.UserError, match="later_softcap"):
        train_here(here, train_iters=2, save="saved", load="saved")


def test_no_key_that_the_first_release_stored_is_unknown():
    manifests = list((ROOT / "tests/released").rglob(MANIFEST))
    assert {key for each in manifests for key in json.loads(each.read_text())["config"]} - setting_keys() == set()
    assert manifests


@pytest.mark.slow
def test_an_installed_package_needs_no_option(here):
    wheel, info = here / "my_layers-1.0-py3-none-any.whl", "my_layers-1.0.dist-info"
    files = {
        "my_layers/__init__.py": POOLING,
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: my-layers\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[megatron_lite.plugins]\npooling = my_layers\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    python("-m", "pip", "install", "--no-index", "--disable-pip-version-check", "--target", "site", wheel)
    installed = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(here / "site")])}
    command("train", write_config(here, **POOLED, save="saved"), env=installed)
    with pytest.raises(ml.UserError, match="needs the mixer 'pooling': install the package my-layers"):
        ml.load_model("saved")
    assert registered("mixer") == []

    (here / "site/my_layers/__init__.py").write_text("1 / 0")
    shutil.rmtree(here / "site/my_layers/__pycache__", ignore_errors=True)
    refusal = command("plan", "demo", env=installed, expect=2).stderr
    assert "line 1: ZeroDivisionError" in refusal and "pip uninstall my-layers" in refusal


@pytest.mark.slow
@pytest.mark.wide
def test_train_hands_a_module_on_to_its_ranks(here):
    (here / "code").mkdir()
    (here / "pooling.py").rename(here / "code/pooling.py")
    sys.path.insert(0, str(here / "code"))
    import pooling  # noqa: F401

    config = ml.load_config(write_config(here, "split", **POOLED))
    with pytest.raises(ml.UserError, match=r"would not have the mixer 'pooling'.*load_plugin"):
        ml.train(config, nproc=2)
    ml.load_plugin("pooling")
    ml.train(config, nproc=2)
    assert series(here / "split") == pytest.approx(series(train_here(here, **POOLED)), rel=1e-5)
