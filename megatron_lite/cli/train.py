"""Train a model, on this machine or on a cluster.

The ranks run on this machine (one per GPU, else one), in the SLURM job that this command is part of, or on the hosts
of a hostfile. Started by srun, torchrun or mpirun, the command becomes one rank.
"""

import argparse
from collections.abc import Callable

from megatron_lite.cli.options import add_config_arguments, config_from, world_size
from megatron_lite.config import NeoXArgs

_TRAIN = "megatron_lite.planning.warning:train"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--nproc", type=world_size, metavar="N", help="run N ranks on this machine")
    parser.add_argument(
        "--prepare-only", action="store_true", help="build the data caches for such a job, and do not train"
    )
    parser.add_argument(
        "--default-save", metavar="DIR", help="if the config sets no save folder, save to DIR and resume from it"
    )
    # DeepSpeed's launcher and torch.distributed.launch pass this, and also set $LOCAL_RANK.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    return start(arguments, lambda: config_from(arguments))


def start(arguments: argparse.Namespace, read_config: Callable[[], NeoXArgs]) -> int:
    from megatron_lite.launch import launch, prepare_job
    from megatron_lite.launch.identity import given_identity

    def load_config() -> NeoXArgs:
        args, folder = read_config(), arguments.default_save
        if folder is None or args.checkpoint.save is not None:
            return args
        return args.with_keys(save=folder, load=args.checkpoint.load or folder)

    if arguments.prepare_only:
        args = load_config()
        ranks = prepare_job(args, arguments.nproc)

        from megatron_lite.training import prepare  # loads torch, which must see the job's `env`

        prepare(args, ranks)
        return 0
    identity = given_identity() if arguments.nproc is None else None
    if identity is not None and identity.world_size > 1:  # the ranks report a mistake in the config once
        return launch(load_config, None, _TRAIN)
    if (args := load_config()).coordinates.coord_check:
        from megatron_lite.verification.coordinates import check_coordinates

        return 0 if check_coordinates(args, arguments.nproc) else 1
    return launch(lambda: args, arguments.nproc, _TRAIN)
