#!/usr/bin/env bash
# A Ray cluster and one run inside a Slurm allocation.
#     sbatch examples/clusters/slurm.sh --config-dir examples --config-name gsm8k_8gpu run.dir=/shared/runs/gsm8k
# Activate the project's environment first. Fifteen minutes before its time limit the job saves and requeues
# itself, and a requeued job resumes from its last checkpoint.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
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

rlhf train "$@" cluster.address="$head:6379" cluster.device=cuda cluster.wait_s=300 \
    cluster.workers=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) &
controller=$!

# On SIGTERM the controller saves and exits with 143. Only the time limit's warning may lead to a requeue:
# scancel sends SIGTERM too, and after a preemption Slurm requeues the job itself.
out_of_time=false
trap 'out_of_time=true; kill -TERM $controller || true' USR1
trap : TERM # Slurm sends it to the controller as well, and a second one would cut the save short
while kill -0 $controller 2>/dev/null; do
    wait $controller || true # a trapped signal ends the wait early
done
status=0
wait $controller || status=$?
if $out_of_time && ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
