# Sourced by the other scripts. `install TARGET` puts the locked versions into .venv and activates it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install() {
    [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
    source .venv/bin/activate
    pip install --quiet --constraint scripts/constraints.txt --editable "$1"
}
