"""What the alerts on counter growth share.

Prometheus works out growth from the totals as the agent does. Groups of their own record which
counters are over their limit, and one alert for each device lasts until the quiet period is over.
"""

from agent.checks.counters import WINDOW_SECONDS
from agent.checks.finding import Rule
from agent.export.alerts.model import Site, alert_name
from agent.export.alerts.promql import NODE, duration, nested
from agent.export.alerts.wording import lookup

PLACE = f"{NODE}, subject"
WINDOW = duration(WINDOW_SECONDS)


def held(record: str, site: Site, seconds_spent: float = WINDOW_SECONDS) -> str:
    """Growth is still recorded for a while after it ends, which counts towards the quiet period."""
    rest = duration(site.config.quiet_period_seconds - seconds_spent)
    # A short rest can fall between two passes of the group that records.
    return f"max_over_time({record}[{rest}]) or {record}"


def whole_episode(site: Site) -> str:
    return duration(site.config.quiet_period_seconds + WINDOW_SECONDS)


def first_of(*expressions: str) -> str:
    return f"\nor on ({PLACE}) ".join(expressions)


def while_blind(rule: Rule, collector: str, *own_labels: str) -> str:
    """Keep an alert that fires while the totals are missing, or their return would page again."""
    dropped = ", ".join(("alertname", "alertstate", "code", "scope", *own_labels))
    # For a window longer, since the counters' groups need a pass of their own to catch up.
    stale = f'fabricwatch_collector_stale{{collector="{collector}"}}'
    blind = f"min_over_time(up[{WINDOW}]) == 0 or max_over_time({stale}[{WINDOW}]) == 1"
    return nested(
        f'group without ({dropped}) (ALERTS{{alertname="{alert_name(rule.code)}"}})\n'
        f"and on ({NODE}) ({blind})"
    )


def counters_over_limit(record: str, site: Site, more_matchers: str = "") -> str:
    """A template's query for the counters behind an alert, largest growth first."""
    series = f"{record}{{instance=%q,subject=%q{more_matchers}}}[{whole_episode(site)}]"
    return lookup(f"sort_desc(max by (counter) (max_over_time({series})))", "instance", "subject")


def what_grew(record: str, site: Site, otherwise: str = "") -> str:
    each = '; {{ .Labels.counter }} grew by {{ printf "%.0f" .Value }} in a minute'
    rest = otherwise and "{{ else }}" + otherwise
    return f"{{{{ range {counters_over_limit(record, site)} }}}}{each}{rest}{{{{ end }}}}"
