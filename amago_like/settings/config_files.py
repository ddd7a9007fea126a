"""Reads gin files and bindings into layers of settings, and explains what is wrong with them."""

import copy
import functools
import importlib
import inspect
import io
import os
import re
import sys
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gin

from amago_like import registry
from amago_like.errors import ConfigError
from amago_like.settings import gin_state, gin_text, record
from amago_like.settings.checks import checked, suggestion
from amago_like.settings.layers import BIND, FLAG, MACRO, PYTHON, Binding, Layer, is_preset, option
from amago_like.settings.migrations import upgrade_settings_gin
from amago_like.system.files import PathLike

__all__ = ["load_config"]

# The shipped configs that others build on. If a command names both, it gets the second.
RECIPES = ("popgym", "auto")
ENV_KEYS = ("Experiment.make_train_env", "Experiment.make_val_env")
_NETWORKS = [f"Experiment.{part}_type" for part in ("agent", "tstep_encoder", "traj_encoder")]
_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "gin_configs"
if not SHIPPED.is_dir():
    SHIPPED = _PACKAGE.parent / "gin_configs"


class ConfigReader:
    """Turns gin files, lines of gin and Python values into layers, and binds nothing.

    A recipe that a config names or includes is only noted, since it belongs beneath every config.

    Args:
        envs: Envs, or their names, that settings may be bound to though they are not decorated.

    Attributes:
        recipes: The recipes that have been named.
        files: The sources of the other files that have been read.
        has_read_a_record: One of those files was a run's settings.gin, which needs no recipe.
    """

    def __init__(self, envs: Iterable[object] = ()) -> None:
        self.envs = list(envs)
        self.recipes: set[str] = set()
        self.files: set[str] = set()
        self.has_read_a_record = False
        self._layer: Layer = {}
        self._sources: list[str] = []  # of the text that is being parsed, and of its includers

    def read_configs(self, configs: Iterable[PathLike]) -> Layer:
        """Read gin files, or shipped configs by name. Later ones win."""
        with self._new_layer(PYTHON) as layer:
            for path in map(find_config, configs):
                make_importable(path.parent)
                with self._open(str(path)) as file:
                    _parse(file, str(path))
        return layer

    def read_recipe(self, name: str, additions: Iterable[str] = ()) -> Layer:
        """Read a recipe, and then the shipped configs that add to it."""
        make_importable(Path.cwd())
        with gin_state.only({}), gin_state.opening_includes_with(_open_shipped):
            for path in map(_shipped, [name, *additions]):
                gin.parse_config_file(str(path))
            return gin_state.current_layer(f"recipe {name}")

    def read_lines(self, lines: Iterable[str], source: str) -> Layer:
        """Read lines of gin, such as those of --bind."""
        with self._new_layer(source) as layer:
            for line in lines:
                where, text = f"binding {line!r}", gin_text.normalise(line).strip()
                gin_text.refuse_split_numbers(text, where)
                self._note_envs_in(text)
                _parse(text, where)
        return layer

    def read_values(self, values: Mapping[str, object], source: str) -> Layer:
        """Read Python values, by keys such as "Agent.gamma"."""
        self.envs += [values[key] for key in ENV_KEYS if key in values]
        with self._new_layer(source) as layer:
            for key, value in values.items():
                self._declare_envs_bound_in(key)
                _bind_value(key, value)
        return layer

    def read_stored(self, text: str, where: str) -> Layer:
        """Read lines of a run's record. What only that run's script had defined is left out."""
        with self._new_layer(PYTHON) as layer:
            self._declare_envs_bound_in(text)
            _parse(text, where, skip_unknown=True)
        return {key: one for key, one in layer.items() if gin_state.is_known(one.value)}

    @contextmanager
    def _new_layer(self, source: str) -> Iterator[Layer]:
        """Yield a layer that receives whatever gin binds in the block."""
        make_importable(Path.cwd())
        self._layer, self._sources = {}, [source]
        with gin_state.only({}), gin_state.opening_includes_with(self._open):
            yield self._layer
            self._collect()

    def _collect(self) -> None:
        self._layer |= gin_state.current_layer(self._sources[-1])
        gin_state.install({})

    @contextmanager
    def _open(self, name: str) -> Iterator[io.StringIO]:
        """Open a config for gin, and give the bindings that gin makes from it their source."""
        # A shipped config includes only shipped ones, whatever the working directory holds.
        is_for_shipped = self._sources[-1].startswith("config ")
        path = SHIPPED / Path(name).name if is_for_shipped else Path(name).resolve()
        if path.parent == SHIPPED and path.stem in RECIPES:
            self.recipes.add(path.stem)
            yield io.StringIO()
            return
        text = gin_text.read_text(path)
        if is_record(path, text):
            text, self.has_read_a_record = upgrade_settings_gin(text, path.parent), True
        gin_text.refuse_split_numbers(text, name)
        self._note_envs_in(text)
        file = io.StringIO(text)
        file.name = name  # gin quotes it in errors
        self._collect()
        self._sources.append(f"config {path.stem}" if path.parent == SHIPPED else f"file {path}")
        yield file
        self._collect()
        self.files.add(self._sources.pop())

    def _note_envs_in(self, text: str) -> None:
        self.envs += re.findall(r"make_\w+_env\s*=[\s\\]*[\"']([\w.]+:\w+)[\"']", text)
        self._declare_envs_bound_in(text)

    def _declare_envs_bound_in(self, text: str) -> None:
        """Register only the envs that the text binds, since a name could clash with one of ours."""
        for env in self.envs:
            module, _, name = env.rpartition(":") if isinstance(env, str) else ("", "", "")
            if re.search(rf"\b{re.escape(name or getattr(env, '__name__', '?'))}\.\w", text):
                with suppress(ImportError, TypeError):  # making the env will say what is wrong
                    env = getattr(importlib.import_module(module), name, None) if module else env
                if inspect.isclass(env) or inspect.isfunction(env):
                    gin_state.declare_env(env)


def is_record(path: Path, text: str) -> bool:
    """Whether a gin file is the settings.gin of a run."""
    return text.startswith(record.HEADER) or (path.name == "settings.gin" and "ckpts" in path.parts)


def _open_shipped(name: str) -> io.StringIO:
    """Open the shipped config of this name, even if the user has a file that is called alike."""
    return io.StringIO(gin_text.read_text(SHIPPED / Path(name).name))


def _shipped(name: str) -> Path:
    return SHIPPED / f"{name}.gin"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.gin"))


def find_config(name: PathLike) -> Path:
    text = os.fspath(name)
    for path in (Path(text), SHIPPED / text, _shipped(text)):
        if path.is_file():
            return path
    raise ConfigError(
        f"There is no config '{text}'.{suggestion(text, shipped_names())} "
        f"Give the path of a gin file, or one of: {', '.join(shipped_names())}."
    )


def make_importable(folder: Path) -> None:
    """Let configs import the modules and include the files in `folder`."""
    place = str(folder.resolve())
    if place not in sys.path:
        sys.path.append(place)
    gin_state.search_first(place, str(SHIPPED))


# Binding


def load_config(*configs: PathLike, bindings: Iterable[str] = ()) -> None:
    """Parse gin files or shipped configs (by name) in order, then `bindings`.

    They add to whatever is bound already, until `gin.clear_config()`. A recipe goes beneath all
    other settings. A file can import the modules in the working directory and beside itself.
    """
    resolve_settings(configs=configs, bindings=bindings, source=PYTHON)


def resolve_settings(
    *,
    configs: Iterable[PathLike] = (),
    flags: Mapping[str, object] | None = None,
    bindings: Iterable[str] = (),
    source: str = BIND,
) -> None:
    """Add configs, flags and bindings to what is bound. `source` is that of the bindings."""
    settings, reader = gin_state.current_layer(), _reader_for_bound_envs()
    given = {key: value for key, value in (flags or {}).items() if value is not None}
    flagged = reader.read_values(given, FLAG)
    added = reader.read_configs(configs) | flagged | reader.read_lines(bindings, source)
    if reader.recipes:
        recipe = reader.read_recipe(choose_recipe(reader.recipes | recipes_in(settings)))
        others = {key: one for key, one in settings.items() if not one.source.startswith("recipe ")}
        settings = recipe | others
    install_checked(settings | added)


def recipes_in(settings: Layer) -> set[str]:
    """Return the recipes that some of these settings came from."""
    sources = {binding.source for binding in settings.values()}
    return {name for name in RECIPES if f"recipe {name}" in sources}


def choose_recipe(named: set[str]) -> str:
    """Return the last of `RECIPES` that is named. The default is `auto`."""
    return max(named, key=RECIPES.index, default="auto")


def bind(key: str, value: Any, source: str = PYTHON) -> None:
    """Add one Python value to what is bound."""
    added = _reader_for_bound_envs().read_values({key: value}, source)
    gin_state.install(gin_state.current_layer() | added)


def require_setting(key: str) -> None:
    """Raise a ConfigError unless `key`, such as "Agent.gamma", names a setting."""
    _reader_for_bound_envs().read_values({key: None}, PYTHON)


def is_users(key: str) -> bool:
    """Whether the user has bound a setting such as "Agent.gamma"."""
    source = gin_state.source_of(key)
    return source is not None and not is_preset(source)


def _reader_for_bound_envs() -> ConfigReader:
    settings = gin_state.current_layer()
    keys = (option("make_train_env"), option("make_val_env"))
    return ConfigReader(settings[key].value for key in keys if key in settings)


def _bind_value(key: str, value: Any) -> None:
    """Bind a value. A class or function becomes a reference, which a run's record can hold."""
    if key in _NETWORKS and isinstance(value, functools.partial) and _is_only_settings(value):
        for name, argument in value.keywords.items():
            _bind_value(f"{gin_state.gin_name(value.func)}.{name}", argument)
        value = value.func
    if callable(value) and key not in ENV_KEYS and gin_state.is_configurable(value):
        value = gin_state.reference_to(value)
    elif callable(value) and key.endswith("_type"):
        value = copy_of_callable(key, value)  # gin copies it at each use, and would not explain
    try:
        gin.bind_parameter(key, value)
    except ValueError as error:
        raise ConfigError(_explain(str(error).splitlines()[0])) from error


def _is_only_settings(partial: functools.partial) -> bool:
    """Whether a partial gives a configurable nothing but plain values, by keyword."""
    plain = bool | int | float | str | None
    all_plain = all(isinstance(value, plain) for value in partial.keywords.values())
    return all_plain and not partial.args and gin_state.is_configurable(partial.func)


def copy_of_callable(key: str, value: Callable[..., Any]) -> Callable[..., Any]:
    """Copy a method together with its object. A class or a function is returned as it is."""
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError) as error:
        raise ConfigError(
            f"{key} belongs to an object that cannot be copied ({error}). If one object can serve "
            "every use, give a plain function that calls it."
        ) from error


# Mistakes


def install_checked(settings: Layer) -> None:
    """Make these gin's only bindings. A bad value is refused now, though it is used much later."""
    settings = settings | _with_short_names_expanded(settings)
    macros = {key.scope for key in settings if key.owner == MACRO}
    for key, (value, _) in settings.items():
        references = gin_state.references_in(value)
        for scope, owner in references:
            if owner == MACRO and scope not in macros:
                raise ConfigError(f"{key} uses the macro %{scope}, which is never defined.")
        if not key.owner.startswith("amago_like."):
            continue
        if not references:
            parameter = gin_state.parameters_of(key.owner).get(key.name)
            checked(str(key), value, parameter and parameter.annotation)
        elif key.name.endswith(("_type", "_func")) and repr(value).endswith("()"):
            raise ConfigError(f"{key} is {value!r}, but must be written without brackets.")
    gin_state.install(settings)


def _with_short_names_expanded(settings: Layer) -> Layer:
    """Return the class for each of `Experiment`'s options that has a short name such as "lstm"."""
    expanded = {}
    for name, classes in registry.tables().items():
        given, source = settings.get(option(name), (None, ""))
        if not isinstance(given, str):
            continue
        if given.lower() not in classes:
            raise ConfigError(
                f"Experiment.{name} is {given!r}, but must be a class (@Name in gin) or one of: "
                f"{', '.join(sorted(classes))}."
            )
        cls = classes[given.lower()]
        value = gin_state.reference_to(cls) if gin_state.is_configurable(cls) else cls
        expanded[option(name)] = Binding(value, source)
    return expanded


def _parse(source: io.StringIO | str, where: str, skip_unknown: bool = False) -> None:
    try:
        gin.parse_config(source, skip_unknown)
    except SyntaxError as error:
        place = f"{error.filename}, line {error.lineno}" if error.filename else where
        line = (error.text or "").strip()
        said = error.msg.partition("\n")[0]
        usual = "Write Class.setting = value, with text in straight quotes and classes as @Name."
        cause = gin_text.cause_in(line) or f"{said} {usual}"
        raise ConfigError(f"{place}: cannot read '{line}': {cause}") from error
    except tokenize.TokenError as error:
        raise ConfigError(f"{where}: a bracket or quote is never closed.") from error
    except RecursionError as error:
        raise ConfigError(f"{where}: a config includes itself.") from error
    except (ValueError, KeyError, TypeError, ImportError, OSError) as error:
        problem = str(error).splitlines()[0]
        if place_match := re.search(r'In file "(.+)", line (\d+)', str(error)):
            where = "{}, line {}".format(*place_match.groups())
        raise ConfigError(f"{where}: {_explain(problem)}") from error


def _explain(problem: str) -> str:
    if match := re.search(r"Configurable '(.+)' doesn't have a parameter named '(.+)'", problem):
        owner, name = match.groups()
        return f"{owner} has no setting '{name}'.{suggestion(name, gin_state.parameters_of(owner))}"
    if match := re.search(r"No configurable matching (?:reference )?'@?([^'(]+)", problem):
        short_names = [name.rpartition(".")[2] for name in gin_state.registered()]
        near = suggestion(match[1].rpartition(".")[2], short_names)
        hint = " Your own code needs @gin.configurable, and an import line in the config."
        return f"gin knows nothing called '{match[1]}'.{near or hint}"
    return problem
