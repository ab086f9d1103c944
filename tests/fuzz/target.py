"""One parser, and the run of damaged inputs through it."""

import contextlib
import random
from collections.abc import Callable
from typing import NamedTuple

from collectors.errors import InputError
from tests.fuzz.caps import capped
from tests.fuzz.mutator import mutate


class Target(NamedTuple):
    # Is given an empty working folder. It yields, once, the valid files that it wrote there and
    # a function that reads one of them, which may refuse it with an InputError and nothing else.
    set_up: Callable
    inputs: int  # in the short mode


def fuzz(target, folder, inputs, seed):
    """Return how many inputs gave a result. One that fails is left in `folder`."""
    chance, results = random.Random(seed), 0
    with contextlib.chdir(folder), contextlib.contextmanager(target.set_up)(folder) as opened:
        paths, read = opened
        for number in range(inputs):
            path = paths[number % len(paths)]
            valid = path.read_bytes()
            path.write_bytes(mutate(valid, chance))
            try:
                with capped(), contextlib.suppress(InputError):
                    read(path)
                    results += 1
            except BaseException as error:
                error.add_note(f"Input {number} of seed {seed} is in {path}")
                raise
            path.write_bytes(valid)
    return results


def write_files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [folder / name for name in contents]
