"""Which trajectory files a learner has counted, without comparing two machines' clocks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from amago_like.loading.formats import writer_and_time

# For each writer, the time in the name of its newest file. The latest to be heard from come last.
Marks = dict[str, float]
_MOST_WRITERS = 4096  # the release gave each file a writer of its own


@dataclass
class Arrivals:
    """A running account of the files that other processes added to `fifo`.

    Attributes:
        marks: Of the files that have been counted, before a resume too.
        counted_until: What a checkpoint of the release has in place of `marks`: one time for all.
    """

    counted_until: float = 0.0
    frames: Counter[str] = field(default_factory=Counter)
    latest_weights_version: int = -1
    marks: Marks = field(default_factory=dict)

    def was_counted(self, name: str) -> bool:
        writer, written_at = writer_and_time(name) or ("", 0.0)
        return written_at <= self.marks.get(writer, self.counted_until)


def add_marks(marks: Marks, names: Iterable[str]) -> Marks:
    """In place."""
    for writer, written_at in filter(None, map(writer_and_time, names)):
        marks[writer] = max(written_at, marks.pop(writer, 0.0))
        if len(marks) > _MOST_WRITERS:
            del marks[next(iter(marks))]
    return marks
