# Sourced with $root set to the checkout. `install_extra EXTRA` makes sure that $root/.venv has the package and that extra.
venv=$root/.venv
# The version in .python-version is the newest that Ray has a build for.
read -r ray_version <"$root/.python-version"

install_extra() {
    stamp=$venv/.installed-${1:-base}
    # A virtual environment does not survive a move, so the stamp holds its path as well as the checksum.
    expected_stamp="$(cksum <"$root/pyproject.toml") $root"
    is_stamp_current && return
    (
        # Two first runs at once must not install over each other.
        if command -v flock >/dev/null; then flock 9; fi
        is_stamp_current && exit
        case $1 in
        cluster | dev) create_venv "==" "$ray_version, since Ray has no build for a newer one" || exit 2 ;;
        *) create_venv ">=" "$ray_version or newer" || exit 2 ;;
        esac
        echo "Setting up $venv${1:+ with the extra $1} ..."
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root${1:+[$1]}" || exit 2
        compile_sources
        echo "$expected_stamp" >"$stamp"
    ) 9<"$root/pyproject.toml" >&2 </dev/null
}

# pip does this for every install but an editable one. Where Python may not cache bytecode, as under
# PYTHONDONTWRITEBYTECODE, each of a run's processes would otherwise compile what it imports.
compile_sources() {
    "$venv/bin/python" -m compileall -qq "$root/faultcage"
}

is_stamp_current() {
    [ -x "$venv/bin/python" ] && [ -f "$stamp" ] && read -r actual_stamp <"$stamp" && [ "$actual_stamp" = "$expected_stamp" ]
}

# has_version PYTHON OPERATOR VERSION: compare the interpreter's major and minor version with VERSION.
has_version() {
    "$1" -c "import sys; sys.exit(not sys.version_info[:2] $2 tuple(map(int, '$3'.split('.'))))" 2>/dev/null
}

# find_python OPERATOR VERSION: print the path of an interpreter on PATH, or of one that pyenv or uv has installed.
find_python() {
    for python in "python$2" python3 python python3.15 \
        "$(PYENV_VERSION=$2 pyenv which python 2>/dev/null)" "$(uv python find --system "$2" 2>/dev/null)"; do
        if has_version "$python" "$1" "$2"; then
            "$python" -c 'import sys; print(sys.executable)'
            return
        fi
    done
    return 1
}

# create_venv OPERATOR REQUIREMENT: create $venv, unless it has pip and a Python that compares so with $ray_version.
create_venv() {
    if has_version "$venv/bin/python" "$1" "$ray_version" && "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        return
    fi
    if ! python=$(find_python "$1" "$ray_version"); then
        echo "This needs Python $2: install it with 'conda install python=$ray_version' or 'uv python install $ray_version'."
        return 2
    fi
    "$python" -m venv --clear "$venv" && return
    echo "Cannot create $venv. On Debian and Ubuntu, Python needs the package python3-venv for this."
    return 2
}
