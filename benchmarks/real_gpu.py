"""On a real GPU: how much the daemon slows a job, and its cost beside `nvidia-smi dmon`.

Needs PyTorch. Runs with and without the daemon alternate, in the order ABBA, so that a drift of
the card's temperature cancels out.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from benchmarks.rig import Scraper, cpu_seconds, family, pss_mib, report
from tests.support.daemon import running_daemon

SAMPLE_SECONDS = 5  # the default interval, so that each run holds one sample


def launch_bound():
    small = torch.zeros(256, device="cuda")
    return lambda: [small.add_(1) for _ in range(1000)]


def compute_bound():
    large = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return lambda: [large @ large for _ in range(10)]


def steps_per_second(step):
    steps, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SAMPLE_SECONDS:
        step()
        torch.cuda.synchronize()
        steps += 1
    return steps / elapsed


@contextmanager
def frozen(pid):
    """A stopped daemon does nothing, and spares each run the noise of a start."""
    processes = family(pid)
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in reversed(processes):
            process.resume()


def slowdown(step, pid, pairs):
    """Return the mean slowdown, and twice its standard error."""

    def alone():
        with frozen(pid):
            return steps_per_second(step)

    steps_per_second(step)
    losses = []
    for pair in range(pairs):
        if pair % 2:
            watched, unwatched = steps_per_second(step), alone()
        else:
            unwatched, watched = alone(), steps_per_second(step)
        losses.append(1 - watched / unwatched)
    return statistics.mean(losses), 2 * statistics.stdev(losses) / pairs**0.5


def beside_dmon(daemon, step, seconds):
    dmon = subprocess.Popen(["nvidia-smi", "dmon", "-d", "5"], stdout=subprocess.DEVNULL)
    pids, scraper = (daemon.process.pid, dmon.pid), Scraper(daemon.port)
    try:
        scraper.scrape()
        steps_per_second(step)
        before, started = [cpu_seconds(pid) for pid in pids], time.monotonic()
        for run in range(seconds // SAMPLE_SECONDS):
            steps_per_second(step)
            if run % 3 == 0:
                scraper.scrape()
        for name, pid, was in zip(("fabricwatch", "nvidia-smi dmon"), pids, before, strict=True):
            share = (cpu_seconds(pid) - was) / (time.monotonic() - started)
            rss = sum(process.memory_info().rss for process in family(pid)) / 2**20
            print(f"{name}: {share:.3%} of a core, {pss_mib(pid):.1f} MiB PSS, {rss:.1f} MiB RSS")
    finally:
        dmon.terminate()
        dmon.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10)
    pairs = parser.parse_args().pairs
    print(f"{torch.cuda.get_device_name()}, {psutil.cpu_count()} CPUs")
    loops = {"launch-bound": launch_bound(), "compute-bound": compute_bound()}
    met = True
    with tempfile.TemporaryDirectory() as name, running_daemon(Path(name), interval=None) as daemon:
        beside_dmon(daemon, loops["compute-bound"], 60)
        for kind, step in loops.items():
            mean, noise = slowdown(step, daemon.process.pid, pairs)
            figure = f"{mean:+.3%}, noise ±{noise:.3%}"
            met &= report(
                f"{kind} slowdown", figure, "0.1%, or the noise", mean < max(0.001, noise)
            )
        print("findings:", [finding["code"] for finding in daemon.findings()])
    return not met


if __name__ == "__main__":
    sys.exit(main())
