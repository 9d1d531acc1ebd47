"""YAML with the scalars that people mean, no repeated keys, and bounded size."""

import re
from pathlib import Path
from typing import Any

import yaml

from nemo_distill.encoding import detect_encoding
from nemo_distill.errors import BadInput

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias written out

KeyPath = tuple[str | int, ...]

# PyYAML follows YAML 1.1, where 1e-4 is text, 4:00:00 is 14400 and 010 is eight.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _problem(f"nested more than {MAX_DEPTH} deep", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


for _tag, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


class _Spelt:
    """A number that gives the text in which it was written, so that `name: 1.10` is not 1.1."""

    text = ""

    def __str__(self) -> str:
        return self.text


class _SpeltFloat(_Spelt, float):
    pass


class _SpeltInt(_Spelt, int):
    pass


def _spelt(loader: _Loader, node: Any) -> object:
    is_whole = node.tag.endswith("int")
    number = _SpeltInt(loader.construct_yaml_int(node)) if is_whole else _SpeltFloat(loader.construct_yaml_float(node))
    number.text = node.value
    return number


class _SpellingLoader(_Loader):
    pass


for _tag in ("int", "float"):
    _SpellingLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _spelt)


def plain_numbers(value: Any) -> Any:
    """For values that no field's type converts."""
    if isinstance(value, dict):
        return {key: plain_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain_numbers, value))
    return value + 0 if isinstance(value, _SpeltInt | _SpeltFloat) else value


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _key_lines(root: yaml.Node) -> dict[KeyPath, int]:
    """The line of each key. The same walk refuses repeated keys and aliases that blow up."""
    lines: dict[KeyPath, int] = {}
    pending: list[tuple[KeyPath, yaml.Node]] = [((), root)]
    visited = 0
    while pending:
        path, node = pending.pop()
        visited += 1
        if visited > MAX_VALUES or len(path) > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise _problem(f"with its aliases written out, this has more than {limits}", node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            pending += [((*path, index), item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise _problem("a key must be a name", key.start_mark)
                here = (*path, key.value)
                if here in lines:
                    name = ".".join(map(str, here))
                    raise _problem(f"{name} is repeated (first on line {lines[here]}); keep one", key.start_mark)
                lines[here] = key.start_mark.line + 1
                pending.append((here, value))
    return lines


def _remedy(problem: str, text: str) -> str:
    if "\\t" in problem:
        return "; indent with spaces"
    if not problem.startswith(("mapping values", "could not find", "expected", "found character")):
        return ""
    if pasted := re.search(r"(:|^ *)\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.end()) + 1
        return f"; line {line} holds a no-break space, as web pages do: type a plain one"
    return "; check the indentation, the space after each colon, and that text with : { [ or ` is in quotes"


def parse_yaml(text: str, origin: str, keep_spelling: bool = False) -> tuple[Any, dict[KeyPath, int]]:
    """The document, and the line of each of its keys."""
    try:
        loader = (_SpellingLoader if keep_spelling else _Loader)(text)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        lines = _key_lines(root)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{origin}{line}: {error.problem}{_remedy(str(error.problem), text)}") from None
    except yaml.reader.ReaderError as error:
        line = str(text.count("\n", 0, error.position) + 1)
        raise BadInput(f"{origin}:{line}: holds the control character {error.character:#x}; remove it") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # The last three: tags like `!!int x`.
        raise BadInput(f"{origin}: not YAML: {error}") from None


def read_text(path: Path) -> str:
    """A small settings file, in any Unicode encoding and with any line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise BadInput(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a settings file")
        return raw.decode(detect_encoding(raw[:4096])).replace("\r\n", "\n")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise BadInput(f"{path}:{line}: not Unicode text; save the file as UTF-8") from None


def read_mapping(path: Path, keep_spelling: bool = False) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    document, lines = parse_yaml(read_text(path), str(path), keep_spelling)
    if not isinstance(document, dict | None):
        raise BadInput(f"{path} must hold `key: value` lines, not a {type(document).__name__}")
    return document or {}, lines


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either YAML dialect would not read back as text."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"(?:{_SCALARS['float']})$"), None)


def dump_yaml(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
