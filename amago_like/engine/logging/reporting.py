"""The console: a run's messages, its warnings, its progress bars and a chart of its scores."""

import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO, TypeVar

from tqdm.auto import tqdm

from amago_like.envs.vector.histories import OVERALL_RETURN
from amago_like.errors import AmagoWarning
from amago_like.system.redaction import redact

T = TypeVar("T")
SCORE, MARGIN = "Score", "Score Margin (95%)"
_SECONDS_BETWEEN_SCORES, _SECONDS_BETWEEN_LOGGED_BARS = 10.0, 30.0
_MAX_SCORE_LINES, _SHARE_WIDTH = 20, 40
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"


def print_line(text: str, stream: TextIO | None = None) -> None:
    """Print above any progress bar, by default to standard output.

    A run must still save its checkpoint when its output fails, as it does once Ctrl-C has ended
    `tee`, or when the disk is full. So such a stream is pointed at the null device.
    """
    stream = stream or sys.stdout
    try:
        tqdm.write(text + "\n", stream, end="")
        stream.flush()
    except OSError as error:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            print_line(f"warning: Cannot print ({error.strerror}). The run goes on.", sys.stderr)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(self.format(record))


_logger = logging.getLogger("amago_like")
_logger.addHandler(_ConsoleHandler())
_logger.setLevel(_logger.level or logging.INFO)
_logger.propagate = False  # or a script that calls `logging.basicConfig` would see each line twice


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show this library's warnings as one line each, without the place in the code."""
    with warnings.catch_warnings():
        show_usual = warnings.showwarning

        def show(message: Any, category: type[Warning], *place: Any) -> None:
            if issubclass(category, AmagoWarning):
                print_line(f"warning: {message}", sys.stderr)
            else:
                show_usual(message, category, *place)

        warnings.showwarning = show  # type: ignore[assignment]
        yield


class _BarAsLines:
    """A file for tqdm that prints each state of a bar as a line, with no carriage return."""

    def write(self, text: str) -> None:
        if text.strip():
            print_line(text.strip(), sys.stderr)


def _progress_bar(**options: Any) -> tqdm:
    """Return a bar in a terminal or a notebook. A log file gets a line now and then instead."""
    options |= {"miniters": 0, "smoothing": 0}
    bar = tqdm(disable=None, dynamic_ncols=True, mininterval=0.25, **options)
    if not bar.disable:
        return bar
    return tqdm(file=_BarAsLines(), mininterval=_SECONDS_BETWEEN_LOGGED_BARS, **options)


class Console:
    """Shows a run's messages and progress. It is silent unless it is `enabled`."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar: tqdm | None = None
        self._latest_scores: dict[str, float] = {}
        self._score_printed_at = 0.0

    def say(self, text: str) -> None:
        """Send a line to the logger "amago_like", with its secrets hidden."""
        if self._enabled:
            _logger.info(redact(text))

    def counting(self, items: Iterable[T], work: str, unit: str) -> Iterable[T]:
        """Iterate over the items, with a bar if that takes a while."""
        if not self._enabled:
            return items
        return _progress_bar(iterable=items, desc=work, unit=f" {unit}", delay=2)

    @contextmanager
    def counting_episodes(self, total: int | None, shown: bool) -> Iterator[Callable[[int], Any]]:
        """Yield a function that counts finished episodes, with a bar if they take a while."""
        if not (self._enabled and shown):
            yield lambda _: None
            return
        bar = _progress_bar(desc="Evaluating", total=total, unit=" episodes", delay=2, leave=False)
        with bar:
            yield bar.update

    @contextmanager
    def showing_progress(self, share_done: Callable[[], float]) -> Iterator[None]:
        """Show the run's progress bar during the block."""
        if not self._enabled:
            yield
            return
        self._share_done = share_done
        self._bar = _progress_bar(total=1.0, initial=share_done(), bar_format=_BAR_FORMAT)
        try:
            yield
        finally:
            self.tick()
            self._bar.close()
            self._bar = None

    def tick(self) -> None:
        """Bring the run's progress bar up to date. tqdm limits how often it is drawn."""
        if self._bar is not None:
            self._bar.n = min(1.0, max(self._bar.n, self._share_done()))
            self._bar.update(0)

    def note(self, panel: str, metrics: dict[str, Any], axes: dict[str, Any]) -> None:
        """Show the score or the return from a logged panel, if it has one."""
        kind, key = ("score", SCORE) if SCORE in metrics else ("return", OVERALL_RETURN)
        if self._bar is None or key not in metrics:
            return
        score = metrics[key]
        self._latest_scores[f"{panel.removesuffix('-rollout')} {kind}"] = score
        latest = ", ".join(f"{name} {value:.4g}" for name, value in self._latest_scores.items())
        self._bar.set_postfix_str(f"epoch {axes['Epoch']}, {latest}", refresh=False)
        if panel == "val" and time.monotonic() - self._score_printed_at > _SECONDS_BETWEEN_SCORES:
            self._score_printed_at = time.monotonic()
            margin = f" ± {metrics[MARGIN]:.2g}" if MARGIN in metrics else ""
            self.say(
                f"{axes['seconds']:7.0f} s {axes['total_frames']:>12,} frames "
                f"{axes['gradient_steps']:>9,} updates   validation score {score:.4g}{margin}"
            )


def natural_order(text: str) -> str:
    """Return a sort key that puts "seed-2" before "seed-10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def describe_scores(metrics: dict[str, float]) -> str:
    """Return a text chart of an evaluation's other averages, such as success by attempt."""
    shown = {
        key.removeprefix("Average "): value
        for key, value in metrics.items()
        if key.startswith("Average ") and key != OVERALL_RETURN
    }
    returns = [key for key in shown if key.startswith("Total Return in ")]
    if len(returns) == 1:  # one env: its return is the score, and its name adds nothing
        del shown[returns[0]]
        suffix = returns[0].removeprefix("Total Return")
        shown = {key.removesuffix(suffix): value for key, value in shown.items()}
    names = sorted(shown, key=natural_order)
    width = max(map(len, names), default=0)
    lines = []
    for name in names[:_MAX_SCORE_LINES]:
        bar = "#" * round(_SHARE_WIDTH * shown[name]) if 0 <= shown[name] <= 1 else ""
        lines.append(f"  {name:<{width}} {shown[name]:8.2f} {bar}".rstrip())
    if len(names) > _MAX_SCORE_LINES:
        lines.append(f"  and {len(names) - _MAX_SCORE_LINES} more in summary.json")
    return "\n".join(lines)


def describe_sample(interval: Sequence[float] | None, episodes: int) -> str:
    """Say how many episodes a score rests on, and how far it can be trusted."""
    count = f"{episodes:,} episode" if episodes == 1 else f"{episodes:,} episodes"
    if interval is None:
        return count
    return f"95% interval {interval[0]:.4g} to {interval[1]:.4g}, {count}"


def describe_estimate(estimate: dict[str, Any]) -> str:
    """Give a score that was estimated from logs. One that cannot be trusted is left out."""
    logged = f"The log's own mean return is {estimate['logged_score']:.4g}."
    if not estimate["reliable"]:
        return f"The log cannot tell this policy's return: {estimate['reason']}. {logged}"
    sample = describe_sample(estimate["interval"], estimate["episodes"])
    return f"Return, estimated from the log: {estimate['score']:.4g} ({sample}). {logged}"


def with_score(metrics: dict[str, float], score: float | None) -> dict[str, float]:
    """Return the metrics with the score among them, if there is one."""
    return metrics if score is None else metrics | {SCORE: score}
