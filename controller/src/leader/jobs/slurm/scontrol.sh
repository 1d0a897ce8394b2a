#!/usr/bin/env bash
if [[ $1 != show || $2 != hostname?(s) ]]; then
  echo "scontrol: in a Berth job it only does 'show hostnames'" >&2
  exit 1
fi
tr ',' '\n' <<<"${3-$SLURM_JOB_NODELIST}"
