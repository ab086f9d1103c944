"""An ext4 file system on a loop device, so that every byte that reaches it is the daemon's."""

import os
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

SECTOR_BYTES = 512
# By default a page is written at the flusher's first round, of one in 5 s, after it is 30 s old.
# This machine may be set otherwise, so that pace is kept by hand.
WRITEBACK_SECONDS = 35


@contextmanager
def own_disk(folder):
    """Mount one at `folder`, and yield a count of its bytes written, journal included."""
    image, stop = folder.with_suffix(".img"), threading.Event()
    whole = "lazy_itable_init=0,lazy_journal_init=0"  # or the kernel would go on formatting it
    folder.mkdir()
    _run("mkfs.ext4", "-b", "4096", "-E", whole, image, "64M")
    _run("mount", "-o", "loop", image, folder)

    def write_back():
        while not stop.wait(WRITEBACK_SECONDS):
            _run("sync", "--file-system", folder)

    with ExitStack() as undo:
        undo.callback(_run, "umount", folder)
        flusher = threading.Thread(target=write_back)
        flusher.start()
        undo.callback(flusher.join)
        undo.callback(stop.set)
        folder.chmod(0o700)
        device = folder.stat().st_dev
        counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
        yield lambda: int(counts.read_text().split()[6]) * SECTOR_BYTES


def _run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
