#!/bin/sh
# Runs runtests.py in the .venv beside it, which is set up first if it is missing or stale.
root=$(dirname -- "$(readlink -f -- "$0")")
. "$root/scripts/venv.sh"
install_extra "" || exit 2

case " $* " in
*\ --cluster[\ =]*) install_extra cluster || exit 2 ;;
esac

# CuPy is a large download, and only the embedded th uses it.
case " $* " in
*[\ =]cpu\ *) ;;
*[\ =]embedded\ * | *[\ =]faults\ *)
    if [ -e /proc/driver/nvidia/version ] || command -v nvidia-smi >/dev/null; then
        # CUDA 13 needs driver 580 or newer, and has dropped the GPUs before Turing.
        extra=$(timeout 20 nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null |
            awk -F', *' '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { print NR && !old ? "cuda13" : "cuda12" }')
    elif [ -e /dev/kfd ]; then
        extra=rocm
    else
        extra=
    fi
    # Without it the run stops by itself, and says why.
    [ -z "$extra" ] || install_extra "$extra"
    ;;
esac

# The environment is not activated: Python tests run under the caller's python.
FAULTCAGE_PROGRAM=${FAULTCAGE_PROGRAM:-$0} exec "$venv/bin/python" "$root/runtests.py" "$@"
