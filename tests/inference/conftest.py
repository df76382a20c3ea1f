import json
import os

import pytest
import yaml

from megatron_lite.cli import main
from tests.support import train_here

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # for the harness when it runs without us


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small Llama that has learnt the corpus's phrases, and its export."""
    folder = tmp_path_factory.mktemp("trained")
    keys = {"attention_config": None, "norm": "rmsnorm", "activation": "swiglu", "ffn_hidden_size": 64}
    keys |= {"seq_length": 64, "train_iters": 60, "train_micro_batch_size_per_gpu": 8, "gradient_clipping": 1.0}
    train_here(folder, **keys, save=folder / "saved", checkpoint_factor=30, append_eod=True)
    assert main(["export", str(folder / "saved"), str(folder / "hf"), "--no-check"]) == 0
    return folder


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    """One task for each kind of request."""
    folder = tmp_path_factory.mktemp("tasks")
    documents = [
        {"question": f"{n**3} times {n % 7}" + " is 4. Yes" * (n % 2), "answer": [" is", ". Yes."][n % 2], "n": n % 3}
        | {"text": f"{n} times 2 is {2 * n}. Yés. " * (1 + n)}
        for n in range(9)
    ]
    (folder / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in documents))
    common = {"dataset_path": "json", "test_split": "test", "fewshot_split": "test", "target_delimiter": ""}
    common |= {"dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "c")}}
    common |= {"doc_to_text": "question", "doc_to_target": "answer"}
    tasks = {
        "cloze": {"output_type": "loglikelihood"},
        "choice": {"output_type": "multiple_choice", "doc_to_choice": [" ", ".", " is"], "doc_to_target": "n"},
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
        "writing": {"output_type": "generate_until", "generation_kwargs": {"until": ["s "], "max_gen_toks": 6}},
    }
    (folder / "metrics.py").write_text(
        "def score(doc, replies):\n    return {'sum': sum((1 + n) * ord(c) for n, c in enumerate(replies[0]))}\n"
    )
    tasks["writing"]["metric_list"] = [{"metric": "sum", "aggregation": "mean", "higher_is_better": True}]
    for name, keys in tasks.items():
        function = "process_results: !function metrics.score\n" * (name == "writing")
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | keys) + function)
    return folder
