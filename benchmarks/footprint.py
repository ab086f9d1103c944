"""All collectors at their default intervals on a busy node, scraped every 15 s."""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from agent.demo.node import SimulatedNode
from benchmarks.rig import (
    Scraper,
    busy_node,
    cpu_seconds,
    family,
    lab_tree,
    pss_mib,
    report,
)
from tests.support.daemon import running_daemon

SCRAPE_SECONDS = 15
WARM_UP_SCRAPES = 2


class Subject:
    def __init__(self, stack, make_tree, rails, jobs):
        # Not in /tmp, which may be in memory, where nothing counts as a write to disk.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        root = make_tree(folder / "node")
        nvml = stack.enter_context(busy_node(folder, root, rails, jobs))
        self.daemon = stack.enter_context(
            running_daemon(folder, root=root, interval=None, env=nvml.env)
        )
        self.pid = self.daemon.process.pid
        self.scraper = Scraper(self.daemon.port)
        self.scraper.scrape()
        self.samples = []

    def scrape(self):
        self.scraper.scrape()
        processes = family(self.pid)
        self.samples.append(
            {
                "time": time.monotonic(),
                "cpu": cpu_seconds(self.pid),
                "written": psutil.Process(self.pid).io_counters().write_bytes,
                "pss": pss_mib(self.pid),
                # PSS also moves when other programs map the same libraries; this does not.
                "heap": sum(_anonymous_mib(process) for process in processes),
                "descriptors": sum(process.num_fds() for process in processes),
                "threads": sum(process.num_threads() for process in processes),
            }
        )

    def rate(self, name):
        first, last = self.samples[WARM_UP_SCRAPES], self.samples[-1]
        return (last[name] - first[name]) / (last["time"] - first["time"])

    def check_seconds(self):
        started = time.perf_counter()
        self.daemon.command("check")
        return time.perf_counter() - started


def _anonymous_mib(process):
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 2**20


def judge(jobless, node, small, large):
    per_day = node.rate("written") * 86400 / 1e6
    pss = max(sample["pss"] for sample in node.samples)
    series = len(node.daemon.series())
    factor = large.rate("cpu") / small.rate("cpu")
    check = statistics.median(node.check_seconds() for _ in range(11))
    codes = [finding["code"] for each in (node, small, large) for finding in each.daemon.findings()]
    for name in ("heap", "descriptors", "threads"):
        marks = (WARM_UP_SCRAPES, len(node.samples) // 2, -1)
        print(
            name,
            "at the start, middle and end:",
            *(f"{node.samples[at][name]:.1f}" for at in marks),
        )
    return [
        *(
            report(f"CPU, {name}", f"{share:.2%} of a core", "0.5%", share <= 0.005)
            for name, share in (("no job", jobless.rate("cpu")), ("two jobs", node.rate("cpu")))
        ),
        report("memory, with children", f"{pss:.1f} MiB PSS", "80 MiB", pss <= 80),
        report("series", series, "2,000", series <= 2000),
        report("disk writes", f"{per_day:.1f} MB a day", "50 MB", per_day <= 50),
        report(
            "ten times the devices, logs and jobs", f"{factor:.1f} times the CPU", 10, factor <= 10
        ),
        report("`check` against the daemon", f"{check * 1e3:.0f} ms", "200 ms", check <= 0.2),
        report("findings on the healthy nodes", codes, "none", not codes),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=3, help="30 makes it a soak")
    scrapes = WARM_UP_SCRAPES + 1 + round(parser.parse_args().minutes * 60 / SCRAPE_SECONDS)
    with ExitStack() as stack:
        subjects = [
            Subject(stack, lab_tree, rails=8, jobs=0),
            Subject(stack, lab_tree, rails=8, jobs=2),
            Subject(stack, lambda root: SimulatedNode(root, 6).root, rails=6, jobs=2),
            Subject(stack, lambda root: SimulatedNode(root, 60).root, rails=60, jobs=20),
        ]
        for _ in range(scrapes):
            time.sleep(SCRAPE_SECONDS)
            for subject in subjects:
                subject.scrape()
        return not all(judge(*subjects))


if __name__ == "__main__":
    sys.exit(main())
