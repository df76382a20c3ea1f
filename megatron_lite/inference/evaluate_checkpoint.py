"""The program that evaluates one checkpoint for a training run, and then deletes its private copy."""

import json
import shutil
import sys
from pathlib import Path

from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.inference.loading import load
from megatron_lite.inference.requests import Server
from megatron_lite.inference.tasks import Tasks, describe, write_results
from megatron_lite.plugins.loading import load_from_parent
from megatron_lite.utils.errors import UserError

_ORDER = "evaluation.json"


def write_order(folder: Path, args: NeoXArgs, output: Path) -> None:
    """`folder` is a private copy of a checkpoint."""
    keys = args.evaluation.model_dump(mode="json", exclude={"eval_sbatch_options"})  # those may hold a secret
    if keys["eval_launcher"] == "process":  # beside a rank, it must not compete for the GPU's memory
        keys["device"] = "cpu"
    else:
        keys |= args.precision.model_dump(include={"allow_tf32", "force_precision"})
        keys |= {"precision": args.precision.format, "kernel_backends": args.kernels.kernel_backends}
    (folder / _ORDER).write_text(json.dumps({"keys": keys, "output": str(output.resolve())}))


def main(folder: Path, plugins: list[list[str]]) -> int:
    order = json.loads((folder / _ORDER).read_bytes())
    try:
        load_from_parent(plugins)
        args = load_config([], order["keys"] | {"load": folder})
        tasks = Tasks(args.evaluation)
        checkpoint, predictor, codec = load(args)
        results = tasks.run(Server(predictor, codec), checkpoint.step)
        write_results(results, Path(order["output"]))
        print(describe(results))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), json.loads(sys.argv[2])))
