"""The format of `settings.gin`, the record of its settings that a run is reopened from.

It is a gin config whose bindings are grouped under comments that give their source. A value that
gin cannot write, such as an array, is kept as JSON in a comment.
"""

import json
import re
import tokenize
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from amago_like.errors import FormatError
from amago_like.settings.layers import UNRECORDED, short_key

HEADER = "# The settings of an amago_like run, format 2. Give this file to --config to repeat it.\n"
# gin indents the further lines of a long value.
BINDING = re.compile(r"^(?P<key>[\w./]+)(?P<rest> = .*(?:\n[ \t].*)*)", re.MULTILINE)
# The settings that are kept as JSON where gin cannot write them. Others must be given again.
JSON_KEYS = re.compile(r"Experiment\.(\w+_type|env_kwargs)|Game\.opponent")
_SOURCE, _JSON = "# Source: ", "# As JSON: "
JSON_BINDING = re.compile(rf"^{_JSON}(\S+) = ", re.MULTILINE)


class Line(NamedTuple):
    """A binding in a record. Nothing that it names has been looked up or imported."""

    key: str
    value: Any
    source: str
    text: str


class Record(NamedTuple):
    """The statements of a record.

    Attributes:
        imports: The text of each import statement, by its module.
        json_values: The bindings that gin could not write. They have no text.
    """

    imports: dict[str, str]
    bindings: list[Line]
    json_values: list[Line]


def format_record(config: str, sources: Mapping[str, str], json_values: Mapping[str, Any]) -> str:
    """Arrange the text of a gin config as a record. The mappings are by short key."""
    groups = defaultdict(list)
    for binding in BINDING.finditer(config):
        groups[sources.get(short_key(binding["key"]), UNRECORDED)].append(binding[0])
    for key, value in json_values.items():
        groups[sources.get(key, UNRECORDED)].append(f"{_JSON}{key} = {json.dumps(value)}")
    others = BINDING.sub("", config).split("\n")
    lines = [line for line in others if line and not line.startswith("#")]
    for source, bindings in sorted(groups.items()):
        lines += ["", _SOURCE + json.dumps(source), *bindings]
    return HEADER + "\n".join(lines) + "\n"


class _Inert(config_parser.ParserDelegate):
    """Lets gin's parser read references and macros without looking them up."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> None:
        return None

    def macro(self, macro_name: str) -> str:
        return f"%{macro_name}"


def parse_record(text: str, path: Path) -> Record:
    """Split a record into its statements, without running any of them."""
    try:
        return _parse(text)
    except (SyntaxError, TypeError, ValueError, RecursionError, tokenize.TokenError) as error:
        problem = str(error).partition("\n")[0]
        raise FormatError(f"{path} is damaged: {problem}") from error


def _parse(text: str) -> Record:
    record, lines = Record({}, [], []), text.split("\n")
    source, source_by_line = UNRECORDED, []
    for line in lines:
        if line.startswith(_SOURCE):
            source = str(json.loads(line.removeprefix(_SOURCE)))
        elif line.startswith(_JSON):
            key, _, value = line.removeprefix(_JSON).partition(" = ")
            if JSON_KEYS.fullmatch(key):
                record.json_values.append(Line(key, json.loads(value), source, ""))
        source_by_line.append(source)

    statements = list(config_parser.ConfigParser(text, _Inert()))
    starts = [statement.location.line_num - 1 for statement in statements]
    for statement, start, end in zip(statements, starts, [*starts[1:], None], strict=False):
        if isinstance(statement, config_parser.ImportStatement):
            record.imports[statement.module] = statement.format()
        elif isinstance(statement, config_parser.BindingStatement):
            key = f"{statement.scope}/{statement.selector}.{statement.arg_name}".strip("/.")
            own_text = "\n".join(lines[start:end])
            record.bindings.append(
                Line(short_key(key), statement.value, source_by_line[start], own_text)
            )
        else:
            raise ValueError("it has an include or a block, which no run writes.")
    return record
