#!/usr/bin/env bash
# A Ray cluster and one run inside a Slurm allocation. It has not been run.
#     sbatch examples/clusters/slurm.sh --config-dir examples --config-name gsm8k_8gpu run.dir=/shared/runs/gsm8k
# Activate the project's environment first. A job that is requeued resumes from its last checkpoint.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:TERM@900
set -euo pipefail

# Whoever can reach Ray's ports can run code there, unless it asks for a token.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# Slurm runs this script on the first node.
head=$SLURMD_NODENAME
ray start --head --port=6379 --include-dashboard=false
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes=$others --ntasks=$others --exclude="$head" ray start --address="$head:6379" --block &
fi

# With exec, the signal 15 minutes before the time limit reaches the controller, which saves and exits.
exec rlhf train "$@" cluster.address="$head:6379" cluster.device=cuda cluster.wait_s=300 \
    cluster.workers=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))
