import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from amago_like.errors import ConfigError
from amago_like.nets.traj_encoders import GRUTrajEncoder, TrajEncoder
from amago_like.settings import Count, CountOrInf, Fraction, Positive, Size, gin_state
from amago_like.settings.checks import checked
from amago_like.system.files import PathLike

PARTIAL = functools.partial(GRUTrajEncoder, d_output=5)


@pytest.mark.parametrize(
    ("value", "hint", "expected"),
    [
        (1e6, Size, 1_000_000),
        (np.int64(3), Count | None, 3),
        (3, CountOrInf, 3),
        (math.inf, CountOrInf, math.inf),
        (np.float32(0.5), Fraction, 0.5),
        (1, bool, True),
        (np.arange(1, 3), Sequence[Size], [1, 2]),
        ((1e1, 2), Sequence[Size], [10, 2]),
        ("budget", Size | Literal["budget"], "budget"),
        (Path("a"), PathLike, Path("a")),
        (PARTIAL, type[TrajEncoder] | None, PARTIAL),
    ],
)
def test_a_value_is_read_as_its_annotation_asks(value, hint, expected):
    found = checked("x", value, hint)
    assert found == expected and type(found) is type(expected)


@pytest.mark.parametrize(
    ("value", "hint", "words"),
    [
        (False, CountOrInf | None, "a number, 0 or more, or None"),
        ("3", Size, "a whole number, 1 or more"),
        (2.5, Size, "a whole number, 1 or more"),
        (math.nan, float, "a number"),
        (math.inf, Positive, "a number above 0"),
        (2, bool, "True or False"),
        ("ab", Sequence[str], "a list, each item text in quotes"),
        (dict, type[TrajEncoder], "a subclass of TrajEncoder"),
    ],
)
def test_a_refusal_says_what_was_expected(value, hint, words):
    with pytest.raises(ConfigError, match=f"x is .*, but must be {words}"):
        checked("x", value, hint)


def test_every_default_of_the_library_fits_its_annotation():
    for owner in gin_state.registered():
        parameters = gin_state.parameters_of(owner) if owner.startswith("amago_like.") else {}
        for name, parameter in parameters.items():
            if parameter.default is not parameter.empty and repr(parameter.default)[0] != "<":
                checked(f"{owner}.{name}", parameter.default, parameter.annotation)
