#!/usr/bin/env bash
#SBATCH --job-name=s3msd-seed
#SBATCH --array=0-4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=96G
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@300
#SBATCH --output=.cache/slurm-%A_%a.log
#
# One seed of a profile per array task: one method, or all by default. See docs/gpus.md for setup.
#   sbatch slurm/seed.sbatch paper s3
#   sbatch --time=48:00:00 slurm/seed.sbatch paper
# Five minutes before the time limit, --signal sends SIGTERM to this script, and training saves a
# checkpoint. Resubmit the job to resume.
set -euo pipefail
profile=$1 method=${2:-} seed=$SLURM_ARRAY_TASK_ID home=$PWD

# DVC runs one command at a time in a repository, so each job has a clone.
clone="$home-seed$seed${method:+-$method}"
if [ -d "$clone" ]; then git -C "$clone" pull --quiet; else git clone --quiet . "$clone"; fi
cd "$clone"
mkdir -p .cache "$home/.cache/detections"
for shared in "$home"/data/* "$home/.cache/detections" "$home/.dvc/config.local"; do
    link=${shared#"$home"/}
    if [ -e "$shared" ] && [ ! -e "$link" ]; then ln -s "$shared" "$link"; fi
done

# With --pull, a baseline pulls the run that it depends on, if the remote has it.
python -m s3msd.tasks repro "$profile" --seed "$seed" ${method:+--method "$method"} --pull &
# Bash runs a trap during `wait`, but not during a foreground command.
trap 'kill $!; wait $!; exit 143' TERM
wait $!
trap - TERM
python -m s3msd.tasks push "$profile"
