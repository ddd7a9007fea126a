import inspect
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from amago_like.agent import Agent, MultiTaskAgent
from amago_like.settings import gin_state
from amago_like.settings.config_files import shipped_names
from docs import make_reference
from tests.methods.presets import METHODS
from tests.support import CHILD_ENVIRONMENT, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_every_shipped_config_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [name for name in shipped_names() if f"`{name}`" not in page] == []


def test_every_setting_has_a_meaning():
    blank = {}
    for target in make_reference.configurables().values():
        meanings = make_reference.meanings(target)
        names = [one.name for one in make_reference.settings_of(target)]
        if names := [name for name in names if not meanings.get(name)]:
            blank[f"{target.__module__}.{target.__name__}"] = ", ".join(names)
    listed = "".join(f"\n{owner}: {names}" for owner, names in blank.items())
    if blank:
        pytest.fail(f"Give each a line under `Args:`, or a string under its field:{listed}", False)


def test_every_explained_argument_exists():
    targets = make_reference.configurables().values()
    unknown = [
        f"{owner.__module__}.{owner.__name__}: {name}"
        for owner in {owner for target in targets for owner in make_reference.lineage(target)}
        for name in make_reference.own_meanings(owner)
        if name not in inspect.signature(owner).parameters
    ]
    assert sorted(unknown) == []


@dataclass
class Explained:
    """A summary.

    Args:
        low, high: The bounds,
            both included.
    """

    low: int = 0
    high: int = 1
    steps: int = 2
    """How many
    there are."""
    blank: int = 3


def test_meanings_are_read_from_args_and_from_under_fields():
    bounds = "The bounds, both included."
    expected = {"low": bounds, "high": bounds, "steps": "How many there are."}
    assert make_reference.own_meanings(Explained) == expected


def test_the_reference_shows_the_recipe_beside_the_default():
    page = make_reference.reference()
    assert "| `tau` | `0.003` | `0.1` | " in page and "| `n_step` | `1` |  | " in page
    assert "| `batch_size` | `24` | `None` | " in page and "| `state_dim`" not in page
    assert make_reference.meanings(MultiTaskAgent)["tau"] == make_reference.meanings(Agent)["tau"]


def test_the_reference_is_current(launch, tmp_path):
    """In a process of its own, since tests register things with gin."""
    script = tmp_path / "make_reference.py"
    script.write_text((ROOT / "docs" / script.name).read_text())
    launch(script, fork=True).finish()
    written = (tmp_path / "reference.md").read_text()
    assert written == (ROOT / "docs" / "reference.md").read_text(), "Run `make reference`."


@pytest.mark.parametrize("method", METHODS)
def test_every_logged_metric_is_explained(experiment, method):
    cells = re.findall(r"`([^`\n]+)`", "".join(page.read_text() for page in PAGES))
    patterns = [re.sub(r"<\w+>", ".+", re.escape(cell)) for cell in cells if "<" in cell]
    patterns = [pattern for pattern in patterns if len(pattern.replace(".+", "")) > 5]
    for key in {key for row in experiment(*METHODS[method], epochs=2).learn() for key in row}:
        names = {key, key.partition("/")[2]}
        assert names & {*cells} or any(re.fullmatch(p, n) for p in patterns for n in names), key


def test_every_setting_and_link_that_a_page_names_exists():
    classes = {name.rpartition(".")[2]: cls for name, cls in gin_state.registered().items()}
    for page in PAGES:
        for owner, name in re.findall(r"\b([A-Z]\w+)\.([a-z]\w+)", page.read_text()):
            if owner in classes and not hasattr(classes[owner], name):
                assert name in gin_state.parameters_of(owner), (page.name, owner, name)
        for link, part in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
            assert not part or part in anchors(page.parent / link), (page.name, link, part)


@pytest.mark.extras
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tutorial.md",
        "docs/architecture.md",
        "docs/callbacks.md",
        "docs/dagger.md",
    ],
)
def test_the_code_of_a_page_runs_as_it_stands(page, tmp_path):
    """A block that begins with a file's name is saved as that. `sh` blocks are not run."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    blocks = re.findall(r"```(python|bash|gin)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for language, code in blocks:
        if named := re.match(r"# (\w+\.(py|gin))\n", code):
            (tmp_path / named[1]).write_text(code)
            continue
        command = ["bash", "-ec"] if language == "bash" else [sys.executable, "-c"]
        env = CHILD_ENVIRONMENT | {"PATH": path}
        done = subprocess.run(
            [*command, code], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, code + done.stdout + done.stderr
