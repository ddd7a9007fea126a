"""Keeps keys, tokens and passwords out of whatever is printed or made to be shared.

A secret is recognised by the name that it is given under, or by its own form, such as a password
in a URL. `redact` takes Python values as well as text in gin, JSON or plain words.
"""

import enum
import functools
import inspect
import json
import re
import urllib.parse
from collections.abc import Callable, Collection
from typing import Any

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase|code)|credential|api_?(key|token|secret)|secret_?key|webhook"
    r"|(access|private|auth|licen[cs]e|client|app|account|subscription|service|signing|ssh)"
    r"_?keys?(_|$)"
    r"|(token|secrets?|authorization|bearer|jwt)(_(value|str|string|\d+))?$"
    r"|(^|_)(pwd?|pass|auth|creds|login)$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|secret_.*|token_.*|cookies?|sig|signature|session_id)$")
_ORDINARY_NAME = re.compile(
    r"_(file|path|dir|name|env|var|type|mode|length|len|size|dim|count|prob|reward|cost)$"
    r"|^(n|num|min|max)_|(^|_)(forward|backward|first|second|last|single|low|high)_pass$"
    r"|(^|_)(mask|obs|observation|action|reward|state|info|goals?|achieved|image|pixels?|camera"
    r"|proprio|split|sort|input|output|label|target|time|index|column|metric|success|done"
    r"|pad|padding|bos|eos|cls|sep|unk|start|end|stop|special|blank|per)_(key|token)$"
    r"|(^|_)(hdf5?|h5|table|feature|price|symbol|ticker|pair)_key$"
)
_WORD = r"(([A-Za-z][a-z]{0,14}|[A-Z]{2,4})\d{0,2}|\d{1,2})"
_PLAIN_WORDS = re.compile(rf"{_WORD}([_./ ]{_WORD})*")
# What columns and entries are called: adjClose, sensor_123, store-id. Keys have longer words.
_PART = r"(?![a-f]{8})([A-Za-z][a-z]{0,11}([A-Z][a-z]{2,11}){0,3}|[A-Z]{2,4})\d{0,2}"
_ENTRY_NAME = re.compile(
    rf"({_PART}|\d\d?)([_./ ]({_PART}|\d{{1,4}}))*|[a-z]{{1,12}}-[a-z]{{1,12}}"
)
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[]|self\.")  # as a traceback quotes it
# Such as <pad> or [CLS].
_PLACEHOLDER = re.compile(r"|None|null|[Tt]rue|[Ff]alse|<\S+>|<hidden \d+>|\[\w+\]")
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
# In each, the group named `secret` is what must be hidden.
_SECRET_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s:/'\"]*:(?!\d+/)(?P<secret>[^\s'\"]+)@(?=[\w\[/])",
        r"https?://(?P<secret>[\w.~%-]{6,})@",
        r"\bBearer (?P<secret>(?![a-z]+\b)[\w.~+/=-]{6,})",
        r"\bBasic (?![A-Z]?[a-z]+(?:[A-Z][a-z]{2,})*\d*\b)"  # base64, and not a name
        r"(?P<secret>(?:[A-Za-z\d+/]{4})+[A-Za-z\d+/]{2}[A-Za-z\d+/=]{2})(?![\w-])",
        r"(?<![\w-])(?P<secret>(?:sk-|sk_live_|hf_|gh[pos]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza)"
        r"(?=[\w-]*[A-Z\d])[\w-]{16,}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)",
        r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>.+?)-----END",
    )
]
# A name and what leads to its value: `name = `, `'name': `, `('name', ` or `--name `.
_NAMED = re.compile(
    r"(?<![\w-])(?P<assigned>[\w-]+)(?:\\?['\"])?[ \t]*(?P<sign>[=:])[ \t]*(?:\\\n\s*)?"
    r"|(?:(?<=\[[\[(])|(?<=[\])], [\[(]))['\"](?P<paired>[\w-]+)['\"], "
    r"|(?<![\w-])--(?P<flag>[\w-]+)(?: +|['\"], )"
)
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|\\"[^"\n]*\\\""""
_LITERAL = re.compile(rf"b?(?P<quoted>{_QUOTED})(?P<colon>:)?|[\[({{]|[\])}}]")
_BARE_VALUE = re.compile(r"(?:(?:Bearer|Basic|Token) )?(?:<hidden \d+>|[^\s'\"&;,)\]}])+")
_SHORTEST_SECRET = 4

Hide = Callable[[str], str]
_of_this_process: set[str] = set()


class _Secrecy(enum.IntEnum):
    """How surely a name marks a secret. For a name such as `broker_key`, the value decides."""

    ORDINARY = 0
    DOUBTFUL = 1
    SECRET = 2


class Numbering:
    """Hides each distinct secret under its own number, so that runs can still be told apart."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def __call__(self, secret: str) -> str:
        number = self._numbers.setdefault(secret, len(self._numbers) + 1)
        return f"<hidden {number}>"


def redact(
    value: Any, name: str = "", known: Collection[str] | None = None, hide: Hide | None = None
) -> Any:
    """Return a copy of `value` with each secret replaced by `HIDDEN`.

    Args:
        value: Text, or any nesting of dicts, lists, tuples and partials. Other objects are kept.
        name: The setting or argument that has this value.
        known: Secrets to hide wherever they appear. The default is those given to `note_secrets`.
        hide: Gives the text for each secret, in place of `HIDDEN`. See `Numbering`.
    """
    secrets = _of_this_process if known is None else known
    return _Search(hide or (lambda _: HIDDEN), secrets).in_value(value, _secrecy_of(name))


def find_secrets(value: Any, name: str = "") -> set[str]:
    """Return the secrets that `redact` would recognise in `value`."""
    found: set[str] = set()

    def collect(secret: str) -> str:
        found.add(secret)
        return secret

    _Search(collect, ()).in_value(value, _secrecy_of(name))
    return found


def note_secrets(value: Any, name: str = "") -> None:
    """Have `redact` hide the secrets in `value` from now on, even in the text of an error."""
    _of_this_process.update(find_secrets(value, name))


@functools.lru_cache(maxsize=4096)
def _secrecy_of(name: str) -> _Secrecy:
    argument = re.split(r"[./]", name)[-1]
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|[- ]", "_", argument).lower().strip("_")
    if _ORDINARY_NAME.search(words):
        return _Secrecy.ORDINARY
    if _SECRET_NAME.search(words):
        return _Secrecy.SECRET
    return _Secrecy.DOUBTFUL if _DOUBTFUL_NAME.search(words) else _Secrecy.ORDINARY


def _is_secret(text: str, secrecy: _Secrecy) -> bool:
    if secrecy is _Secrecy.ORDINARY or _PLACEHOLDER.fullmatch(text):
        return False
    if _NUMBER.fullmatch(text):
        return secrecy is _Secrecy.SECRET and text.isdecimal() and len(text) >= _SHORTEST_SECRET
    return secrecy is _Secrecy.SECRET or not _ENTRY_NAME.fullmatch(text)


def _is_pair(item: Any) -> bool:
    return type(item) in (list, tuple) and len(item) == 2 and isinstance(item[0], str)


class _Search:
    """Copies a value, and passes each secret in it through `hide`."""

    def __init__(self, hide: Hide, known: Collection[str]) -> None:
        self._hide = hide
        long_enough = (secret for secret in known if len(secret) >= _SHORTEST_SECRET)
        self._known = sorted(long_enough, key=lambda secret: (-len(secret), secret))

    def in_value(self, value: Any, secrecy: _Secrecy) -> Any:
        if isinstance(value, str | int) and _is_secret(str(value), secrecy):
            return self._hide(str(value))
        if isinstance(value, str):
            return self._in_text(value)
        if isinstance(value, bytes) and secrecy is _Secrecy.SECRET:
            return self._hide(value.decode(errors="replace"))
        if isinstance(value, dict):
            if value.keys() in ({"module", "name"}, {"gin"}, {"unsaved"}):
                return value  # this is how our JSON names a class or a reference
            return {key: self._under(key, item, secrecy) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._in_items(value, secrecy))
        if isinstance(value, functools.partial):
            return self._in_partial(value)
        return value

    def _under(self, name: object, value: Any, outer: _Secrecy) -> Any:
        return self.in_value(value, max(outer, _secrecy_of(str(name))))

    def _in_items(self, items: list | tuple, secrecy: _Secrecy) -> list[Any]:
        if all(type(item) is float for item in items):  # an env may be given a long table
            return list(items)
        if all(map(_is_pair, items)):
            return [type(one)([one[0], self._under(one[0], one[1], secrecy)]) for one in items]
        copied, flag = [], ""
        for item in items:
            copied.append(self._under(flag, item, secrecy))
            is_flag = isinstance(item, str) and re.fullmatch(r"--[\w-]+", item)
            flag = item if is_flag else ""
        return copied

    def _in_partial(self, partial: functools.partial) -> functools.partial:
        try:
            names = list(inspect.signature(partial.func).parameters)
        except (TypeError, ValueError):  # some built-in functions have no signature
            names = []
        names += [""] * len(partial.args)
        pairs = zip(names, partial.args, strict=False)
        args = [self._under(name, value, _Secrecy.ORDINARY) for name, value in pairs]
        keywords = self.in_value(partial.keywords, _Secrecy.ORDINARY)
        return functools.partial(partial.func, *args, **keywords)

    def _in_text(self, text: str) -> str:
        for secret in self._known:
            text = _replace(secret, text, self._hide)
        for form in _SECRET_FORMS:
            text = form.sub(self._hide_group, text)
        parts, done = [], 0
        for named in _NAMED.finditer(text):
            secrecy = _secrecy_of(named["assigned"] or named["paired"] or named["flag"])
            if named.start() < done or secrecy is _Secrecy.ORDINARY:
                continue
            for start, end in _value_spans(text, named, secrecy):
                parts += [text[done:start], self._hide(text[start:end])]
                done = end
        return "".join(parts) + text[done:]

    def _hide_group(self, match: re.Match[str]) -> str:
        start, end = match.span("secret")
        before, after = match.string[match.start() : start], match.string[end : match.end()]
        return before + self._hide(match["secret"]) + after


def _value_spans(text: str, named: re.Match[str], secrecy: _Secrecy) -> list[tuple[int, int]]:
    """Find the secrets in the value that follows a name: a bare word, or each quoted string."""
    if not _LITERAL.match(text, named.end()):
        bare = _BARE_VALUE.match(text, named.end())
        if bare is None or re.fullmatch(r"[@%][\w./]+\(?", bare[0]):  # a reference of gin's
            return []
        if _CODE.match(bare[0]) and (secrecy is _Secrecy.DOUBTFUL or " = " in named[0]):
            return []
        is_prose = named["sign"] == ":" and _PLAIN_WORDS.fullmatch(bare[0].rstrip("."))
        return [bare.span()] if _is_secret(bare[0], secrecy) and not is_prose else []
    spans, depth = [], 0
    for token in _LITERAL.finditer(text, named.end()):
        if token["quoted"] is None:
            depth += 1 if token[0] in "[({" else -1
        elif not (depth and token["colon"]):  # the keys of a dict are kept
            quote = 2 if token["quoted"].startswith("\\") else 1
            start, end = token.start("quoted") + quote, token.end("quoted") - quote
            if _is_secret(text[start:end], secrecy):
                spans.append((start, end))
        if depth == 0:
            break
    return spans


def _replace(secret: str, text: str, hide: Hide) -> str:
    """Hide a known secret, also as Python, JSON and URLs escape it."""
    if _PLAIN_WORDS.fullmatch(secret) or secret.isdecimal():
        # A password such as "test" may well be part of a path, or of another word or number.
        alone = rf"(?<![\w/.-]){re.escape(secret)}(?![\w/-]|://|\.\w)"
        return re.sub(alone, lambda _: hide(secret), text)
    escaped = repr(secret)[1:-1], json.dumps(secret)[1:-1]
    in_urls = urllib.parse.quote(secret, safe="", errors="replace"), urllib.parse.unquote(secret)
    for spelling in (secret, *escaped, *in_urls):
        if spelling in text:
            text = text.replace(spelling, hide(secret))
    return text
