# Sourced by the other scripts: enters the checkout and finds what scripts/deps installed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cache=${XDG_CACHE_HOME:-$HOME/.cache}/sbx
export PATH=$cache/venv/bin:$cache/tools/bin:$cache/runsc:$PATH:/usr/sbin:/sbin

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

# conda_create PREFIX ARG...: replaces PREFIX with a new conda-forge environment.
conda_create() {
    rm -rf "$1"
    "$(conda_client)" create --quiet --yes --override-channels --channel conda-forge --prefix "$@" >&2
}

# once STAMP WANTED COMMAND...: runs COMMAND unless it has already succeeded for WANTED.
once() {
    [[ -f $1 && $(<"$1") == "$2" ]] && return
    "${@:3}"
    printf '%s\n' "$2" >"$1"
}

target_dir() {
    cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}
