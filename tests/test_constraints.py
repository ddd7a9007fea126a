import sys

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
GROUPS = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
REQUIRED = [Requirement(line) for group in GROUPS for line in group]


def pins(file, python):
    lines = [line for line in (ROOT / file).read_text().splitlines() if not line.startswith("#")]
    return [
        (pin.name, str(pin.specifier).removeprefix("=="))
        for pin in map(Requirement, lines)
        if pin.marker is None or pin.marker.evaluate({"python_version": python})
    ]


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
@pytest.mark.parametrize("file", ["constraints.txt", "constraints-extras.txt"])
def test_each_python_has_one_pin_of_each_package_and_the_project_allows_it(file, python):
    pinned = pins(file, python)
    assert sorted(name for name, _ in pinned) == sorted(dict(pins(file, "3.11")))
    for name, version in pinned:
        assert all(version in wanted.specifier for wanted in REQUIRED if wanted.name == name)


@pytest.mark.parametrize("name", ["accelerate", "gin-config", "ray"])
def test_packages_whose_private_parts_are_used_are_bounded(name):
    (wanted,) = (one for one in REQUIRED if one.name == name)
    assert "999" not in wanted.specifier
