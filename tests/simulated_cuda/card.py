"""The state of the simulated card, and the counts that tests read."""

import os
from collections import Counter
from contextlib import contextmanager


class Card:
    """One for each process.

    Attributes:
        counts: How many of each "launch", "replay", "upload", "download" and "wait" there were.
        faults: What would have corrupted a real card's state, without raising an error.
        capture: The graph that is being captured, if any.
    """

    def __init__(self):
        self.counts, self.faults = Counter(), []
        self.capture, self.sync_debug_mode = None, 0
        self.started_in = None  # a process id

    def start(self):
        self.started_in = self.started_in or os.getpid()
        if self.started_in != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    def wait(self):
        """Note that the host waits for the card."""
        self.counts["wait"] += 1
        self.forbid_in_capture("wait for the device")
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    def transfer(self, direction, blocks):
        self.counts[direction] += 1
        self.forbid_in_capture("copy between the host and the device")
        if blocks:
            self.wait()

    def forbid_in_capture(self, action):
        if self.capture is not None:
            raise RuntimeError(f"Cannot {action} when a stream is capturing")

    @contextmanager
    def counting(self):
        """Yield a counter that, after the block, holds what the block did."""
        before, counted = self.counts.copy(), Counter()
        yield counted
        counted.update(self.counts - before)


card = Card()
