"""What `pairs sweep` keeps. Later releases read these records, so fields may only be added."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from collectors.errors import InputError
from collectors.pairs.matrix import MAX_NODES, UNMEASURED, Matrix, MatrixBuilder, with_leaves
from collectors.pairs.run_files import read_journal, read_manifest

MANIFEST = "sweep.json"
ANY_RAIL = ""
MAX_PORTS = 32 * MAX_NODES  # hosts times rails; each takes 32 KiB


class Sweep(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    test: str
    gpus: int = 1
    hosts: tuple[str, ...]
    rails: tuple[str, ...] = (ANY_RAIL,)
    leaves: dict[str, str] = {}


class Measurement(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    src: str
    dst: str
    rail: str = ANY_RAIL
    busbw: float | None = None  # 10^9 bytes a second
    error: str = ""  # with no `busbw`: why
    tried: bool = True  # False: left out because one end was out of reach or busy
    alone: bool = False  # nothing else ran meanwhile
    time: int = 0


class SweepMatrices:
    """The latest measurement of each direction, with one matrix for each rail."""

    def __init__(self, sweep: Sweep, measurements: Iterable[Measurement] = ()) -> None:
        if not 0 < len(sweep.hosts) * len(sweep.rails) <= MAX_PORTS:
            raise InputError(
                f"a sweep has 1 to {MAX_PORTS} ports, and this one has "
                f"{len(sweep.rails)} rails on {len(sweep.hosts)} hosts"
            )
        self._sweep = sweep
        self._rails = {
            rail: MatrixBuilder(f"{sweep.test} {rail}".strip(), sweep.hosts) for rail in sweep.rails
        }
        self.repeated: set[tuple[str, str, str]] = set()  # rail, source and destination
        self.latest_time = 0
        for measurement in measurements:
            self.add(measurement)

    def add(self, measurement: Measurement) -> None:
        source, destination, busbw = measurement.src, measurement.dst, measurement.busbw
        matrix = self._rails.get(measurement.rail)
        if matrix is None or not {source, destination} <= matrix.numbers.keys():
            raise InputError(f"a result for {source} and {destination} is not of this sweep")
        if busbw is None:
            matrix.failures[source, destination] = measurement.error or "no cause was recorded"
        if measurement.tried:
            matrix.add(source, destination, UNMEASURED if busbw is None else max(busbw, 0))
            self.latest_time = max(self.latest_time, measurement.time)
        if measurement.alone and busbw is not None:
            self.repeated.add((measurement.rail, source, destination))

    def has(self, rail: str, source: str, destination: str) -> bool:
        matrix = self._rails[rail]
        return matrix.busbw[matrix.numbers[source]][matrix.numbers[destination]] != UNMEASURED

    def matrix(self, rail: str) -> Matrix:
        built = self._rails[rail].build(test=self._sweep.test, rail=rail)
        return with_leaves(built, self._sweep.leaves)


def read_sweep(folder: Path) -> list[Matrix]:
    sweep = read_manifest(folder / MANIFEST, Sweep)
    matrices = SweepMatrices(sweep, read_journal(folder, Measurement))
    return [matrices.matrix(rail) for rail in dict.fromkeys(sweep.rails)]
