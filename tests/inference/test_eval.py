import json

import pytest

from megatron_lite.cli import deepy
from tests.interop.models import run

TASKS = ["cloze", "choice", "rolling", "writing"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + m.content + eos_token }}{% endfor %}{{ 'a' if add_generation_prompt }}"
)


def figures(results):
    return {
        (task, key): value
        for task, each in results["results"].items()
        for key, value in each.items()
        if "," in key and "stderr" not in key
    }


@pytest.fixture(scope="module")
def harness(trained, task_folder):
    """The harness's own Hugging Face backend, on the exported model."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(str(trained / "hf"), device="cpu", dtype="float32")
    manager = TaskManager(include_path=task_folder, include_defaults=False)

    model.tokenizer.chat_template = TEMPLATE

    def evaluate(tasks, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it takes seconds
            return figures(simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options))

    return evaluate


@pytest.fixture
def ours(trained, task_folder, tmp_path, capsys):
    def evaluate(tasks, *flags, expect=0):
        arguments = ("--tasks", ",".join(tasks), "--include-path", task_folder, "--output", tmp_path / "out.json")
        printed = run(capsys, "eval", trained / "saved", *arguments, *flags, expect=expect)
        if expect:
            return printed.err
        assert all(line.startswith("|") for line in printed.out.splitlines())
        return figures(json.loads((tmp_path / "out.json").read_text()))

    return evaluate


def test_every_kind_of_request_scores_as_with_the_harness_own_back_end(ours, harness):
    expected = harness(TASKS)
    assert 0 < expected["cloze", "acc,none"] < 1 and expected["writing", "sum,none"] > 0
    assert ours(TASKS) == pytest.approx(expected, rel=1e-4)
    assert ours(TASKS, "--set", "inference_batch_tokens=40") == pytest.approx(expected, rel=1e-4)


def test_few_shot_prompts_that_overflow_the_context_and_options_for_one_task(ours, harness):
    expected = harness(["cloze"], num_fewshot=3, limit=5)
    expected |= harness(["writing"], num_fewshot=2, limit=4, gen_kwargs={"max_gen_toks": 20, "until": ["Y"]})
    options = (
        "eval_task_options={'wri*': {num_fewshot: 2, limit: 4, generation_kwargs: {max_gen_toks: 20, until: [Y],"
        " num_beams: 1, repetition_penalty: 1.0, top_k: -1, top_p: null, use_cache: true}}}"
    )
    found = ours(["cloze", "writing"], "--num-fewshot", 3, "--limit", 5, "--set", options)
    assert found == pytest.approx(expected, rel=1e-4)
    by_key = ours(["cloze"], "--set", "eval_num_fewshot=3", "--limit", 5)
    assert by_key == pytest.approx({key: value for key, value in expected.items() if "cloze" in key}, rel=1e-4)


def test_a_chat_template_is_applied_as_by_the_harness(ours, harness):
    expected = harness(TASKS, num_fewshot=1, limit=3, apply_chat_template=True, fewshot_as_multiturn=True)
    flags = ("--num-fewshot", 1, "--limit", 3)
    assert ours(TASKS, *flags, "--chat", "--chat-template", TEMPLATE) == pytest.approx(expected, rel=1e-4)
    assert ours(["cloze"], *flags)["cloze", "perplexity,none"] != pytest.approx(expected["cloze", "perplexity,none"])
    assert "has no chat template" in ours(["cloze"], "--apply-chat-template", expect=2)


def test_mistakes_are_named(ours, task_folder, tmp_path):
    assert "'close' is none of the tasks" in ours(["cloze"], "--set", "eval_task_options.close.limit=1", expect=2)
    for key, complaint in (("max_gen_toks=64", "context holds 64"), ("num_beams=4", "num_beams")):
        assert complaint in ours(["writing"], "--set", f"eval_task_options.writing.generation_kwargs.{key}", expect=2)
    assert "not a folder" in ours(["cloze"], "--include-path", tmp_path / "absent", expect=2)
    assert "cannot be written" in ours(["cloze"], "--output", tmp_path, expect=2)
    broken = (task_folder / "cloze.yaml").read_text().replace("cloze", "broken").replace("data.jsonl", "absent.jsonl")
    (tmp_path / "broken.yaml").write_text(broken)
    assert "absent.jsonl" in ours(["broken"], "--include-path", tmp_path, expect=2)


def test_eval_py_takes_globs_and_names_its_file(trained, task_folder, harness, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "none.py"))  # spares indexing its own tasks
    keys = {"load": str(trained / "saved"), "eval_include_path": str(task_folder), "eval_limit": 2}
    (tmp_path / "eval.json").write_text(json.dumps(keys))
    assert deepy.main(["eval.py", "eval.json", "--eval_results_prefix", "mine", "--eval_tasks", "c*e"]) == 0
    (file,) = tmp_path.glob("mine_eval_results_*.json")
    results = json.loads(file.read_text())
    assert figures(results) == pytest.approx(harness(["cloze", "choice"], limit=2), rel=1e-4)
    assert results["n-samples"]["cloze"] == {"original": 9, "effective": 2}
    assert deepy.main(["eval.py", "eval.json", "--eval_tasks", "clozy"]) == 2
    assert "Did you mean cloze?" in capsys.readouterr().err
