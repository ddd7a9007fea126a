"""The console: lines, warnings, the progress bar and a chart of scores."""

import html
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

from amago_like.envs.vector.histories import OVERALL_RETURN
from amago_like.errors import AmagoWarning
from amago_like.redaction import redact

__all__: list[str] = []

T = TypeVar("T")
SCORE, MARGIN = "Score", "Score Margin (95%)"
_SECONDS_BETWEEN_LINES = 10.0
_MAX_SCORE_LINES, _SHARE_WIDTH = 20, 40
_BAR = "{percentage:3.0f}%|{bar:16}| {elapsed}, {remaining} left{postfix}"


class _Forgiving:
    """A stream whose reader may go, as `tee` does at Ctrl-C, or whose disk may fill up."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:
        """tqdm clears a bar before a line is printed only if their streams are equal."""
        return isinstance(other, _Forgiving)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                said = f"warning: Cannot print ({error.strerror}), so the run goes on in silence.\n"
                _Forgiving(sys.stderr).write(said)


class _WholeLines:
    """Takes a bar's drawings, and writes each as a line, since a log keeps carriage returns."""

    encoding = "ascii"

    def __init__(self, stream: TextIO) -> None:
        self._stream = _Forgiving(stream)

    def write(self, text: str) -> None:
        if line := text.strip():
            self._stream.write(line + "\n")


class _NotebookBar:
    """Takes a bar's drawings, and shows them in one output that changes. It needs no widgets."""

    encoding = "ascii"

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        if not (line := text.strip()):
            return
        markup = html.escape(line)
        if parts := re.fullmatch(r"(.*?)(\d+)%\|.*?\|(.*)", markup):
            bar = f'<progress max="100" value="{parts[2]}"></progress>'
            markup = f"{parts[1]}{bar} {parts[2]}%{parts[3]}"
        content = {"text/html": markup, "text/plain": line}
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def print_line(text: str, stream: TextIO | None = None) -> None:
    """Above the progress bar, if there is one. The default stream is standard output."""
    with tqdm.external_write_mode(_Forgiving(sys.stderr)):
        _Forgiving(stream or sys.stdout).write(text + "\n")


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


def _bar_options() -> dict[str, Any]:
    pace = {"mininterval": 0.25, "maxinterval": 1e9, "miniters": 0, "smoothing": 0}
    if sys.stderr.isatty():
        return pace | {"file": _Forgiving(sys.stderr), "dynamic_ncols": True}
    if _in_notebook():
        return pace | {"file": _NotebookBar(), "mininterval": 0.5}
    return pace | {"file": _WholeLines(sys.stderr), "mininterval": 3 * _SECONDS_BETWEEN_LINES}


class Console:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar: Any = None
        self._latest: dict[str, float] = {}
        self._line_at = 0.0

    def say(self, text: str) -> None:
        if self._enabled:
            print_line(redact(text))

    def counting(self, items: Iterable[T], work: str, unit: str) -> Iterable[T]:
        """With a bar, if going through them takes a while."""
        shown = {"unit": f" {unit}", "delay": 2, "disable": not self._enabled}
        return tqdm(items, work, **shown | _bar_options())

    @contextmanager
    def counting_episodes(self, total: int | None, shown: bool) -> Iterator[Callable[[int], Any]]:
        """Yield a function that counts finished episodes, with a bar if they take a while."""
        if not (self._enabled and shown):
            yield lambda _: None
            return
        options = {"unit": " episodes", "delay": 2, "leave": False} | _bar_options()
        with tqdm(desc="Evaluating", total=total, **options) as bar:
            yield bar.update

    @contextmanager
    def showing_progress(self, share_done: Callable[[], float]) -> Iterator[None]:
        if not self._enabled:
            yield
            return
        self._share_done = share_done
        self._bar = tqdm(total=1.0, initial=share_done(), bar_format=_BAR, **_bar_options())
        try:
            yield
        finally:
            self.tick()
            self._bar.close()
            self._bar = None

    def tick(self) -> None:
        if self._bar is not None:
            self._bar.update(max(0.0, self._share_done() - self._bar.n - 1e-9))

    def note(self, panel: str, metrics: dict[str, Any], axes: dict[str, Any]) -> None:
        """Show the score or the return from a logged panel, if it has one."""
        kind, key = ("score", SCORE) if SCORE in metrics else ("return", OVERALL_RETURN)
        if self._bar is None or key not in metrics:
            return
        self._latest[f"{panel.removesuffix('-rollout')} {kind}"] = score = metrics[key]
        latest = ", ".join(f"{name} {value:.4g}" for name, value in self._latest.items())
        self._bar.set_postfix_str(f"epoch {axes['Epoch']}, {latest}", refresh=False)
        if panel == "val" and time.monotonic() - self._line_at > _SECONDS_BETWEEN_LINES:
            self._line_at = time.monotonic()
            self.say(
                f"{axes['seconds']:7.0f} s {axes['total_frames']:>12,} frames "
                f"{axes['gradient_steps']:>9,} updates   validation score {score:.4g}"
                + (f" ± {metrics[MARGIN]:.2g}" if MARGIN in metrics else "")
            )


def describe_scores(metrics: dict[str, float]) -> str:
    """An evaluation's averages other than the score, such as success by attempt, as a chart."""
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
    names = sorted(shown, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))
    width, lines = max(map(len, names), default=0), []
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


def with_score(metrics: dict[str, float], score: float | None) -> dict[str, float]:
    return metrics if score is None else metrics | {SCORE: score}
