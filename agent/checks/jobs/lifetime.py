"""A job's findings hold while it runs, and for a quiet period after."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from agent.checks.finding import (
    EXCERPT_PREFIX,
    MAX_EVIDENCE_LINES,
    CannotTell,
    Hold,
    Observation,
    Verdict,
)
from collectors.jobs.records import Job, JobsSample


def of_each_job(sample: JobsSample, judge: Callable[[Job], Iterable[Verdict]]) -> Iterator[Verdict]:
    """Judge every job. One that has not been read in full keeps the findings that it has."""
    if not sample.complete:
        yield CannotTell()
    for job in sample.jobs:
        if job.stale:
            yield CannotTell(job.key)
        for verdict in judge(job):
            yield _tied_to(job, verdict) if isinstance(verdict, Observation) else verdict


def _tied_to(job: Job, observation: Observation) -> Observation:
    """Tie a finding's life to its job's, and name the file if that is all that is known of it."""
    if job.since is None:
        paths = tuple(f"{EXCERPT_PREFIX}from {path}" for path in job.log_paths[:1])
        evidence = (*observation.evidence[: MAX_EVIDENCE_LINES - 1], *paths)
        observation = replace(observation, evidence=evidence)
    if job.ended is None:
        return replace(observation, hold=Hold.WHILE_TRUE, happened=None)
    return replace(observation, hold=Hold.QUIET_PERIOD, happened=job.ended)
