"""Each alert fires when it should, and stays quiet when it must."""

import pytest

from agent.checks.catalogue import RULES
from agent.checks.rdma.errors import ACTIONS
from agent.export.alerts.files import rule_groups
from agent.export.alerts.model import Alert, Site
from agent.export.alerts.views import RAILS_BAD
from collectors.counters import CounterClass
from tests.alerts.promtool import case, counter, finding, never, run, series

GROWING, PCIE = "rdma_errors_growing", "pcie_errors_growing"
EVIDENCE = "`fabricwatch status` on the node has the evidence."
BURST = "0x8 500x100"  # at 2m15s


def ethtool(name, kind, values, port="1"):
    device = "mlx5_3" if port else ""
    return [
        series("ethtool_events_total", values, interface="rail3", counter=name, kind=kind),
        series("interface_info", "1x100", interface="rail3", device=device, port=port),
    ]


def fec(corrected_each_scrape):
    bits = ethtool("rx_bits_phy", "traffic", "0+1000000000x40")
    return [bits[0], *ethtool("rx_corrected_bits_phy", "link", f"0+{corrected_each_scrape}x40")]


def aer(severity, values, role="gpu"):
    return series("pcie_errors_total", values, address="0000:18:00.0", role=role, severity=severity)


def agent(values="1x100", up="1x100", node="n1"):
    return [series("up", up, node), series("collector_success", values, node, collector="rdma")]


def typed(node, node_type="8x H100", shape="aa", driver="580", firmware="28.40"):
    return [
        series("node_info", "1x100", node, node_type=node_type),
        series("topology_info", "1x100", node, shape=shape),
        series("versions_info", "1x100", node, driver=driver, hca_firmware=firmware),
    ]


def beside_two_siblings(**traits):
    return [*typed("n1"), *typed("n2"), *typed("n3", **traits)]


def down(node, subject="mlx5_3:1"):
    return finding("rdma_port_down", "1x100", node, subject, "critical")


def selftests(idle):
    return [
        series("selftest_idle_seconds", idle),
        series("selftest_interval_seconds", "3600x100"),
        series("selftest_age_seconds", "900000x100", test="host_copy"),
    ]


def last_success(values):
    return series("collector_last_success_timestamp_seconds", values, collector="rdma")


STALE = series("collector_stale", "1x100", collector="gpu")
SYMBOLS = counter("symbol_error", "link", BURST)
DISCARDS = counter("port_xmit_discards", "discard", BURST)

# By alert: cases in which it fires, and cases in which nothing may.
CASES = {
    GROWING: [
        case("a burst", [SYMBOLS], {"2m": [], "3m": [GROWING], "16m": [GROWING], "18m": []}),
        case(
            "one cable: three counters, its interface and the finding",
            [
                SYMBOLS,
                counter("port_rcv_errors", "link", BURST),
                counter("packet_seq_err", "retry", BURST),
                *ethtool("rx_crc_errors_phy", "link", BURST),
                finding(GROWING, "_x9 1x50"),
            ],
            {"3m": ["mlx5_3:1"], "10m": ["mlx5_3:1"]},
            by="subject",
        ),
        case(
            "no port", ethtool("rx_crc_errors_phy", "link", BURST, ""), {"3m": ["rail3"]}, "subject"
        ),
        case(
            "of a device",
            [counter("symbol_error", "link", BURST, port="")],
            {"3m": ["mlx5_3"]},
            "subject",
        ),
        case("FEC", fec(20000), {"3m": ["mlx5_3:1"]}, "subject"),
        case(
            "a young series", [counter("symbol_error", "link", "_ _ 7 7 50x9")], {"1m": [GROWING]}
        ),
        case(
            "scraped once a minute",
            [counter("symbol_error", "link", "_ 0 _x3 0 _x3 50 _x3 50")],
            {"3m": [GROWING]},
        ),
        case(
            "growth that only the agent saw",
            [
                counter("symbol_error", "link", "0x4 stale _x20 900x20"),
                finding(GROWING, "_x26 1x20"),
            ],
            {"5m": [], "8m": [GROWING]},
        ),
        case(
            "the agent is away for longer than the quiet period",
            [counter("symbol_error", "link", "0x8 500x4 stale"), series("up", "1x13 0x80 1x9")],
            {"22m": [GROWING], "25m": []},
        ),
        case(
            "a burst during a failed scrape",
            [counter("symbol_error", "link", "0x9 stale 50x9")],
            {"3m": [GROWING]},
        ),
        case(
            "just the limit, over a whole minute",
            [counter("packet_seq_err", "retry", "0+5x40")],
            {"3m": [GROWING]},
        ),
        case(
            "discards beside a port that is down",
            [DISCARDS, series("rdma_port_active", "0x40", device="mlx5_3", port="2")],
            {"3m": [GROWING]},
        ),
        never(
            "a trickle over a failed scrape",
            [counter("symbol_error", "link", "0+2x7 stale 18+2x40")],
        ),
        never("FEC at its usual rate", fec(100)),
        never("first scrape", [counter("symbol_error", "link", "_x6 9000x40")]),
        never("restart", [counter("symbol_error", "link", "9000x6 stale _ _ 9000x40")]),
        never("lost state", [counter("symbol_error", "link", "9000x6 0x40")]),
        never("total falls back", [counter("symbol_error", "link", "9000x6 8000x40")]),
        never("a trickle", [counter("symbol_error", "link", "0+2x40")]),
        never("a trickle over a gap", [counter("symbol_error", "link", "0+2x4 stale _x8 28+2x40")]),
        never("congestion", [counter("port_xmit_wait", "congestion", "0+90000x40")]),
        never("unknown counter", [counter("new_error", "other", "0+90000x40")]),
        never("another driver's meaning", [counter("req_rx_pkt_seq_err", "application", BURST)]),
        never("discards of a link drop", [DISCARDS, counter("link_downed", "link", "0x8 1x40")]),
        never(
            "discards of an unused port",
            [DISCARDS, series("rdma_port_active", "0x40", device="mlx5_3", port="1")],
        ),
    ],
    PCIE: [
        case(
            "correctable", [aer("correctable", BURST)], {"3m": ["warning"], "18m": []}, "severity"
        ),
        case(
            "fatal, among others",
            [
                aer("correctable", BURST),
                aer("fatal", "0x8 1x40"),
                finding(PCIE, "_x9 1x30", subject="0000:18:00.0", severity="critical"),
            ],
            {"4m": ["critical"]},
            "severity",
        ),
        case(
            "fatal elsewhere", [aer("fatal", "0x8 1x40", "other")], {"3m": ["warning"]}, "severity"
        ),
        never("old errors, and a restart", [aer("fatal", "3x6 stale _ 3x40")]),
        never("first scrape", [aer("fatal", "_x6 3x40")]),
        never("total falls back", [aer("correctable", "9000x6 8000x40")]),
        never("a trickle over a gap", [aer("correctable", "0+2x6 stale _x2 20+2x40")]),
        never("a few", [aer("correctable", "0+1x40")]),
    ],
    "agent_down": [
        case("stops", agent("1x4 stale", "1x4 0x100"), {"5m": [], "20m": ["agent_down"]}),
        case("never came", [*agent(), series("up", "0x100", "n2")], {"6m": ["n2"]}, "instance"),
        never("restart", agent("1x4 stale _x6 1x40", "1x4 0x6 1x40"), "10m"),
        never("another exporter", [*agent(), series("up", "1x4 0x40", job="node")], "10m"),
        never(
            "another pod of a shared scrape job",
            [*agent(), series("up", "1x40", "web"), series("up", "0x40", "db")],
            "10m",
        ),
    ],
    "collector_stale": [
        case("stale", [STALE], {"1m": [], "3m": ["collector_stale"]}),
        case("the loop hangs", [last_success("1000x100")], {"8m": ["collector_stale"]}),
        case("never a sample", agent("0x40"), {"1m": [], "3m": ["collector_stale"]}),
        *(
            case("explained", [STALE, finding(code, "1x40", subject=subject)], {"5m": [code]})
            for code, subject in (
                ("collector_failing", "gpu"),
                ("gpu_unresponsive", "nvml"),
                ("gpu_missing", "0000:18:00.0"),
            )
        ),
        never("start", [series("collector_stale", "1x3 0x40", collector="gpu")]),
        never("a node whose clock is far behind", [last_success("1+15x100")], "8m"),
        never("some samples fail", [*agent("0x40"), last_success("1+15x40")], "8m"),
    ],
    "selftests_overdue": [
        case("idle for hours", selftests("11000+15x100"), {"11m": ["selftests_overdue"]}),
        never("busy for ten days", selftests("20x100"), "15m"),
    ],
    "node_differs": [
        *(
            case(name, beside_two_siblings(**{name: "odd"}), {"9m": [], "16m": ["n3"]}, "instance")
            for name in ("shape", "driver", "firmware")
        ),
        case(
            "a lost GPU has its own alert",
            [*beside_two_siblings(shape="bb"), finding("gpu_missing", "1x100", "n3", "gpu")],
            {"16m": ["gpu_missing"]},
        ),
        case(
            "a restart with a slow NVML does not end it",
            [
                *typed("n1"),
                *typed("n2"),
                *agent("1x63 0x2 1x20", node="n3"),
                series("node_info", "1x100", "n3", node_type="8x H100"),
                series("topology_info", "1x63 stale _x4 1x20", "n3", shape="bb"),
            ],
            {"17m": ["node_differs"], "18m": ["node_differs"]},
        ),
        never("another type", beside_two_siblings(node_type="4x A100", driver="550"), "16m"),
        never("not known", beside_two_siblings(driver=""), "16m"),
        never("no majority", [*typed("n1"), *typed("n2", driver="550")], "16m"),
    ],
    "rail_bad_on_many_nodes": [
        case(
            "down here, errors there",
            [down("n1"), down("n2"), counter("symbol_error", "link", BURST, "n3")],
            {
                "2m": 2 * ["rdma_port_down"],
                "4m": [*2 * ["rdma_port_down"], GROWING, "rail_bad_on_many_nodes"],
            },
        ),
        case(
            "different rails",
            [down(f"n{n}", f"mlx5_{n}:1") for n in range(3)],
            {"2m": 3 * ["rdma_port_down"]},
        ),
        case(
            "three bad cables among 500 nodes",
            [
                *(down(f"n{n}") for n in range(3)),
                *(each for n in range(500) for each in agent("1x9", "1x9", f"n{n}")),
            ],
            {"2m": 3 * ["rdma_port_down"]},
        ),
    ],
}


@pytest.mark.parametrize("code", CASES)
def test_an_alert_fires_and_stays_quiet(tmp_path, code):
    run(tmp_path, CASES[code])


def test_every_alert_is_tested_and_complete():
    alerts = [
        rule for group in rule_groups(Site()) for rule in group.rules if isinstance(rule, Alert)
    ]
    linked = [alert.annotations["runbook_url"].partition("#")[2] for alert in alerts]

    assert sorted(linked) == sorted({*RULES, *CASES})
    for alert in alerts:
        assert alert.labels["severity"]
        assert alert.annotations["summary"]
        assert alert.annotations["action"]


def test_each_finding_gives_one_alert_which_outlasts_its_agent_and_no_more(tmp_path):
    def findings(values):
        return [
            finding(code, values, severity=rule.severity, scope=rule.scope)
            for code, rule in RULES.items()
        ]

    every = list(RULES)
    # These wait for the counters' groups, or the agent's return would resolve and repeat them.
    from_totals = ["rdma_errors_growing", "pcie_errors_growing"]
    run(
        tmp_path,
        [
            case("holds", findings("_x5 1x7 stale"), {"1m": [], "3m": every, "4m": []}),
            case(
                "the agent is away",
                [*findings("1x4 stale"), series("up", "1x4 0x28 1x12")],
                {"2m": every, "8m": every, "9m": from_totals, "10m": []},
            ),
            case(
                "a restart after it cleared",
                [*findings("1x2 stale"), series("up", "1x6 0x4 1x9")],
                {"2m": [], "3m": []},
            ),
            never("a port that was never cabled", [series("rdma_port_active", "0x40", port="1")]),
        ],
    )


def test_a_rail_s_bad_ports_are_each_counted_once(tmp_path):
    ports = [
        series("rdma_port_active", "1x9", node, device=f"mlx5_{rail}", port="1")
        for node in ("n1", "n2", "n3")
        for rail in (2, 3)
    ]
    findings = [
        down("n1"),
        finding("rdma_link_flapping", "1x9", "n1"),
        finding("rdma_link_flapping", "1x9", "n2"),
        finding("rdma_counter_saturated", "1x9", "n3", severity="info"),
        finding("rdma_link_flapping", "1x9", "n3", "mlx5_9:1"),
    ]
    samples = [
        {"labels": f'{RAILS_BAD}{{subject="{rail}"}}', "value": count}
        for rail, count in {"mlx5_2:1": 0, "mlx5_3:1": 2, "mlx5_9:1": 1}.items()
    ]
    checks = [{"expr": RAILS_BAD, "eval_time": "1m", "exp_samples": samples}]

    run(
        tmp_path,
        [{"interval": "15s", "input_series": ports + findings, "promql_expr_test": checks}],
    )


def said(inputs, name, time, labels, annotations):
    expected = {"exp_labels": {"job": "any name", **labels}, "exp_annotations": annotations}
    checks = [{"eval_time": time, "alertname": name, "exp_alerts": [expected]}]
    return {"interval": "15s", "input_series": inputs, "alert_rule_test": checks}


def test_what_alerts_say(tmp_path):
    def about(code, inputs, severity, summary, action, **labels):
        name = "Fabricwatch" + code.title().replace("_", "")
        labels |= {"instance": "n1", "code": code, "scope": "node", "severity": severity}
        annotations = {
            "summary": summary,
            "action": action,
            "description": f"{RULES[code].meaning} {EVIDENCE}",
            "runbook_url": f"docs/findings.md#{code}",
        }
        return said(inputs, name, "4m", labels, annotations)

    port = {"subject": "mlx5_3:1", "device": "mlx5_3", "port": "1"}
    hurt = series("finding_jobs_info", "1x40", code=GROWING, subject="mlx5_3:1", job_keys="slurm-7")
    retries = counter("packet_seq_err", "retry", "0x8 30x40")
    begins = f"n1 mlx5_3:1: {RULES[GROWING].title}; "
    run(
        tmp_path,
        [
            about(
                GROWING,
                [retries, hurt],
                "warning",
                f"{begins}packet_seq_err grew by 30 in a minute; hurts job slurm-7",
                ACTIONS[CounterClass.RETRY],
                **port,
            ),
            about(
                GROWING,
                [retries, SYMBOLS],
                "warning",
                f"{begins}symbol_error grew by 500 in a minute;"
                " packet_seq_err grew by 30 in a minute",
                ACTIONS[CounterClass.LINK],
                **port,
            ),
            about(
                GROWING,
                [
                    counter("symbol_error", "link", "500x40"),
                    counter("port_xmit_wait", "congestion", "9000x40"),
                    finding(GROWING, "1x40"),
                ],
                "warning",
                f"{begins}symbol_error has grown by 500 in all",
                RULES[GROWING].action,
                **port,
            ),
            about(
                PCIE,
                [aer("fatal", "0x8 1x40")],
                "critical",
                f"n1 0000:18:00.0: {RULES[PCIE].title}; fatal grew by 1 in a minute",
                "This case is critical: drain the node now, and follow `fabricwatch status` on the"
                f" node. When it is warning: {RULES[PCIE].action}",
                subject="0000:18:00.0",
            ),
        ],
    )
