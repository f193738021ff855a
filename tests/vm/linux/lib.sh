# Sourced inside the lab. The arguments are the image and the lab's directory.
set -Eeuo pipefail
trap 'echo "failed at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND"; tail -n 20 /scratch/box/console.log' ERR
image=$1 lab=$2
export SBX_STORE=/scratch/store
cd /scratch
# Not a terminal, on which sbx would draw its progress.
exec 2> >(cat >&2)

step() { echo "== $1 (${SECONDS} s)"; }
same() { [[ $1 == "$2" ]] || { printf 'got %q, not %q\n' "$1" "$2"; false; }; }
has() { [[ $1 == *"$2"* ]] || { printf '%q lacks %q\n' "$1" "$2"; false; }; }
# Prints what a command that must fail says.
refused() { if "$@" 2>&1; then echo "it succeeded: $*" >&2; false; fi; }

run() { sbx run "$image" --kernel "$lab/vmlinux" --modules "$lab/modules" --mem 384M --cpus 1 "$@"; }
# A shell line in the sandbox at $1, with and without a commit.
work() { sbx -C "/scratch/$1" exec -- bash -ec "$2"; }
look() { sbx -C "/scratch/$1" exec --no-commit -- bash -ec "$2"; }

# The guest's clock lies between two readings of ours.
clock_is_right() {
    local before=$((EPOCHSECONDS - 5)) guest
    guest=$(look "$1" 'date +%s')
    ((before <= guest && guest <= EPOCHSECONDS + 5))
}

# The count of requests that the guest's server has had, which only its memory holds.
visits() { look "$1" 'exec 3<>/dev/tcp/127.0.0.1/5000; cat <&3'; }
