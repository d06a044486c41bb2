#!/usr/bin/env bash
#SBATCH --job-name=s3msd-report
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --output=.cache/slurm-%j.log
#
# Pulls the seeds' stages from the DVC remote, and writes one report. With a method, it adds that
# method's runs to results/<profile>.
#   sbatch --dependency=afterok:ARRAY_JOB_ID slurm/report.sbatch paper s3
set -euo pipefail
python -m s3msd.tasks repro "$1" ${2:+--method "$2"} --pull
if [ -n "${2:-}" ]; then python -m s3msd.tasks publish "$1" --method "$2"; fi
