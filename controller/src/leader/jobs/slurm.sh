# shellcheck shell=bash
# Runs the copy of a Slurm script. Arguments: the script, the files for its output and its errors (each may be empty),
# `true` to append to those, and the command, in which the word $BERTH_SCRIPT stands for the copy.
script=$1 output=$2 error=$3 append=$4
shift 4

own=$(mktemp -d "$BERTH_SCRATCH/slurm.XXXXXX") || exit
export BERTH_SCRIPT=$own/script
printf %s "$script" >"$BERTH_SCRIPT" || exit

# A real srun would look for this job in the site's Slurm.
mkdir "$own/bin" && cat >"$own/bin/srun" <<'END' || exit
#!/bin/sh
# Scripts seldom stop at an error, so the refusal is also left for the job's end.
refuse() {
  echo "srun: $1" | tee "${0%/*}/refused" >&2
  exit 2
}
while [ $# -gt 0 ]; do
  tasks=1 gpus=$BERTH_GPU_COUNT
  case $1 in
    --) shift && break ;;
    -n | -N | --ntasks | --nodes | --ntasks-per-node) tasks=$2 && shift ;;
    --ntasks=* | --nodes=* | --ntasks-per-node=*) tasks=${1#*=} ;;
    -n* | -N*) tasks=${1#-?} ;;
    -G | --gpus | --gres) gpus=${2##*:} && shift ;;
    -G* | --gpus*=* | --gres=*) gpus=${1##*[G=:]} ;;
    -c | -J | -p | -A | -t | --cpus-per-task | --mem | --job-name | --partition | --account | --time | --mpi | \
      --cpu[-_]bind) shift ;;
    -c* | -J* | -p* | -A* | -t* | -K* | -u | -l | -v | -Q | --cpus-per-*=* | --mem*=* | --job-name=* | --partition=* | \
      --account=* | --time=* | --mpi=* | --cpu[-_]bind=* | --export=ALL | --kill-on-bad-exit* | --unbuffered | \
      --label | --verbose | --quiet | --overlap) ;;
    -*) refuse "Berth can't do what $1 asks for: remove it" ;;
    *) break ;;
  esac
  [ "$tasks" = 1 ] || refuse "Berth runs one task on one node, not $tasks: use torchrun or mpirun, or --array"
  [ "$gpus" = "$BERTH_GPU_COUNT" ] || refuse "a step gets all of the job's GPUs, not $gpus: use --array"
  shift
done
exec "$@"
END
chmod +x "$BERTH_SCRIPT" "$own/bin/srun" || exit
PATH=$own/bin:$PATH
# The function outlasts a login shell, or a module, that sets PATH anew.
# shellcheck disable=SC2329
srun() { "${BERTH_SCRIPT%/*}/bin/srun" "$@"; }
export -f srun

finish() {
  [[ -e $own/bin/refused ]] && exit 2
  exit "$1"
}

command=()
for word; do
  [[ $word == "\$BERTH_SCRIPT" ]] && word=$BERTH_SCRIPT
  command+=("$word")
done
# The script gets the stop signal itself, and what it then prints must still reach its files.
trap : TERM INT HUP QUIT USR1 USR2
if [[ ! $output$error ]]; then
  "${command[@]}"
  finish $?
fi

for file in ${output:+"$output"} ${error:+"$error"}; do
  mkdir -p -- "$(dirname -- "$file")" && : >>"$file" || exit
  [[ $append == true ]] || : >"$file"
done
copy_to() {
  trap '' TERM INT HUP QUIT USR1 USR2
  exec tee -a -- "$1"
}
exec {out}> >(copy_to "${output:-/dev/null}")
copiers=($!)
if [[ $error && $error != "$output" ]]; then
  exec {err}> >(copy_to "$error" {out}>&-)
  copiers+=($!)
else
  exec {err}>&"$out"
fi
"${command[@]}" 1>&"$out" 2>&"$err" {out}>&- {err}>&-
status=$?
exec {out}>&- {err}>&-
# A process that the script has left behind may hold the pipes for good, so this wait has an end.
for _ in {1..200}; do
  kill -0 "${copiers[0]}" 2>/dev/null || kill -0 "${copiers[-1]}" 2>/dev/null || break
  sleep 0.01
done
finish "$status"
