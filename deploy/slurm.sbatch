#!/bin/bash
# The arguments go to failslow-run. Submit from a folder that all nodes share:
#   sbatch --nodes=4 --gpus-per-node=8 --time=24:00:00 deploy/slurm.sbatch --tp 8 --pp 2
#SBATCH --job-name=failslow
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
# The warning must come earlier than --grace (120 s) before the time limit.
#SBATCH --signal=B:USR1@300
set -u

readonly REQUEUE=75 WARNED=138 TERMINATED=143
pid_file=$(mktemp)
trap 'rm -f "$pid_file"' EXIT

# One supervisor stops the whole job. Slurm would signal every process, data loaders included.
# shellcheck disable=SC2317
pass_warning_on() {
    kill -USR1 "$(<"$pid_file")" 2>/dev/null || kill -USR1 "$step"
}

excluded_nodes() {
    local logdir node
    logdir=$(failslow-run --dry-run "$@" | sed -n 's/^logdir: //p')
    squeue --noheader --jobs "$SLURM_JOB_ID" --format %x | grep -v '^(null)$'
    # The file holds host names, which may carry a domain that Slurm's node names lack.
    for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
        cut -d. -f1 "$logdir/latest/exclude_nodes.txt" | grep -qxF "${node%%.*}" && echo "$node"
    done
}

# Other users may be able to log in to these nodes, so even a one-node job needs the password.
if ! failslow-run --dry-run "$@" 2>/dev/null | grep -qx '  no_redis_auth: true'; then
    set -- --redis-auth "$@"
fi

# shellcheck disable=SC2016
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=0 --wait=0 \
    --no-kill bash -c '[ "$SLURMD_NODENAME" = "$1" ] && [ -f "$2" ] && echo $$ >"$2"
    exec failslow-run "${@:3}"' failslow "$SLURMD_NODENAME" "$pid_file" "$@" &
step=$!
trap pass_warning_on USR1
# Slurm sends SIGTERM to the supervisors itself. This shell only has to outlive their save.
trap '' TERM
while kill -0 "$step" 2>/dev/null; do
    wait "$step"
done
wait "$step"
code=$?

# A job that was cancelled, or that Slurm is already requeueing, is no longer RUNNING.
state=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)
if [[ $state == RUNNING ]] && ((code == REQUEUE || code == WARNED || code == TERMINATED)); then
    excluded=
    if ((code == REQUEUE)); then
        excluded=$(excluded_nodes "$@" | grep . | paste -sd,)
    fi
    echo "failslow-run exited with $code: requeueing${excluded:+ without $excluded}"
    scontrol requeue "$SLURM_JOB_ID"
    # Slurm lets the list change only once the job is pending again.
    if [[ $excluded ]]; then
        scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$excluded"
    fi
fi
exit "$code"
