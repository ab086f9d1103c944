"""What a job's NCCL saw of the node, and the topology file that it was given."""

from collections.abc import Iterator
from functools import cache

import msgspec

from agent.checks.catalogue.topology import (
    NCCL_TOPOLOGY_DRIFT,
    NCCL_TOPOLOGY_FILE_UNFIT,
    NCCL_TOPOLOGY_FLAT,
)
from agent.checks.finding import CannotTell, Observation, Verdict
from agent.checks.jobs.lifetime import of_each_job
from agent.checks.topology.common import headline, is_virtual, watched
from agent.checks.topology.contradictions import contradictions, matched
from agent.checks.topology.fit import Misfit, misfit
from agent.checks.topology.virtual import device_counts, hides_rails
from agent.checks.view import NodeView
from collectors.errors import InputError
from collectors.jobs.records import Job
from collectors.pcie.records import GpuDirectSupport
from collectors.topology.compare import differences
from collectors.topology.model import Parsed, Topology
from collectors.topology.nccl_print import parse_print
from collectors.topology.nccl_xml import parse_xml

_MOST_REMEMBERED = 256


class _Node(msgspec.Struct, frozen=True):
    present: Topology
    accepted: Topology | None
    virtual: bool
    gpudirect: bool  # False: the drivers are known to lack it


# Parsing is too dear for every round. The key is a hash, so that no job's text is kept alive.
_verdicts: dict[int, tuple[Verdict, ...]] = {}


def job_topologies(view: NodeView) -> Iterator[Verdict]:
    topology = view.topology
    if view.nccl is None or topology is None:
        # After a restart, one of the two collectors reports before the other.
        if {"nccl", "topology"} <= set(view.config.collectors):
            yield CannotTell()
        return

    @cache
    def node_and_key() -> tuple[_Node, int]:
        accepted = view.baseline.topology and watched(view.baseline.topology, view)
        node = _Node(topology.topology, accepted, is_virtual(view), _may_have_gpudirect(view))
        return node, hash(node)

    def judge(job: Job) -> tuple[Verdict, ...]:
        has_topology = job.topology_dump or job.topology_print or job.topology_file
        return _remembered(job, *node_and_key()) if has_topology else ()

    yield from of_each_job(view.nccl, judge)


def _remembered(job: Job, node: _Node, node_key: int) -> tuple[Verdict, ...]:
    key = hash((node_key, job.key, job.topology_dump, job.topology_print, job.topology_file))
    verdicts = _verdicts.pop(key, None)
    _verdicts[key] = tuple(_judge(job, node)) if verdicts is None else verdicts
    if len(_verdicts) > _MOST_REMEMBERED:
        del _verdicts[next(iter(_verdicts))]
    return _verdicts[key]


def _may_have_gpudirect(view: NodeView) -> bool:
    support = view.pcie.gpudirect if view.pcie else GpuDirectSupport()
    return (support.peer_memory, support.dma_buf) != (False, False)


def _judge(job: Job, node: _Node) -> Iterator[Verdict]:
    if job.topology_file and node.present.gpus and (found := _misfit(job.topology_file, node)):
        yield NCCL_TOPOLOGY_FILE_UNFIT.observe(
            subject=job.key,
            summary=f"The job's topology file does not fit this node: {found.sentences[0]}",
            evidence=found.sentences,
            severity=found.severity,
        )
    sources = (
        ("NCCL_TOPO_DUMP_FILE", job.topology_dump),
        ("the topology in its log", job.topology_print),
    )
    for source, content in sources:
        try:
            if content:
                parsed = parse_xml(content) if isinstance(content, str) else parse_print(content)
                yield from _judge_view(job, node, parsed, source)
        except InputError:
            yield CannotTell(job.key)  # a communicator may be writing it anew


def _misfit(text: str, node: _Node) -> Misfit | None:
    try:
        return misfit(parse_xml(text), node.present)
    except InputError as error:
        return Misfit((str(error),))


def _judge_view(job: Job, node: _Node, parsed: Parsed, source: str) -> Iterator[Observation]:
    has_file = job.topology_file is not None
    references = {"the host": node.present}
    if node.accepted and not all(each.gain for each in differences(node.accepted, node.present)):
        references["the accepted shape"] = node.accepted
    for name, reference in references.items():
        if sentences := _least_contradictions(reference, parsed, has_file, node):
            yield NCCL_TOPOLOGY_DRIFT.observe(
                subject=job.key,
                summary=f"NCCL's topology contradicts {name}. {headline(sentences)}",
                evidence=[f"{source} against {name}", *sentences],
                cause=source,
            )
            return
    if node.virtual and not has_file and all(map(hides_rails, (node.present, *parsed.hosts))):
        yield NCCL_TOPOLOGY_FLAT.observe(
            subject=job.key,
            summary="NCCL plans on a flat PCI tree, with no topology file",
            evidence=[f"{source} has {device_counts(parsed.hosts[0])} under no PCIe switch"],
            cause=source,
        )


def _least_contradictions(
    reference: Topology, parsed: Parsed, has_file: bool, node: _Node
) -> list[str]:
    """A multi-node NVLink dump does not say which host is this one; one that fits is enough."""
    accounts = (
        contradictions(
            reference, host, has_file=has_file, virtual=node.virtual, gpudirect=node.gpudirect
        )
        for host in parsed.hosts
        if matched(reference, host)
    )
    return min(accounts, key=len, default=[])
