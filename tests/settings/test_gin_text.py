import gin
import pytest

from amago_like import load_config
from amago_like.errors import ConfigError


@pytest.fixture(params=["file", "included file", "binding"])
def load(request, tmp_path):
    def load(line):
        (tmp_path / "inner.gin").write_text(f"# Mine\n{line}\n", encoding="utf-8")
        (tmp_path / "outer.gin").write_text('include "inner.gin"')
        if request.param == "binding":
            load_config(bindings=[line])
        else:
            load_config(tmp_path / ("inner.gin" if request.param == "file" else "outer.gin"))

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["plain", "café", "µs", "5 €", "mañana – “x”"])
def test_a_config_is_read_as_editors_save_it(tmp_path, encoding, name):
    path = tmp_path / "mine.gin"
    path.write_bytes(f"Experiment.run_name = '{name}'\r\n".encode(encoding))
    load_config(path)
    assert gin.query_parameter("Experiment.run_name") == name


def test_a_file_that_is_not_text_is_named(tmp_path):
    (path := tmp_path / "weights.gin").write_bytes(bytes(range(256)))
    with pytest.raises(ConfigError, match="weights.gin is not text"):
        load_config(path)


def test_pasted_spaces_and_signs_are_read_and_text_in_quotes_is_kept(load):
    load("\xa0MapEncoder.gate_logit\xa0=\u202f\u22122.5\u200b  # it's 1,000")
    load('Experiment.run_name\xa0= "a\xa0b # 10,000 \u2212"')
    load("GridTstepEncoder.channels = (16,32)")
    assert gin.query_parameter("MapEncoder.gate_logit") == -2.5
    assert gin.query_parameter("Experiment.run_name") == "a\xa0b # 10,000 \u2212"
    assert gin.query_parameter("GridTstepEncoder.channels") == (16, 32)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Experiment.verbose = true", "writes true as True"),
        ("Experiment.verbose = FALSE  # quiet", "writes FALSE as False"),
        ("Experiment.env_kwargs = {'a': None, 'b': null}", "writes null as None"),
        ("Experiment.epochs = 10,000", r"Write 10000\."),
        ("Experiment.learning_rate = 1,125", "Write 1125 or 1.125"),
        ('Experiment.env_kwargs = {"pin": (10,00)}', '{"pin": .10,00.}'),
        ("Experiment.epochs = 1,250,500", "Write 1250500."),
        ("Experiment.epochs = 10\xa0000", "Write 10000."),
        ("Agent.gamma = 0,99", "Write 0.99."),
        ("Experiment.learning_rate = 0,001", "Write 0.001."),
        ("Experiment.learning_rate = 2,5e-4", "Write 2.5e-4."),
        ("Experiment.env_kwargs = {'sizes': [2,000, 4]}", "Write 2000"),
        ("Experiment.run_name = trueish", "straight quotes"),
    ],
)
def test_a_value_in_another_spelling_is_refused_with_the_right_one(load, line, cause):
    with pytest.raises(ConfigError, match=f"(inner.gin, line 2|binding).*{cause}"):
        load(line)
