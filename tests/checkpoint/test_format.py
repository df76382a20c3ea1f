import json
import random
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import xxhash
from safetensors.numpy import load_file

from megatron_lite.checkpoint import Checkpoint, Description, NamedShard, write_checkpoint
from megatron_lite.checkpoint.manifest import StoredShard, covers_exactly_once
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data import load_tokenizer
from megatron_lite.parallel.sharding import Shard, Sharding
from megatron_lite.utils.errors import CheckpointError
from tests.checkpoint import toy

SAMPLES = Path(__file__).parent / "samples"


def random_tiling(shape, rng, offset=None):
    offset = offset or (0,) * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not axes or rng.random() < 0.25:
        return [(offset, shape)]
    axis = rng.choice(axes)
    cut = rng.randrange(1, shape[axis])

    def changed(sizes, value):
        return (*sizes[:axis], value, *sizes[axis + 1 :])

    before = random_tiling(changed(shape, cut), rng, offset)
    return before + random_tiling(changed(shape, shape[axis] - cut), rng, changed(offset, offset[axis] + cut))


def window(tensor, offset, shape):
    return tensor[tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))]


@pytest.mark.parametrize("seed", range(5))
def test_any_split_reads_back_into_any_other(tmp_path, seed):
    rng = random.Random(seed)
    shapes = [(), (7,), (5, 6), (4, 1, 3), (2, 3, 4, 2)]
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    tensors = {f"t{len(shape)}": torch.randn(shape).to(rng.choice(dtypes)) for shape in shapes}
    pieces = [
        NamedShard(name, "weight", tuple(tensor.shape), Shard(offset, window(tensor, offset, shape)))
        for name, tensor in tensors.items()
        for offset, shape in random_tiling(tuple(tensor.shape), rng)
    ]
    rng.shuffle(pieces)
    write_checkpoint(tmp_path, 3, pieces, toy.description(), file_bytes=100)

    checkpoint = Checkpoint.open(tmp_path)
    for name, tensor in tensors.items():
        torch.testing.assert_close(checkpoint.read(name), tensor, rtol=0, atol=0)
        target = torch.full(tensor.shape, torch.nan, dtype=torch.float64, requires_grad=True)
        for offset, shape in random_tiling(tuple(tensor.shape), rng):
            checkpoint.read_into(name, "weight", Shard(offset, window(target, offset, shape)))
        assert torch.equal(target, tensor.double())


def test_fused_padded_projection_is_read_by_flat_partitions_of_tensor_parallel_ranks(tmp_path):
    logical = torch.arange(1.0, 25.0).view(8, 3)
    write_checkpoint(tmp_path, 0, [toy.whole("qkv", logical)], toy.description())
    checkpoint, sharding = Checkpoint.open(tmp_path), Sharding((8, 3), axis=0, parts=(5, 3))
    local = torch.zeros(15)
    for start, end in ((0, 4), (4, 15)):
        for block in sharding.shards(local[start:end], rank=1, ranks=2, start=start):
            checkpoint.read_into("qkv", "weight", block)
    padding = torch.zeros(3)
    assert torch.equal(local.view(5, 3), torch.stack([logical[3], logical[4], padding, logical[7], padding]))


def test_files_are_read_without_this_package(tmp_path):
    """The recipe in docs/checkpoints.md."""
    tensor = torch.randn(4, 6)
    halves = [NamedShard("w", "weight", (4, 6), Shard((0, start), tensor[:, start : start + 3])) for start in (0, 3)]
    folder = write_checkpoint(tmp_path, 1, halves, toy.description())

    content = (folder / "manifest.json").read_bytes()
    manifest = json.loads(content)
    assert manifest["checksum"] == xxhash.xxh3_128_hexdigest(content.split(b"\n", 1)[1])
    for name, file in manifest["files"].items():
        assert file["checksum"] == xxhash.xxh3_128_hexdigest((folder / name).read_bytes())
    entry = manifest["tensors"]["w"]
    whole = np.empty(entry["shape"], np.float32)
    for file, offset, shape in entry["pieces"]["weight"]:
        window(whole, offset, shape)[...] = load_file(folder / file)[f"weight/w@{','.join(map(str, offset))}"]
    assert np.array_equal(whole, tensor.numpy())
    assert toy.names_in(tmp_path) == toy.saved(1)
    assert (tmp_path / "latest").read_text() == "global_step1"


def test_cover_check_agrees_with_counting_every_element():
    rng, verdicts = random.Random(0), []
    for _ in range(400):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
        tiles = random_tiling(shape, rng)
        if rng.random() < 0.7:  # moving a tile keeps the total size right
            _, size = tiles.pop(rng.randrange(len(tiles)))
            tiles += [(tuple(rng.randrange(length) for length in shape), size)] * rng.choice([0, 1, 1, 1, 2])
        counts = np.zeros([2 * length for length in shape], int)
        for offset, size in tiles:
            window(counts, offset, size)[...] += 1
        window(counts, (0,) * len(shape), shape)[...] -= 1
        verdicts.append(not counts.any())
        assert covers_exactly_once(shape, [StoredShard("f", *tile) for tile in tiles]) == verdicts[-1]
    assert 100 < sum(verdicts) < 300


@pytest.mark.parametrize("blocks", [[((0,), 3)], [((0,), 3), ((2,), 1)], [((0,), 4), ((0,), 4)], [((1,), 4)]])
def test_pieces_that_do_not_tile_leave_nothing_behind(tmp_path, blocks):
    pieces = [NamedShard("w", "weight", (4,), Shard(offset, torch.ones(size))) for offset, size in blocks]
    with pytest.raises(CheckpointError, match="do not cover"):
        write_checkpoint(tmp_path, 1, pieces, toy.description())
    assert toy.names_in(tmp_path) == []


def test_writer_refuses_non_finite_weights_and_an_occupied_folder(tmp_path):
    with pytest.raises(CheckpointError, match=r"head \(weight\) holds a NaN"):
        write_checkpoint(tmp_path, 0, [toy.whole("head", torch.tensor([1, torch.nan]))], toy.description())
    write_checkpoint(tmp_path, 0, toy.shards(0), toy.description())
    with pytest.raises(CheckpointError, match="already holds a checkpoint"):
        write_checkpoint(tmp_path, 0, toy.shards(0, "b"), toy.description("b"))
    toy.assert_holds(Checkpoint.open(tmp_path), 0)


def test_writer_holds_about_one_shard(tmp_path):
    made, most_alive = [], 0

    def pieces():
        nonlocal most_alive
        for number in range(40):
            tensor = torch.full((256,), float(number))
            made.append(weakref.ref(tensor))
            most_alive = max(most_alive, sum(reference() is not None for reference in made))
            yield toy.whole(f"t{number}", tensor)

    folder = write_checkpoint(tmp_path, 0, pieces(), toy.description(), file_bytes=4096)
    assert most_alive == 5
    assert len(list(folder.glob("*.safetensors"))) == 10
    assert Checkpoint.open(folder).read("t39")[0] == 39


def test_description_is_kept_exactly(tmp_path):
    texts = {"../a/model.yml": "a: 1\r\n", "/b/model.yml": "# 模型\n", "--set": "lr=3e-4"}
    state = {"run_id": "a", "consumed": 2**70, "scale": 0.1 + 0.2, "best": float("inf")}
    write_checkpoint(tmp_path / "out", 2, toy.shards(2), Description({"z": 1, "a": [None]}, texts, None, state))
    checkpoint = Checkpoint.open(tmp_path / "out" / "global_step2")
    assert (checkpoint.config, checkpoint.config_files, checkpoint.state) == ({"z": 1, "a": [None]}, texts, state)
    assert (checkpoint.shapes, checkpoint.kinds, checkpoint.load_tokenizer()) == (toy.SHAPES, set(toy.KINDS), None)
    assert toy.names_in(tmp_path) == ["out"]


def test_tokenizer_travels_with_the_checkpoint(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<|endoftext|>": 0, "b": 1, "a": 2}, "<|endoftext|>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(original := tmp_path / "words.json"))
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=str(original)))
    written = write_checkpoint(tmp_path / "out", 0, toy.shards(0), toy.description()._replace(tokenizer=tokenizer))
    original.unlink()
    moved = written.rename(tmp_path / "moved")
    assert list(Checkpoint.open(moved).load_tokenizer().encode("a b a")) == [2, 1, 2]

    [file] = (moved / "tokenizer").iterdir()
    file.write_text(file.read_text().replace('"a"', '"c"'))
    with pytest.raises(CheckpointError, match=f"tokenizer/{file.name} does not match its checksum"):
        Checkpoint.open(moved).load_tokenizer()


def test_asking_for_what_is_not_there(tmp_path):
    with pytest.raises(CheckpointError, match="there is no checkpoint in"):
        Checkpoint.open(tmp_path)
    write_checkpoint(tmp_path, 2, toy.shards(2), toy.description())
    with pytest.raises(CheckpointError, match="Steps saved beside it: 2"):
        Checkpoint.open(tmp_path / "global_step3")
    with pytest.raises(CheckpointError, match="cannot be read as a folder"):
        Checkpoint.open(tmp_path / "latest")
    checkpoint = Checkpoint.open(tmp_path)
    with pytest.raises(CheckpointError, match="holds no exp_avg_sq for norm"):
        checkpoint.read("norm", "exp_avg_sq")
    with pytest.raises(CheckpointError, match=r"norm has shape \[4\]"):
        checkpoint.read_into("norm", "weight", Shard((2,), torch.zeros(3)))


def test_stored_sample_of_version_1():
    checkpoint = Checkpoint.open(SAMPLES / "format-1")
    checkpoint.verify()
    assert checkpoint.step == 7
    assert checkpoint.read("matrix").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert checkpoint.read("matrix", "exp_avg").tolist() == [[0, -0.5, -1], [-1.5, -2, -2.5]]
    assert checkpoint.read("matrix", "exp_avg").dtype == torch.bfloat16
    assert (checkpoint.config, checkpoint.state) == ({"hidden_size": 4}, {"run_id": "a"})
    assert checkpoint.config_files == {"model.yml": "hidden_size: 4\n"}


def test_manifest_is_read_without_torch():
    program = (
        "import sys; from megatron_lite.checkpoint import peek_start;"
        "from megatron_lite.config.checkpoint import CheckpointConfig;"
        "print(peek_start(CheckpointConfig(load=sys.argv[1])).checkpoint.step, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, SAMPLES / "format-1"]
    assert subprocess.check_output(command, cwd=SAMPLES.parents[2], text=True) == "7 False\n"
