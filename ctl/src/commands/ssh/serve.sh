# shellcheck shell=sh
# Runs an sshd for one connection, on standard input and output, as the job's own account. Its argument is the one public
# key that may log in. Without one, it only prints the account's name.
set -e
sshd=$(PATH=$PATH:/usr/sbin:/usr/local/sbin && command -v sshd) || {
  echo "error: the job has no sshd: install OpenSSH's server on its node, or in its image. It needn't be running" >&2
  exit 1
}
[ "${1-}" ] || exec id -un

own=$(mktemp -d "$BERTH_SCRATCH/ssh.XXXXXX")
trap 'rm -rf "$own"' EXIT
ssh-keygen -q -t ed25519 -N '' -f "$own/host"
printf '%s\n' "$1" >"$own/keys"
for sftp in /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server /usr/lib/ssh/sftp-server; do
  [ -x "$sftp" ] && break
done
[ "$(id -u)" != 0 ] || mkdir -p /run/sshd

# sshd clears the environment, so each session takes the job's from this script, which only the account can read.
{
  unset TERM SSH_AUTH_SOCK SSH_CONNECTION SSH_CLIENT SSH_TTY SSH_ORIGINAL_COMMAND
  # shellcheck disable=SC2016
  BERTH_SSH_DIRECTORY=$PWD sh -c 'export -p' && echo '
    cd "$BERTH_SSH_DIRECTORY"
    shell=$(command -v bash || command -v sh)
    [ "${SSH_ORIGINAL_COMMAND-}" ] || exec "$shell"
    exec "$shell" -c "$SSH_ORIGINAL_COMMAND"'
} >"$own/enter"

"$sshd" -i -e -f /dev/null -h "$own/host" -o LogLevel=ERROR -o UsePAM=no -o StrictModes=no -o PrintLastLog=no \
  -o AuthenticationMethods=publickey -o "AuthorizedKeysFile=$own/keys" -o "ForceCommand=sh $own/enter" \
  -o "Subsystem=sftp $sftp"
