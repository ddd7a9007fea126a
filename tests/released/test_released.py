"""A program written against a release keeps working, and computes what it did. See pin.py."""

import hashlib
import importlib
import json
from pathlib import Path

import gin
import pytest

import amago_like
from amago_like.agent.blueprint import from_json_value
from amago_like.settings import gin_state
from amago_like.settings.config_files import shipped_names
from tests.released import pin

HERE = Path(__file__).parent
CHECKSUMS = {
    "b911b09/interface.json": "3885aa7f6dd5681c",
    "b911b09/traces.json": "3ba591f339d17ece",
}
INTERFACES = {
    path.parent.name: json.loads(path.read_text()) for path in HERE.glob("*/interface.json")
}
TRACES = json.loads((HERE / "b911b09" / "traces.json").read_text())
ADAPTED = ("act", "loss")  # a class that defines the released methods is given these
every_release = pytest.mark.parametrize("release", INTERFACES.values(), ids=INTERFACES)


def test_no_pinned_file_was_written_again():
    found = {
        path.relative_to(HERE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for path in HERE.glob("*/*.json")
    }
    assert found == CHECKSUMS


def breaks(before, now):
    """Why a call that fitted one signature might not fit the other, or mean something else."""
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    problems = []
    for place, (name, kind, default) in enumerate(before):
        if name not in by_name:
            problems.append(f"{name} is gone")
            continue
        new_place, new_kind, new_default = by_name.pop(name)
        if kind.startswith("POSITIONAL") and (new_place, new_kind) != (place, kind):
            problems.append(f"{name} has moved")
        if default not in ("required", new_default):
            problems.append(f"the default of {name} is {new_default}, and was {default}")
    required = [
        name for name, (_, kind, d) in by_name.items() if d == "required" and kind[0] != "V"
    ]
    return problems + [f"{name} is new and has no default" for name in required]


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1: 0, False),
        (lambda a=0, b=1, c=2, *, d=3, **more: 0, False),
        (lambda a: 0, True),
        (lambda a, b: 0, True),
        (lambda a, b=2: 0, True),
        (lambda a, *, b=1: 0, True),
        (lambda a, c=0, b=1: 0, True),
        (lambda a, b=1, *, c: 0, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(now, broken):
    assert bool(breaks(pin.signature_of(lambda a, b=1: 0), pin.signature_of(now))) == broken


def object_breaks(target, before):
    now = pin.describe(target)
    problems = breaks(before["signature"], now["signature"]) if before else []
    added = set(now.get("abstract", ())) - {*before.get("abstract", ()), *ADAPTED}
    problems += [f"{name} has become abstract" for name in added]
    for name, signature in before.get("members", {}).items():
        if not hasattr(target, name):
            problems.append(f"{name} is gone")
        elif signature is not None:
            found = breaks(signature, pin.signature_of(getattr(target, name)))
            problems += [f"{name}: {problem}" for problem in found]
    return problems


@every_release
def test_names_signatures_and_methods_stay(release):
    problems = {}
    for module_name, names in release["modules"].items():
        module = importlib.import_module(module_name)
        by_attributes = amago_like
        for part in module_name.split(".")[1:]:
            by_attributes = getattr(by_attributes, part)
        assert by_attributes is module
        assert names.keys() <= set(module.__all__), module_name
        for name, key in names.items():
            if key and (found := object_breaks(getattr(module, name), release["objects"][key])):
                problems[key] = found
    assert problems == {}


@every_release
def test_stored_policies_find_their_classes_by_the_names_of_the_release(release):
    for key in release["objects"]:
        module, _, name = key.rpartition(".")
        if (
            module.startswith(("amago_like.nets", "amago_like.agent"))
            or key in release["gin names"]
        ):
            target = getattr(importlib.import_module(module), name)
            assert from_json_value({"module": module, "name": name}) is target, key


@every_release
def test_a_started_experiment_keeps_its_attributes(release, experiment):
    (run := experiment(epochs=1)).learn()
    assert [n for n in release["attributes of a started Experiment"] if not hasattr(run, n)] == []


@every_release
def test_gin_names_and_their_defaults_stay(release):
    for spelling, name in release["gin names"].items():
        assert gin.get_configurable(spelling) is gin_state.registered()[name], spelling
    for name, defaults in release["gin settings"].items():
        now = {key: pin.default_of(one) for key, one in gin_state.parameters_of(name).items()}
        assert defaults.keys() <= now.keys(), name
        changed = [key for key, value in defaults.items() if value not in ("required", now[key])]
        assert changed == [], name
        assert gin.get_configurable(name.rpartition(".")[2]), "the short name is ambiguous"


@every_release
def test_flags_configs_and_short_names_stay(release):
    assert set(release["configs"]) <= set(shipped_names())
    for kind, names in release["short names"].items():
        assert set(names) <= set(getattr(amago_like, f"list_registered_{kind}")())
    for command, flags in release["flags"].items():
        assert set(flags) <= set(pin.flags_of(command)), command


@pytest.mark.parametrize("case", TRACES["traces"])
def test_a_seeded_run_has_the_losses_of_the_release(case):
    """Other processors round otherwise, but by far less than the tolerance."""
    if pin.random_draws() != pytest.approx(TRACES["random draws"], abs=1e-3):
        pytest.skip("this build of torch draws other random numbers")
    found = pin.trace(case)
    for key, expected in TRACES["traces"][case].items():
        assert found[key] == pytest.approx(expected, rel=1e-3, abs=1e-4), key
