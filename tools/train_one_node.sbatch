#!/bin/bash
# Train on one node, with a rank for each GPU. Submit it from a clone, or wherever megatron-lite is installed:
#
#   sbatch --partition=PARTITION --gpus-per-node=8 --time=24:00:00 tools/train_one_node.sbatch CONFIG...
#
# Unless the config sets `save`, both `save` and `load` are $SAVE, by default checkpoints/<first config's name>.
# Five minutes before the time limit the job saves and requeues itself. Submitting it again also resumes it.
# For a time limit of a few minutes, shorten that warning: sbatch --signal=B:USR1@60 ...
#
#SBATCH --job-name=megatron-lite
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -euo pipefail

if [[ ${1:--} == -* ]]; then
    echo "error: give a config as the first argument, and options after it" >&2
    exit 2
fi
first_config=$(basename "$1")
[[ -z ${PYTHON:-} && -x .venv/bin/python ]] && PYTHON=$PWD/.venv/bin/python

# exec, so that SLURM's warning reaches the launcher and not this shell.
exec "${PYTHON:-python}" -m megatron_lite train "$@" --default-save "${SAVE:-checkpoints/${first_config%.y*ml}}"
