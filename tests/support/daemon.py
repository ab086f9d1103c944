"""The real daemon, as a process on loopback."""

import http.client
import json
import os
import subprocess
import time
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import COMMAND, eventually, fabricwatch, free_port


class Daemon:
    """`config` is TOML text, `env` adds to the environment, and the rest become flags."""

    def __init__(
        self,
        folder,
        *arguments,
        state_dir,
        root=None,
        collectors=None,
        interval=0.2,
        config="",
        env=None,
        port=None,
        **popen_options,
    ):
        folder.mkdir(parents=True, exist_ok=True)
        self.state_dir = state_dir
        self.port = port or free_port()
        self.config_file = folder / "config.toml"
        self.config_file.write_text(config)
        self._log_file = folder / "log"
        flags = {
            "--listen": f"127.0.0.1:{self.port}",
            "--state-dir": state_dir,
            "--config": self.config_file,
            "--root": root,
            "--collectors": collectors,
            "--interval": interval,
        }
        words = [str(word) for pair in flags.items() if pair[1] is not None for word in pair]
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "run", *words, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
                **popen_options,
            )

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def events(self, name):
        """The structured log's records with this event name."""
        records = [json.loads(line) for line in self.log.splitlines() if line.startswith("{")]
        return [record for record in records if record["event"] == name]

    def get(self, path, headers=None):
        """Return the response, with its content in `body`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)
        try:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            response.body = response.read()
            return response
        finally:
            connection.close()

    def health(self):
        return json.loads(self.get("/health").body)

    def findings(self, code=None, subject=None):
        return [
            finding
            for finding in self.health()["findings"]
            if code in (None, finding["code"]) and subject in (None, finding["subject"])
        ]

    def series(self, name=None, **labels):
        """The samples of one scrape that have this name and these labels."""
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        return [
            sample
            for family in families
            for sample in family.samples
            if name in (None, sample.name) and labels.items() <= sample.labels.items()
        ]

    def value(self, name, **labels):
        """The value of the one series that matches, or None."""
        samples = self.series(name, **labels)
        assert len(samples) <= 1, samples
        return samples[0].value if samples else None

    def command(self, *arguments, **options):
        return fabricwatch(*arguments, "--state-dir", self.state_dir, **options)

    def wait(self, probe, timeout=30):
        return eventually(probe, timeout, lambda: f"{self.health()}\n{self.log}")

    def wait_for_finding(self, code, subject=None, timeout=30):
        return self.wait(lambda: self.findings(code, subject), timeout)[0]

    def wait_for_sample(self, collector, timeout=30):
        """Wait for a sample that began after this call."""
        name = "fabricwatch_collector_last_success_timestamp_seconds"
        for _ in range(2):
            now = time.time()
            self.wait(lambda now=now: (self.value(name, collector=collector) or 0) > now, timeout)

    def wait_until_serving(self, timeout=90):
        def serving():
            assert self.process.poll() is None, self.log
            return '"event":"started"' in self.log

        eventually(serving, timeout, lambda: self.log)

    def stop(self):
        self.process.terminate()
        return self.process.wait(timeout=20)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        try:
            self.stop()
        finally:
            self.kill()


@contextmanager
def running_daemon(folder, **options):
    """Yield a daemon that has sampled everything once."""
    daemon = Daemon(folder / "daemon", state_dir=folder / "state", **options)
    try:
        daemon.wait_until_serving()
        daemon.wait(lambda: daemon.health()["status"] != "unknown")
        yield daemon
    finally:
        daemon.close()
