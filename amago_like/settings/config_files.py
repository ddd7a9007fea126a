"""Reads gin files and bindings into layers of settings, and explains what is wrong with them."""

import functools
import importlib
import inspect
import os
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import gin
from gin.config_parser import BindingStatement, ConfigParser, ImportStatement, IncludeStatement

from amago_like import registry
from amago_like.errors import ConfigError, warn
from amago_like.settings import gin_state, gin_text, record
from amago_like.settings.checks import checked, suggestion
from amago_like.settings.layers import MACRO, PYTHON, Binding, Key, Layer, is_preset, option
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
    """Turns gin files, lines of gin and Python values into layers. It binds nothing.

    A recipe that a config names or includes is only noted, since it belongs beneath every config.

    Args:
        envs: Envs, or their names, that settings may be bound to though they are not decorated.
            The envs that gin has bound count too.

    Attributes:
        recipes: The recipes that have been named.
        files: The sources of the files that have been read.
        has_read_a_record: One of those files was a run's settings.gin, which needs no recipe.
    """

    def __init__(self, envs: Iterable[object] = ()) -> None:
        bound = gin_state.current_layer().items()
        self.envs = [*envs, *(value for key, (value, _) in bound if str(key) in ENV_KEYS)]
        self.recipes: set[str] = set()
        self.files: set[str] = set()
        self.has_read_a_record = False
        make_importable(Path.cwd())

    def read_configs(self, configs: Iterable[PathLike], recipe: str | None = None) -> Layer:
        """Read gin files, or shipped configs by name. Later ones win.

        Args:
            recipe: The name of the recipe that these files make up, if they do.
        """
        layer: Layer = {}
        for path in map(_find_config, configs):
            make_importable(path.parent)
            layer |= self._read_file(path, path.parent, f"recipe {recipe}" if recipe else PYTHON)
        return layer

    def read_recipe(self, name: str, additions: Iterable[str] = ()) -> Layer:
        """Read a recipe, and then the shipped configs that add to it."""
        return self.read_configs([SHIPPED / f"{one}.gin" for one in (name, *additions)], name)

    def read_lines(self, lines: Iterable[str], source: str) -> Layer:
        """Read lines of gin, such as those of --bind."""
        layer: Layer = {}
        for line in lines:
            text = gin_text.normalise(line).strip()
            layer |= self._read_text(text, f"binding {line!r}", source, Path.cwd())
        return layer

    def read_values(self, values: Mapping[str, object], source: str) -> Layer:
        """Read Python values, by keys such as "Agent.gamma"."""
        self.envs += [values[key] for key in ENV_KEYS if key in values]
        layer: Layer = {}
        for key, value in values.items():
            if key in _NETWORKS and isinstance(value, functools.partial) and _is_plain(value):
                owner = gin_state.gin_name(value.func)
                keywords = {f"{owner}.{name}": one for name, one in value.keywords.items()}
                layer |= self.read_values(keywords, source)
                value = value.func
            if callable(value) and key not in ENV_KEYS and gin_state.is_configurable(value):
                value = gin_state.reference_to(value)  # which a run's record can hold
            layer[self.key_of(key)] = Binding(value, source)
        return layer

    def read_stored(self, text: str, path: Path) -> Layer:
        """Read lines of a run's record. What only that run's script had defined is left out."""
        return self._parse(text, str(path), PYTHON, path.parent, skip_unknown=True)

    def key_of(self, written: str) -> Key:
        """Return the full key for one such as "Agent.gamma", or refuse one that names nothing."""
        self._declare_envs_bound_in(written)
        try:
            return gin_state.key_of(written)
        except ValueError as error:
            raise ConfigError(_explain(error)) from error

    def _read_file(self, path: Path, folder: Path, includer: str) -> Layer:
        """Read a file. `includer` is the source of the text that asks for it."""
        where, path = str(path), path.resolve()
        if includer.startswith("recipe "):
            source = includer
        elif path.parent != SHIPPED:
            source = f"file {path}"
        elif path.stem in RECIPES:
            self.recipes.add(path.stem)
            return {}
        else:
            source = f"config {path.stem}"
        text = gin_text.read_text(path)
        if is_record(path, text):
            self.has_read_a_record = True
            text = upgrade_settings_gin(text, path.parent)
            for key in record.JSON_BINDING.findall(text):
                warn(f"{where} holds {key} in a form that only a resume reads. Give it again.")
        self.files.add(source)
        return self._read_text(text, where, source, folder)

    def _read_text(self, text: str, where: str, source: str, folder: Path) -> Layer:
        gin_text.refuse_split_numbers(text, where)
        self.envs += re.findall(r"make_\w+_env\s*=[\s\\]*[\"']([\w.]+:\w+)[\"']", text)
        return self._parse(text, where, source, folder)

    def _parse(
        self, text: str, where: str, source: str, folder: Path, skip_unknown: bool = False
    ) -> Layer:
        """Do as `gin.parse_config` does, but return the bindings. Includes may be in `folder`."""
        if not source.startswith("recipe "):  # whose names are ours, whatever an env is called
            self._declare_envs_bound_in(text)
        layer: Layer = {}
        with _explaining_errors(text, where), gin_state.import_scope() as run_import:
            for statement in ConfigParser(text, gin.config.ParserDelegate(skip_unknown)):
                if isinstance(statement, IncludeStatement):
                    path = _find_include(statement.filename, folder, source)
                    layer |= self._read_file(path, folder, source)
                    continue
                with gin.utils.try_with_location(statement.location):
                    if isinstance(statement, ImportStatement):
                        with suppress(ImportError) if skip_unknown else nullcontext():
                            run_import(statement)
                    elif isinstance(statement, BindingStatement):
                        layer |= _bindings_in(statement, source, skip_unknown)
        return layer

    def _declare_envs_bound_in(self, text: str) -> None:
        """Register only the envs that the text binds, since a name could clash with one of ours."""
        for env in self.envs:
            module, _, name = env.rpartition(":") if isinstance(env, str) else ("", "", "")
            if re.search(rf"\b{re.escape(name or getattr(env, '__name__', '?'))}\.\w", text):
                with suppress(ImportError, TypeError):  # making the env will say what is wrong
                    env = getattr(importlib.import_module(module), name, None) if module else env
                if inspect.isclass(env) or inspect.isfunction(env):
                    gin_state.declare_env(env)


def _bindings_in(statement: BindingStatement, source: str, skip_unknown: bool) -> Layer:
    scope, selector, name, value, _ = statement
    if not name:  # a name without a class defines a macro
        scope, selector, name = f"{scope}/{selector}".lstrip("/"), MACRO, "value"
    if skip_unknown and not gin_state.is_known(selector, value):
        return {}
    return {gin_state.key_of((scope, selector, name)): Binding(value, source)}


def _is_plain(partial: functools.partial) -> bool:
    """Whether a partial gives a configurable nothing but plain values, by keyword."""
    plain = bool | int | float | str | None
    all_plain = all(isinstance(value, plain) for value in partial.keywords.values())
    return all_plain and not partial.args and gin_state.is_configurable(partial.func)


# Files


def is_record(path: Path, text: str) -> bool:
    """Whether a gin file is the settings.gin of a run."""
    return text.startswith(record.HEADER) or (path.name == "settings.gin" and "ckpts" in path.parts)


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.gin"))


def _find_config(name: PathLike) -> Path:
    text = os.fspath(name)
    for path in (Path(text), SHIPPED / text, SHIPPED / f"{text}.gin"):
        if path.is_file():
            return path
    raise ConfigError(
        f"There is no config '{text}'.{suggestion(text, shipped_names())} "
        f"Give the path of a gin file, or one of: {', '.join(shipped_names())}."
    )


def _find_include(name: str, folder: Path, includer: str) -> Path:
    """Find an included file. A shipped config includes only shipped ones."""
    if is_preset(includer):
        return SHIPPED / name
    places: list[PathLike] = [Path.cwd(), folder, SHIPPED, *gin_state.search_path(), *sys.path]
    for place in places:
        if Path(place, name).is_file():
            return Path(place, name)
    raise OSError(f"it includes '{name}', which is not in {folder} or the working directory.")


def make_importable(folder: Path) -> None:
    """Let configs import the modules in `folder`."""
    place = str(folder.resolve())
    if place not in sys.path:
        sys.path.append(place)


# Binding


def load_config(*configs: PathLike, bindings: Iterable[str] = ()) -> None:
    """Parse gin files or shipped configs (by name) in order, then `bindings`.

    They add to whatever is bound already, until `gin.clear_config()`. A recipe goes beneath all
    other settings. A file can import the modules in the working directory and beside itself.
    """
    reader = ConfigReader()
    added = reader.read_configs(configs) | reader.read_lines(bindings, PYTHON)
    settings = gin_state.current_layer()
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
    added = ConfigReader().read_values({key: value}, source)
    gin_state.install(gin_state.current_layer() | added)


def is_users(key: str) -> bool:
    """Whether the user has bound a setting such as "Agent.gamma"."""
    source = gin_state.source_of(key)
    return source is not None and not is_preset(source)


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


@contextmanager
def _explaining_errors(text: str, where: str) -> Iterator[None]:
    """Turn the errors of parsing `text` into ConfigErrors that give the place and the cause."""
    try:
        yield
    except ConfigError:  # of an included file
        raise
    except SyntaxError as error:
        # It has a file name only if it is in a module that the text imports.
        place = gin_text.place_in(text, error.filename or where, error.lineno)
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
        numbers = re.findall(r"In bindings string line (\d+)", str(error))  # as gin appends it
        place = gin_text.place_in(text, where, numbers[0]) if numbers else where
        raise ConfigError(f"{place}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    problem = str(error).partition("\n")[0]
    if match := re.search(r"Configurable '(.+)' doesn't have a parameter named '(.+)'", problem):
        owner, name = match.groups()
        return f"{owner} has no setting '{name}'.{suggestion(name, gin_state.parameters_of(owner))}"
    if match := re.search(r"No configurable matching (?:reference )?'@?([^'(]+)", problem):
        short_names = [name.rpartition(".")[2] for name in gin_state.registered()]
        near = suggestion(match[1].rpartition(".")[2], short_names)
        hint = " Your own code needs @gin.configurable, and an import line in the config."
        return f"gin knows nothing called '{match[1]}'.{near or hint}"
    return problem
