#!/bin/bash
# The arguments go to failslow-run. Submit from a folder that all nodes share:
#   sbatch --nodes=4 --gpus-per-node=8 --time=24:00:00 deploy/slurm.sbatch --tp 8 --pp 2
# For a container, begin them with --container-image IMAGE and, if needed, --container-mounts
# FROM:TO,... Pyxis runs the image, or Apptainer if it is a .sif file.
#SBATCH --job-name=failslow
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# --exclusive gives all of a node's cores, but only the memory that is asked for.
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
# The warning must come earlier than --grace (120 s) before the time limit.
#SBATCH --signal=B:USR1@300
set -u

# This shell and srun would show the URL in `ps` for as long as the job runs.
for ((i = 1; i <= $#; i++)); do
    case ${!i} in
    -- | -m | --module | *.py) break ;;
    --webhook=*) FAILSLOW_WEBHOOK=${!i#*=} exec "$BASH" "$0" "${@:1:i-1}" "${@:i+1}" ;;
    --webhook) FAILSLOW_WEBHOOK=${*:i+1:1} exec "$BASH" "$0" "${@:1:i-1}" "${@:i+2}" ;;
    esac
done

readonly REQUEUE=75 WARNED=138 TERMINATED=143

image=
mounts=$PWD:$PWD
while [[ ${1-} == --container-* ]]; do
    [[ $1 == *=* ]] && set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1=${2-} in
    --container-image=[!-]*) image=$2 ;;
    --container-mounts=[!-]*) mounts+=,$2 ;;
    *)
        echo "Cannot use $1. Give --container-image IMAGE and --container-mounts FROM:TO,..." >&2
        exit 2
        ;;
    esac
    shift 2
done

# These end srun's own options, and lead into the container if there is one.
on_each_node=(--ntasks-per-node=1)
if [[ $image ]]; then
    pid_file=$(mktemp -p "$PWD" .failslow-pid.XXXXXX)
    if [[ -z ${FAILSLOW_REDIS_PASSWORD-} ]]; then
        # The nodes share Redis's password through this folder, and a container has its own home.
        export XDG_CONFIG_HOME=${XDG_CONFIG_HOME:-$HOME/.config}
        (umask 077 && mkdir -p "$XDG_CONFIG_HOME/failslow")
        mounts+=,$XDG_CONFIG_HOME/failslow:$XDG_CONFIG_HOME/failslow
    fi
    if [[ $image == *.sif ]]; then
        on_each_node+=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$image")
    else
        on_each_node+=("--container-image=$image" "--container-name=failslow-$SLURM_JOB_ID")
        on_each_node+=("--container-mounts=$mounts" "--container-workdir=$PWD")
    fi
elif [[ $mounts != "$PWD:$PWD" ]]; then
    echo "--container-mounts needs a container. Give --container-image IMAGE too." >&2
    exit 2
else
    pid_file=$(mktemp)
fi
trap 'rm -f "$pid_file"' EXIT

# A container may be the only place that has failslow-run, and its paths.
where_the_job_runs() {
    if [[ $image ]]; then srun --input=none "${on_each_node[@]}" "$@"; else "$@"; fi
}

# One supervisor stops the whole job. Slurm would signal every process, data loaders included.
# shellcheck disable=SC2317
pass_warning_on() {
    kill -USR1 "$(<"$pid_file")" 2>/dev/null || kill -USR1 "$step"
}

excluded_nodes() {
    local logdir slow node
    logdir=$(sed -n '/^logdir: /{s///p;q}' <<<"$preview")
    slow=$(where_the_job_runs cat "$logdir/latest/exclude_nodes.txt")
    squeue --noheader --jobs "$SLURM_JOB_ID" --format %x | grep -v '^(null)$'
    # The file holds host names, which may carry a domain that Slurm's node names lack.
    for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
        cut -d. -f1 <<<"$slow" | grep -qxF "${node%%.*}" && echo "$node"
    done
}

preview=$(where_the_job_runs failslow-run --dry-run "$@" 2>/dev/null)

# shellcheck disable=SC2016
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=0 --wait=0 --no-kill \
    "${on_each_node[@]}" bash -c '[ "$SLURMD_NODENAME" = "$1" ] && [ -f "$2" ] && echo $$ >"$2"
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
        excluded=$(excluded_nodes | grep . | paste -sd,)
    fi
    echo "failslow-run exited with $code: requeueing${excluded:+ without $excluded}"
    scontrol requeue "$SLURM_JOB_ID"
    # Slurm lets the list change only once the job is pending again.
    if [[ $excluded ]]; then
        scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$excluded"
    fi
fi
exit "$code"
