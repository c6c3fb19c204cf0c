#!/bin/sh
# Installs what the project's checks need, and runs them. Arguments go to pytest.
set -e
root=$(dirname -- "$(readlink -f -- "$0")")
. "$root/scripts/venv.sh"
install_extra dev
compile_sources
cd "$root"
"$venv/bin/python" -m ruff check
"$venv/bin/python" -m ruff format --check
"$venv/bin/lint-imports" --no-cache
"$venv/bin/python" -m mypy
"$venv/bin/python" -m pytest -n 4 "$@"
if [ $# = 0 ]; then
    scripts/check_main_job.sh 3.15 &
    scripts/check_main_job.sh 3.14
    wait $!
fi
