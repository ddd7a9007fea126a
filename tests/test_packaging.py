import shutil
import zipfile

import pytest

from tests.support import ROOT, summary


@pytest.mark.extras
def test_a_wheel_holds_the_configs_and_trains_outside_the_checkout(launch, tmp_path):
    source = tmp_path / "source"
    for folder in ("amago_like", "gin_configs"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    launch("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source).finish()
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/amago_like/report/page.html").exists()
    program = "import amago_like.cli as cli; print(cli.__file__); cli.main()"
    flags = ["train", "--config", "cartpole", "--run-dir", "run", "--bind", "Experiment.epochs = 1"]
    output = launch("-c", program, *flags, PYTHONPATH=tmp_path / "site").finish()
    assert str(tmp_path / "site") in output and summary(tmp_path / "run")["gradient_steps"] == 16
