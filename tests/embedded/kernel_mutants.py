"""Run Lua kernel tests, each job in a fork of one interpreter, optionally with a mutated kernel.

Standard input is a JSON list of jobs: {"tests": [names], "seed": N} and optionally "kernel" and "mutation".
Standard output is a JSON list of each job's output. This is a separate process because pytest's has threads, which
make forking unsafe.
"""

import json
import os
import sys

from faultcage.embedded.kernels import KERNELS
from faultcage.embedded.th import DEVICE_VARIABLE, Interpreter

MUTATION_MARKER = "a result was mutated"


def _alter_values(values):
    if values.dtype.kind == "b":
        return ~values
    return values + 1


def mutate_every_element(values, indices, is_random):
    return _alter_values(values), indices


def mutate_one_element(values, indices, is_random):
    # No test can detect that one plausible random number was replaced by another.
    if is_random:
        return None
    values.flat[-1] = _alter_values(values.flat[-1])
    return values, indices


def insert_nan(values, indices, is_random):
    if values.dtype.kind != "f":
        return None
    values.flat[-1] = float("nan")
    return values, indices


def mutate_one_index(values, indices, is_random):
    if indices is None:
        return None
    indices = indices.copy()
    if indices.flat[-1] == 1:
        indices.flat[-1] = 2
    else:
        indices.flat[-1] = 1
    return values, indices


# Each returns the mutated values and indices, or None if it does not apply.
MUTATIONS = {
    "every_element": mutate_every_element,
    "one_element": mutate_one_element,
    "one_nan": insert_nan,
    "one_index": mutate_one_index,
}


def install_mutant(name, mutation):
    """Replace kernel `name` with one that applies `mutation` to its result."""
    kernel = KERNELS[name]

    def run_mutant(xp, *args):
        result = kernel(xp, *args)
        values, indices = result, None
        if isinstance(result, tuple):
            values, indices = result
        values = xp.array(values)
        # Every test transfers its data with flat copies, so mutating them would fail even a test that checks nothing.
        if not values.size or (name == "copy" and values.ndim == 1):
            return result
        # Random kernels are those with a callable argument, the generator.
        mutated_result = mutation(values, indices, any(map(callable, args)))
        if mutated_result is None:
            return result
        print(MUTATION_MARKER, flush=True)
        if indices is None:
            return mutated_result[0]
        return mutated_result

    KERNELS[name] = run_mutant


def run_job(interpreter, tests, seed, kernel=None, mutation=None):
    """Run `tests` with `seed` in a fork of `interpreter`, applying `mutation` to `kernel`. Return the output."""
    read_fd, write_fd = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.dup2(write_fd, 1)
        os.dup2(write_fd, 2)
        if kernel:
            install_mutant(kernel, MUTATIONS[mutation])
        patterns = ", ".join(f"'^{test}$'" for test in tests)
        interpreter.run_command_line(["-lcutorch", "-e", f"cutorch.test({{{patterns}}}, {seed})"])
    os.close(write_fd)
    with open(read_fd, errors="replace") as output:
        text = output.read()
    os.waitpid(pid, 0)
    return text


if __name__ == "__main__":
    os.environ[DEVICE_VARIABLE] = "cpu"
    shared_interpreter = Interpreter()
    json.dump([run_job(shared_interpreter, **job) for job in json.load(sys.stdin)], sys.stdout)
