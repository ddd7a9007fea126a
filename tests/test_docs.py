import re
from dataclasses import fields

from amago_like import Experiment
from amago_like.settings import gin_state
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_argument_of_experiment_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [field.name for field in fields(Experiment) if f"`{field.name}`" not in page] == []


def test_every_setting_and_link_that_a_page_names_exists():
    classes = {name.rpartition(".")[2]: cls for name, cls in gin_state.registered().items()}
    for page in PAGES:
        for owner, name in re.findall(r"\b([A-Z]\w+)\.([a-z]\w+)", page.read_text()):
            if owner in classes and not hasattr(classes[owner], name):
                assert name in gin_state.parameters_of(owner), (page.name, owner, name)
        for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
