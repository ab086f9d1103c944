"""What each job's log, settings and launch show."""

from collections.abc import Iterator

from agent.checks.catalogue.nccl import NCCL_INIT_SECONDS
from agent.checks.finding import CannotTell, Observation, Verdict
from agent.checks.jobs.launch import judge_launch
from agent.checks.jobs.lifetime import of_each_job
from agent.checks.nccl.logs import judge_log
from agent.checks.view import NodeView
from collectors.jobs.records import Job, JobsSample
from collectors.nccl.records import LogSummary, NodeFacts

_NO_LOG = LogSummary()


def job_findings(view: NodeView) -> Iterator[Verdict]:
    sample = view.nccl
    if sample is None:
        yield CannotTell()
    else:
        yield from of_each_job(sample, lambda job: _judge(job, sample, view))


def _judge(job: Job, sample: JobsSample, view: NodeView) -> Iterator[Observation]:
    facts = NodeFacts(
        ports=sample.ports,
        nvlink=_has_nvlink(view),
        peer_memory=sample.peer_memory,
        sees_rdma_devices=job.sees_rdma_devices,
        multi_node=True if job.several_nodes else None,
        files=job.named_files,
    )
    yield from judge_log(
        job.log or _NO_LOG,
        job.key,
        facts,
        settings=job.settings,
        accepted=view.config.nccl.accepted_overrides,
        init_seconds=view.limit(NCCL_INIT_SECONDS),
        hide_paths=view.config.http.hide_job_details,
    )
    yield from judge_launch(job, sample.ports or (), view)


def _has_nvlink(view: NodeView) -> bool | None:
    if view.gpu is None or not view.gpu.gpus:
        return None
    return any(link.up for gpu in view.gpu.gpus for link in gpu.nvlinks)
