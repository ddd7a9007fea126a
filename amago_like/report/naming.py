"""Tells a run's task from its method, and names both from the run's settings."""

import ast
import re
from pathlib import PurePath

from amago_like.report.runs import RunRecord

# These say where a run is stored and how it is logged, not what it does.
INCIDENTAL = re.compile(
    r"Experiment\.(seed|run_name|ckpt_base_dir|resume|steps_per_run|verbose|log_to_\w+|wandb_\w+)"
    r"|Evaluator\.(random|reference)_score"
)
# These are often tuned for each task, so they alone do not make another method.
OFTEN_BY_TASK = re.compile(
    r"Experiment\.(make_train_env|data_from|epochs|budget|max_minutes|target_score)"
)
_TRAIN_ENV, _VAL_ENV = "Experiment.make_train_env", "Experiment.make_val_env"


def plain_value(text: str) -> str:
    """Return gin's text for a value without its quotes, or a class's mark and module."""
    if re.fullmatch(r"'[^']*'|\"[^\"]*\"", text):
        return text[1:-1]
    return re.sub(r"^@([a-z_]+\.)*", "", text)


def describe_setting(key: str, text: str) -> str:
    """Return "Agent.gamma=0.9", or the value alone where that names a class or an env."""
    if key in (_TRAIN_ENV, _VAL_ENV) or (key.endswith("_type") and text.startswith("@")):
        return plain_value(text)
    return f"{key.removeprefix('Experiment.')}={plain_value(text)}"


def _scored_env_key(run: RunRecord) -> str:
    return _TRAIN_ENV if run.settings.get(_VAL_ENV, "None") == "None" else _VAL_ENV


def _env_of(run: RunRecord) -> str:
    named = run.settings.get(_scored_env_key(run), "None")
    if named != "None":
        return plain_value(named)
    if run.env_names:  # gin never saw a script's env
        return ", ".join(sorted(run.env_names))
    data = run.settings.get("Experiment.data_from", "None")
    return "no env" if data == "None" else PurePath(plain_value(data)).name


def _is_env_argument(run: RunRecord, key: str) -> bool:
    """Return whether the setting belongs to the class or function that makes the env."""
    scope, _, owner = key.rpartition(".")[0].rpartition("/")
    words = re.findall(r"[\w-]+", _env_of(run))
    return owner.rpartition(".")[2] in words and (not scope or scope in words)


def _sets_task(run: RunRecord, key: str) -> bool:
    """Return whether this setting changes what the run is scored on."""
    of_scoring = (_scored_env_key(run), _VAL_ENV, "Experiment.env_kwargs", "Evaluator.metric")
    return key in of_scoring or _is_env_argument(run, key)


def task_of(run: RunRecord) -> str:
    """Return the env that the run is scored in, with its arguments and any metric of its own."""
    given = {
        key.rpartition(".")[2]: plain_value(text)
        for key, text in run.chosen.items()
        if _is_env_argument(run, key)
    }
    kwargs = run.settings.get("Experiment.env_kwargs", "None")
    try:
        given |= {key: str(value) for key, value in (ast.literal_eval(kwargs) or {}).items()}
    except (AttributeError, SyntaxError, TypeError, ValueError):  # it holds gin references
        given["env_kwargs"] = kwargs
    details = [f"{key}={given[key]}" for key in sorted(given, key=str)]
    metric = run.settings.get("Evaluator.metric", "None")
    if metric != "None":
        details.append(plain_value(metric))
    return _env_of(run) + (f" ({', '.join(details)})" if details else "")


def method_settings(run: RunRecord) -> dict[str, str]:
    """Return the settings that say how the run learns, as far as the user chose them."""
    return {
        key: text
        for key, text in (run.chosen or run.settings).items()
        if not (INCIDENTAL.fullmatch(key) or _sets_task(run, key))
    }
