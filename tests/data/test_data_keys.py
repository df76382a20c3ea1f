import pytest
from pydantic import ValidationError

from megatron_lite.config.data import DataConfig


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data_path": "a", "valid_data_paths": ["a"]}, "exclude each other"),
        ({"train_data_paths": ["a", "b"], "train_data_weights": [1]}, "1 entries and train_data_paths has 2"),
        ({"data_path": "a", "train_label_data_paths": ["b"]}, "1 entries and train_data_paths has 0"),
        ({"train_data_paths": ["a"], "train_data_weights": [0]}, "all 0"),
        ({"train_data_paths": []}, "is empty"),
        ({"data_impl": "lazy"}, "'infer' or 'mmap'"),
        *(({"split": split}, "up to three shares") for split in ["1,2,3,4", "0,0", "2,-1", "a", "", "1,nan", "inf"]),
    ],
)
def test_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        DataConfig(**keys)


def test_only_a_config_without_any_dataset_is_the_demo():
    assert DataConfig(split="9,1").is_demo
    assert not DataConfig(data_path="a").is_demo
    assert not DataConfig(valid_data_paths="a").is_demo
