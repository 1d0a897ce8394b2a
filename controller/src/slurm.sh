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
while [ $# -gt 0 ]; do
  count=1
  case $1 in
    --) shift && break ;;
    -n | -N | --ntasks | --nodes | --ntasks-per-node) count=$2 && shift ;;
    --ntasks=* | --nodes=* | --ntasks-per-node=*) count=${1#*=} ;;
    -n* | -N*) count=${1#-?} ;;
    -c | -G | -J | -p | -A | -t | --cpus-per-task | --gpus | --gres | --mem | --job-name | --partition | --account | \
      --time | --mpi | --cpu-bind | --cpu_bind) shift ;;
    -c* | -G* | -J* | -p* | -A* | -t* | -K* | -u | -l | -v | -Q | --cpus-per-*=* | --gpus*=* | --gres=* | --mem*=* | \
      --job-name=* | --partition=* | --account=* | --time=* | --mpi=* | --cpu[-_]bind=* | --export=ALL | \
      --kill-on-bad-exit* | --unbuffered | --label | --verbose | --quiet | --overlap) ;;
    -*) echo "srun: Berth can't do what $1 asks for: remove it" >&2 && exit 2 ;;
    *) break ;;
  esac
  if [ "$count" != 1 ]; then
    echo "srun: Berth runs one task on one node, not $count: start them with torchrun or mpirun, or use a sweep" >&2
    exit 2
  fi
  shift
done
exec "$@"
END
chmod +x "$BERTH_SCRIPT" "$own/bin/srun" || exit
PATH=$own/bin:$PATH

command=()
for word; do
  [[ $word == "\$BERTH_SCRIPT" ]] && word=$BERTH_SCRIPT
  command+=("$word")
done
[[ $output$error ]] || exec "${command[@]}"

for file in ${output:+"$output"} ${error:+"$error"}; do
  mkdir -p -- "$(dirname -- "$file")" && : >>"$file" || exit
  [[ $append == true ]] || : >"$file"
done
# The script gets the stop signal itself, and what it then prints must still reach its files.
trap : TERM INT HUP QUIT USR1 USR2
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
exit "$status"
