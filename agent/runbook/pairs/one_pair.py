"""Measuring one pair on one rail, both ways."""

import time

import msgspec

from agent.runbook.launch.benchmarks import (
    Benchmarks,
    Endpoint,
    nccl_options,
    pinned_to,
    rank_problem,
)
from agent.runbook.launch.inventory import Inventory, Rail
from agent.runbook.launch.launcher import Command
from agent.runbook.launch.process import Outcome
from agent.runbook.launch.runner import Runner, lost_touch
from agent.selftest.perftest import BANDWIDTH_PROGRAM
from collectors.errors import InputError
from collectors.pairs.sources import run_problem
from collectors.pairs.sweep_folder import ANY_RAIL, Measurement, Sweep
from collectors.reports.nccl_tests import parse_nccl_tests
from collectors.reports.perftest import parse_perftest

PERFTEST = "perftest"


class PairResult(msgspec.Struct, frozen=True):
    measurements: list[Measurement]
    lost_touch: bool = False

    @property
    def failed(self) -> bool:
        return any(measurement.busbw is None for measurement in self.measurements)


def both_ways(
    pair: tuple[str, str], rail: str, busbw: float | None, error: str, *, tried: bool = True
) -> list[Measurement]:
    now = int(time.time())
    return [
        Measurement(src=a, dst=b, rail=rail, busbw=busbw, error=error, tried=tried, time=now)
        for a, b in (pair, pair[::-1])
    ]


class PairTest:
    def __init__(self, sweep: Sweep, benchmarks: Benchmarks, inventories: dict[str, Inventory]):
        self._sweep = sweep
        self._benchmarks = benchmarks
        self._inventories = inventories
        self.program = BANDWIDTH_PROGRAM if sweep.test == PERFTEST else f"{sweep.test}_perf"

    def host_problem(self, host: str, rail: str) -> str:
        """Say why a host that answered cannot take part, or nothing."""
        if self.program not in self._inventories[host].tools:
            return f"{self.program} is not installed on {host}"
        if (rail or self._sweep.test == PERFTEST) and self._rail(host, rail) is None:
            return f"{host} has no active RDMA port {rail}".strip()
        return ""

    def commands(self, pair: tuple[str, str], rail: str) -> list[Command]:
        if self._sweep.test != PERFTEST:
            return [self._job(pair, rail)]
        return [*self._perftest(pair, rail), *self._perftest(pair[::-1], rail)]

    def measure(self, runner: Runner, pair: tuple[str, str], rail: str) -> PairResult:
        if self._sweep.test != PERFTEST:
            outcome = runner.run(self._job(pair, rail))
            return PairResult(both_ways(pair, rail, *self._read_job(outcome)), lost_touch(outcome))
        measurements: list[Measurement] = []
        for direction in (pair, pair[::-1]):
            outcome = runner.run_pair(*self._perftest(direction, rail))
            both = both_ways(direction, rail, *_read_perftest(outcome))
            if lost_touch(outcome):
                # The way back would only wait for the same timeout.
                return PairResult([*measurements, *both][:2], lost_touch=True)
            measurements.append(both[0])
        return PairResult(measurements)

    def _rail(self, host: str, name: str) -> Rail | None:
        rails = (rail for rail in self._inventories[host].rails if rail.active)
        return next((rail for rail in rails if name in (ANY_RAIL, rail.name)), None)

    def _endpoint(self, host: str, rail: str) -> Endpoint:
        found = self._rail(host, rail)
        assert found is not None  # `host_problem` has been asked
        return Endpoint(host, self._inventories[host], found)

    def _perftest(self, direction: tuple[str, str], rail: str) -> tuple[Command, Command]:
        sender, receiver = (self._endpoint(host, rail) for host in direction)
        return self._benchmarks.perftest(self.program, sender, receiver)

    def _job(self, pair: tuple[str, str], rail: str) -> Command:
        return self._benchmarks.nccl_job(
            self._inventories[pair[0]].tools[self.program],
            pair,
            nccl_options("256M", "1G", 2),
            self._sweep.gpus,
            pinned_to(self._endpoint(pair[0], rail).rail) if rail else {},
        )

    def _read_job(self, outcome: Outcome) -> tuple[float | None, str]:
        report = parse_nccl_tests(outcome.output)
        if problem := rank_problem(report, 2 * self._sweep.gpus):
            raise InputError(problem)
        if outcome.timed_out or not report.runs:
            return None, outcome.problem or "nccl-tests printed no table"
        problem = run_problem(report.runs[0]) or outcome.problem
        return (None, problem) if problem else (report.runs[0].peak_busbw, "")


def _read_perftest(outcome: Outcome) -> tuple[float | None, str]:
    try:
        report = parse_perftest(outcome.output)
    except InputError as error:
        return None, f"cannot read the output of perftest: {error}"
    gbps = report.runs[-1].best_average_gbps if report.runs else None
    if outcome.problem or report.failures or gbps is None:
        cause = report.failures[0] if report.failures and not outcome.timed_out else outcome.problem
        return None, cause or "perftest printed no table"
    return gbps / 8, ""
