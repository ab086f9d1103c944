"""Matrices from whatever a user names: a CSV, a sweep, or a folder of two-node nccl-tests runs."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import msgspec

from collectors.errors import InputError
from collectors.pairs.matrix import Matrix, MatrixBuilder
from collectors.pairs.matrix_csv import read_matrix_csv
from collectors.pairs.sweep_folder import MANIFEST, read_sweep
from collectors.reports.files import is_folder, read_tool_output
from collectors.reports.nccl_records import NcclReport, NcclRun
from collectors.text import natural_order, printable


class Matrices(msgspec.Struct, frozen=True):
    matrices: list[Matrix]
    skipped: list[str] = []  # files that gave nothing, each with the cause


def read_matrices(path: Path) -> Matrices:
    if not is_folder(path):
        return Matrices([read_matrix_csv(path)])
    if os.path.lexists(path / MANIFEST):
        return Matrices(read_sweep(path))
    return _read_nccl_folder(path)


def run_problem(run: NcclRun) -> str:
    """Say why a run gives no bandwidth, or nothing if it gives one."""
    if run.failures:
        return printable(run.failures[0], 200)
    if run.wrong:
        return f"{run.wrong} wrong values"
    return "" if run.complete and run.peak_busbw is not None else "the output is cut"


def _read_nccl_folder(folder: Path) -> Matrices:
    runs: dict[tuple[str, int], list[NcclRun]] = defaultdict(list)
    skipped = []
    for path in sorted(filter(os.path.isfile, folder.rglob("*"))):
        try:
            for run in _two_node_runs(path):
                runs[run.collective or "unnamed", (run.ranks or 2) // 2].append(run)
        except InputError as error:
            skipped.append(str(error))
    if not runs:
        example = f" ({skipped[0]})" if skipped else ""
        raise InputError(f"{folder} holds no sweep and no two-node run of nccl-tests{example}")
    # A node whose first collective always crashed belongs in the next one's matrix too.
    hosts: dict[int, set[str]] = defaultdict(set)
    for (_, gpus), group in runs.items():
        hosts[gpus].update(host for run in group for host in run.hosts)
    return Matrices(
        [_matrix(name, gpus, hosts[gpus], runs[name, gpus]) for name, gpus in sorted(runs)], skipped
    )


def _two_node_runs(path: Path) -> Iterator[NcclRun]:
    output = read_tool_output(path)
    runs = [r for r in output.runs if len(r.hosts) == 2] if isinstance(output, NcclReport) else []
    if not runs:
        raise InputError(f"{path}: it has no run of nccl-tests that names two hosts")
    yield from runs


def _matrix(collective: str, gpus: int, hosts: set[str], runs: list[NcclRun]) -> Matrix:
    name = f"{collective}, {gpus} GPU{'s' * (gpus != 1)} a node"
    matrix = MatrixBuilder(name, sorted(hosts, key=natural_order))
    repeats: dict[tuple[str, str], list[float]] = defaultdict(list)
    for run in runs:
        first, second = run.hosts
        for direction in ((first, second), (second, first)):
            if problem := run_problem(run):
                matrix.failures[direction] = problem
            else:
                repeats[direction].append(run.peak_busbw or 0.0)
    for (source, destination), values in repeats.items():
        matrix.add(source, destination, median(values))
    return matrix.build(collective=collective, gpus_per_node=gpus)
