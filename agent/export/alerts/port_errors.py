"""The alert on a port's growing error counters, from sysfs and from ethtool."""

from collections.abc import Callable, Iterable, Iterator

from agent.checks.catalogue import rdma
from agent.checks.counters import WINDOW_SECONDS
from agent.checks.finding import Threshold
from agent.checks.rdma.errors import ACTIONS, limit_of
from agent.export.alerts import growth, promql
from agent.export.alerts.findings import FINDING
from agent.export.alerts.growth import PLACE, WINDOW
from agent.export.alerts.model import Alert, Group, Recording, Site, alert_name
from agent.export.alerts.promql import NODE, any_of, duration, nested, number
from agent.export.alerts.wording import finding_annotations, inert, lookup
from collectors.counter_table import Role, Row
from collectors.counters import CounterClass
from collectors.ethtool.classes import ALL_ROWS as ETHTOOL_ROWS
from collectors.rdma.classes import ALL_ROWS as RDMA_ROWS

RULE = rdma.RDMA_ERRORS_GROWING
PORT_GROWTH = "fabricwatch:port_errors:growth1m"
PORT_OVER_LIMIT = "fabricwatch:port_errors:over_limit"
_PORT_DROPPED = "fabricwatch:port_dropped"
_RDMA_TOTAL = "fabricwatch_rdma_events_total"
_ETHTOOL_TOTAL = "fabricwatch_ethtool_events_total"
_HEAD_START = "20s"


def error_growth(
    seconds: float, part: str | None = None, grown: Callable[[str, float], str] = promql.growth
) -> dict[str, str]:
    """By collector, the growth of the counters that bear on the finding, each with a `subject`."""
    expressions = {}
    for collector, metric, table, with_subject in (
        ("rdma", _RDMA_TOTAL, RDMA_ROWS, promql.by_port),
        ("ethtool", _ETHTOOL_TOTAL, ETHTOOL_ROWS, _under_port),
    ):
        if rows := [row for row in table if _part_of(row) and part in (None, _part_of(row))]:
            matchers = f"class=~{any_of(row.kind for row in rows)}, counter=~{_names(rows)}"
            expressions[collector] = with_subject(grown(f"{metric}{{{matchers}}}", seconds))
    return expressions


def counter_groups(site: Site) -> list[Group]:
    """Groups run side by side, so each kind of counter has its own."""
    parts: dict[str, list[Row]] = {}
    for row in (*RDMA_ROWS, *ETHTOOL_ROWS):
        if part := _part_of(row):
            parts.setdefault(part, []).append(row)
    groups = []
    for part, rows in parts.items():
        expressions = error_growth(WINDOW_SECONDS, part, promql.grid_growth)
        grown = (
            Recording(PORT_GROWTH, expression, {"source": f"{collector}_{part}"})
            for collector, expression in expressions.items()
        )
        groups.append(Group(f"fabricwatch.port_{part}", (*grown, *_limits(rows, site))))
    return [*groups, Group("fabricwatch.port_fec", (_corrected_bits(site),))]


def alert(site: Site) -> Alert:
    details = "counter, class, interface, source, threshold"
    over_limit = f"group without ({details}) ({growth.held(PORT_OVER_LIMIT, site)})"
    # Growth during a gap in the scrapes is known to the agent alone. The counters' groups get a
    # pass to see it first, so that the page tells the growth whenever it can.
    finding = f'{FINDING}{{code="{RULE.code}"}}'
    missed = (
        f"group without (code, scope, severity) ({finding} and {finding} offset {_HEAD_START})\n"
        f"unless on ({PLACE}) max_over_time({PORT_GROWTH}[{growth.whole_episode(site)}])"
    )
    counters = growth.what_grew(PORT_OVER_LIMIT, site, otherwise=_largest_totals())
    annotations = finding_annotations(RULE, site, counters)
    return Alert(
        alert=alert_name(RULE.code),
        expr=growth.first_of(
            over_limit, nested(missed), growth.while_blind(RULE, "rdma", "severity")
        ),
        labels={"code": RULE.code, "severity": RULE.severity, "scope": RULE.scope},
        annotations=annotations | {"action": _action_by_class(site)},
    )


def _part_of(row: Row) -> str | None:
    """Link drops excuse discards, so the two must be seen in one pass."""
    if row.role is Role.LINK_DROP or (row.kind is CounterClass.DISCARD and limit_of(row)):
        return CounterClass.DISCARD.value
    if row.role is Role.RARE_ERROR:
        return "rare"
    return row.kind.value if limit_of(row) else None


def _names(rows: Iterable[Row]) -> str:
    return any_of(name for row in rows for name in row.names)


def _under_port(expression: str) -> str:
    joined = (
        f"{nested(expression)}\n"
        f"* on ({NODE}, interface) group_left (device, port) fabricwatch_interface_info"
    )
    # An interface without a port is its own subject.
    either = promql.join_subject(joined, "device", "port", "interface")
    pattern = "::(.+)|([^:]+:[0-9]+):.*"
    return f'label_replace({either}, "subject", "$1$2", "subject", "{pattern}")'


def _limits(rows: list[Row], site: Site) -> Iterator[Recording]:
    by_limit: dict[tuple[Threshold, CounterClass], list[Row]] = {}
    for row in rows:
        if threshold := limit_of(row):
            by_limit.setdefault((threshold, row.kind), []).append(row)
    if drops := [row for row in rows if row.role is Role.LINK_DROP]:
        yield _dropped_ports(drops)
    for (threshold, kind), alike in by_limit.items():
        expression = (
            f'{PORT_GROWTH}{{class="{kind}", counter=~{_names(alike)}}}\n'
            f">= {number(site.limit(threshold))}"
        )
        if kind is CounterClass.DISCARD:
            # A port discards all that is queued when its link goes down.
            expression += f"\nunless on ({PLACE}) {_PORT_DROPPED}"
        yield Recording(PORT_OVER_LIMIT, expression, {"threshold": threshold.name, "class": kind})


def _dropped_ports(drops: list[Row]) -> Recording:
    counted = f"max_over_time({PORT_GROWTH}{{counter=~{_names(drops)}}}[{WINDOW}])"
    seen = f"min_over_time(fabricwatch_rdma_port_active[{duration(2 * WINDOW_SECONDS)}]) == 0"
    either = f"{counted}\nor {promql.by_port(seen)}"
    return Recording(_PORT_DROPPED, f"group by ({PLACE}) {nested(either)}")


def _corrected_bits(site: Site) -> Recording:
    corrected, received = (
        nested(promql.grid_growth(f'{_ETHTOOL_TOTAL}{{counter="{name}"}}', WINDOW_SECONDS))
        for name in ("rx_corrected_bits_phy", "rx_bits_phy")
    )
    limit = number(site.limit(rdma.CORRECTED_BITS))
    too_many = f"{corrected}\n> on ({NODE}, interface) group_left () {limit} * {received}"
    labels = {"threshold": rdma.CORRECTED_BITS.name}
    return Recording(PORT_OVER_LIMIT, _under_port(too_many), labels)


def _largest_totals() -> str:
    """Name the likely counters when Prometheus did not see them grow."""
    kinds = any_of(row.kind for row in RDMA_ROWS if limit_of(row))
    totals = f"{_RDMA_TOTAL}{{instance=%q,device=%q,port=%q,class=~{kinds}}}"
    largest = lookup(f"sort_desc(topk(3, {totals} > 0))", "instance", "device", "port")
    each = '; {{ .Labels.counter }} has grown by {{ printf "%.0f" .Value }} in all'
    return f"{{{{ range {largest} }}}}{each}{{{{ end }}}}"


def _action_by_class(site: Site) -> str:
    """A link error explains the retries that come with it, so the first class that grew leads."""
    branches = []
    for kind, action in ACTIONS.items():
        grew = growth.counters_over_limit(PORT_OVER_LIMIT, site, f',class="{kind}"')
        branches.append(f"if {grew} }}}}{inert(action)}{{{{ else ")
    return f"{{{{ {''.join(branches)}}}}}{inert(RULE.action)}{{{{ end }}}}"
