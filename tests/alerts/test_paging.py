"""From a counter to a page: three real agents, Prometheus, Alertmanager and a webhook."""

import pytest

from agent.demo.node import SimulatedNode
from agent.export.alerts import promql
from tests.support.command import eventually, fabricwatch
from tests.support.prometheus import Alertmanager, PrometheusServer, webhook

NAMES = ("node1", "node2", "node3")
# No shorter than the window in which growth is counted, which is what this test waits for.
CONFIG = "quiet_period_seconds = 60\nintervals.rdma = 0.5"


class Cluster:
    def __init__(self, folder, start_daemon):
        self._folder, self._start_daemon = folder, start_daemon
        self.nodes = {name: SimulatedNode(folder / name, 4, hostname=name) for name in NAMES}
        for node in self.nodes.values():
            node.grow(2, "symbol_error", 4000)  # from before the agent's time
            node.set_link(3, up=False)  # never cabled
        self.agents = {name: self._start(name) for name in NAMES}
        self.targets = {name: f"127.0.0.1:{agent.port}" for name, agent in self.agents.items()}

    def restart(self, prometheus):
        """Kill all agents, and bring them back once Prometheus has missed them."""
        for agent in self.agents.values():
            agent.kill()
        eventually(lambda: len(prometheus.query("fabricwatch:agent_up == 0")) == len(NAMES))
        self.agents = {name: self._start(name, agent.port) for name, agent in self.agents.items()}
        self.settle(prometheus)

    def reset_counters(self, prometheus):
        for node in self.nodes.values():
            for rail in range(node.rails):
                node.write(node.counter(rail, "symbol_error"), 0)
        self.settle(prometheus)

    def settle(self, prometheus):
        for agent in self.agents.values():
            agent.wait_for_sample("rdma")
        prometheus.wait_for_pass(len(NAMES))

    def _start(self, name, port=None):
        return self._start_daemon(
            root=self.nodes[name].root,
            state_dir=self._folder / f"{name}-state",
            collectors="rdma,pcie,topology",
            interval=None,
            config=CONFIG,
            port=port,
        )


@pytest.mark.timeout(400)
def test_one_fault_gives_one_page_and_restarts_give_none(tmp_path, start_daemon):
    cluster = Cluster(tmp_path, start_daemon)
    rules = tmp_path / "rules.yml"
    rules.write_text(fabricwatch("rules", "--config", cluster.agents["node1"].config_file).stdout)
    with (
        webhook() as hook,
        Alertmanager(tmp_path / "alertmanager", hook) as alertmanager,
        PrometheusServer(
            tmp_path / "prometheus",
            cluster.targets,
            rules=rules,
            alertmanager=alertmanager,
            interval="1s",
        ) as prometheus,
    ):
        cluster.settle(prometheus)
        # Growth is read on a grid, which must hold the total from before the fault.
        totals = promql.on_grid('fabricwatch_rdma_events_total{instance="node2"}', 5, 5)
        eventually(lambda: prometheus.query(f"count_over_time({totals})"))
        assert not prometheus.query("ALERTS")

        cluster.nodes["node2"].grow(1, "symbol_error", 300)

        (page,) = eventually(lambda: hook.received)
        (alert,) = page["alerts"]
        finding = cluster.agents["node2"].wait_for_finding("rdma_errors_growing", "mlx5_1:1")
        assert (page["receiver"], page["status"]) == ("pager", "firing")
        assert alert["annotations"]["summary"].startswith("node2 mlx5_1:1: ")
        assert "symbol_error grew by 300" in alert["annotations"]["summary"]
        assert alert["annotations"]["action"] == finding["action"]
        assert alert["labels"]["severity"] == finding["severity"]
        assert alert["labels"]["rack"] == "r1"

        cluster.restart(prometheus)
        cluster.reset_counters(prometheus)

        eventually(lambda: hook.received[-1]["status"] == "resolved", 120)
        assert cluster.agents["node2"].wait(lambda: not cluster.agents["node2"].findings())

        cluster.restart(prometheus)

        assert [each["status"] for each in hook.received] == ["firing", "resolved"]
        (fired,) = prometheus.query('count_over_time(ALERTS{alertstate="firing"}[1h])')
        assert fired.labels["instance"] == "node2"
        assert not prometheus.query('ALERTS{alertstate="firing"}')
        assert not prometheus.broken_rules()
