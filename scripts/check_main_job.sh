#!/bin/sh
# check_main_job.sh VERSION: install the package under that Python, and run the shipped list outside the checkout.
set -e
root=$(dirname -- "$(dirname -- "$(readlink -f -- "$0")")")
. "$root/scripts/venv.sh"
if ! python=$(find_python "==" "$1"); then
    echo "Python $1 is not installed, so the main job was not checked on it."
    [ -z "$CI" ]
    exit
fi
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
cd "$directory"
"$python" -m venv --without-pip venv
"$venv/bin/python" -m pip --python venv/bin/python install --quiet --disable-pip-version-check --no-compile "$root"
venv/bin/runtests --list all --th embedded --devices cpu >output.txt || { cat output.txt; exit 1; }
row_count=$(($(wc -l <results/latest/results.csv) - 1))
echo "The main job on Python $1 gave $row_count rows."
[ "$row_count" = 162 ]
