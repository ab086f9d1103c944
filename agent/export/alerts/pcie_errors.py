"""The alert on growing AER counters."""

from agent.checks.catalogue import pcie
from agent.checks.counters import WINDOW_SECONDS
from agent.checks.finding import Severity, Threshold
from agent.export.alerts import growth
from agent.export.alerts.findings import FINDING
from agent.export.alerts.growth import WINDOW
from agent.export.alerts.model import Alert, Group, Recording, Site, alert_name
from agent.export.alerts.promql import copy_label, number, on_grid
from agent.export.alerts.wording import finding_annotations
from collectors.pcie.aer import CORRECTABLE, FATAL, NONFATAL

RULE = pcie.PCIE_ERRORS_GROWING
_OVER_LIMIT = "fabricwatch:pcie_errors:over_limit"
# Growth waits for the clock's minute to end, and then for the group's next pass.
_LAG_SECONDS = 2 * WINDOW_SECONDS


def counter_groups(site: Site) -> list[Group]:
    """These are the most numerous counters, and the agent reads them only once a minute.

    So each is selected once, for its growth in the last whole minute of the clock.
    """

    def over(counter: str, threshold: Threshold, severity: Severity, role: str = "") -> Recording:
        total = f'fabricwatch_pcie_errors_total{{severity="{counter}"{role}}}'
        minutes = on_grid(total, WINDOW_SECONDS, WINDOW_SECONDS)
        grown = f"idelta({minutes}) > 0\n>= {number(site.limit(threshold))}"
        labels = {"counter": counter, "threshold": threshold.name, "severity": severity}
        return Recording(_OVER_LIMIT, copy_label(grown, "subject", "address"), labels)

    rules = {
        CORRECTABLE: (over(CORRECTABLE, pcie.CORRECTABLE_PER_MINUTE, Severity.WARNING),),
        NONFATAL: (over(NONFATAL, pcie.NONFATAL_PER_MINUTE, Severity.WARNING),),
        FATAL: (
            over(FATAL, pcie.FATAL_PER_MINUTE, Severity.WARNING, ', role="other"'),
            over(FATAL, pcie.FATAL_PER_MINUTE, Severity.CRITICAL, ', role!="other"'),
        ),
    }
    return [Group(f"fabricwatch.pcie_{name}", each, WINDOW) for name, each in rules.items()]


def alert(site: Site) -> Alert:
    # The finding counts as well, because the agent also has each GPU's own view of its link.
    worst_first = []
    for severity in (Severity.CRITICAL, Severity.WARNING):
        over_limit = growth.held(f'{_OVER_LIMIT}{{severity="{severity}"}}', site, _LAG_SECONDS)
        worst_first += [
            f"group without (address, role, counter, threshold) ({over_limit})",
            f'group without (code, scope) ({FINDING}{{code="{RULE.code}", severity="{severity}"}})',
        ]
    return Alert(
        alert=alert_name(RULE.code),
        expr=growth.first_of(*worst_first, growth.while_blind(RULE, "pcie")),
        labels={"code": RULE.code, "severity": "{{ $labels.severity }}", "scope": RULE.scope},
        annotations=finding_annotations(RULE, site, growth.what_grew(_OVER_LIMIT, site)),
    )
