"""The harness notices each way in which a parser can fail."""

import random
import re

import pytest

from tests.fuzz.caps import MEMORY_BYTES, OutOfTime, capped
from tests.fuzz.mutator import mutate
from tests.fuzz.target import Target, fuzz, write_files


def test_a_pattern_that_backtracks_is_stopped():
    with pytest.raises(OutOfTime), capped(seconds=0.05):
        re.fullmatch("(a+)+", "a" * 80 + "b")


def test_memory_is_capped_inside_the_block_only():
    with pytest.raises(MemoryError), capped():
        bytes(2 * MEMORY_BYTES)

    assert bytes(2 * MEMORY_BYTES)


def test_the_seed_alone_decides_the_inputs():
    def inputs(seed):
        chance = random.Random(seed)
        return [mutate(b'{"a": [1, "b"]}\n', chance) for _ in range(50)]

    assert inputs(1) == inputs(1) != inputs(2)


def test_an_input_that_crashes_a_parser_is_kept_and_named(tmp_path):
    def careless(folder):
        yield write_files(folder, {"number": "12"}), lambda path: int(path.read_bytes())

    with pytest.raises(ValueError, match=f"of seed 1 is in {tmp_path}/number"):
        fuzz(Target(careless, 100), tmp_path, 100, seed=1)

    assert (tmp_path / "number").read_text(errors="replace") != "12"
