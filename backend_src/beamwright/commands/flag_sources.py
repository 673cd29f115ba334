"""Flags from variables and from a YAML file, as well as from the command line."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import IO, Any, NoReturn

import configargparse
import yaml

from beamwright.launch.variables import PREFIX, variable_of

_MOST_BYTES = 2**20
_CONNECTION_FLAGS = (
    "--url",
    "--api-key",
    "--triton",
    "--triton-api-key",
    "--triton-server-name",
    "--ssl-ca-certs",
)
# Kubernetes sets these in every pod, for each Service whose name starts with "beamwright".
_SERVICE_LINK = re.compile(
    r"\w+_PORT=(tcp|udp|sctp)://|\w+_SERVICE_(HOST|PORT)|\w+_PORT_\d+_(TCP|UDP|SCTP)"
)
_OF_THE_TESTS = f"{PREFIX}TEST_"


class CommandParser(configargparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        self._takes_every_flag = False
        super().__init__(
            config_file_parser_class=_YamlFile(self._flags),
            config_file_open_func=partial(open, mode="rb"),
            add_config_file_help=False,
            **options,
        )

    def take_connection_from_variables(self) -> None:
        """A caller's other flags have a server's names with other meanings, as --model has."""
        self._name_variables(_CONNECTION_FLAGS)

    def take_every_flag_from_variables_and_file(self) -> None:
        self._takes_every_flag = True
        self.add_argument(
            "--config",
            is_config_file_arg=True,
            metavar="FILE",
            help="YAML, with a line `flag: value` for each",
        )
        self._name_variables(self._flags())

    def parse_known_args(self, args: Any = None, namespace: Any = None, **options: Any) -> Any:
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(PREFIX) and not _SERVICE_LINK.match(f"{name}={value}")
        }
        if self._takes_every_flag:
            for name in sorted(variables.keys() - map(variable_of, self._flags())):
                if not name.startswith(_OF_THE_TESTS):
                    print(f"Warning: {name} names no flag of {self.prog}.", file=sys.stderr)
        options["env_vars"] = variables
        known, unknown = super().parse_known_args(args, namespace, **options)
        # What follows a mistyped flag may be a key.
        flags = [each.partition("=")[0] for each in unknown if each.startswith("--")]
        return known, flags or unknown

    def error(self, message: str) -> NoReturn:
        """Says where a bad value came from, since the command line does not show it."""
        for source, settings in self.get_source_to_settings_dict().items():
            kind, _, path = source.partition("|")
            for key, (action, _) in settings.items():
                is_given = kind in ("config_file", "environment_variables")
                if is_given and message.startswith(f"argument {action.option_strings[-1]}:"):
                    message += f" (from {path or key})"
        argparse.ArgumentParser.error(self, message)

    def _flags(self) -> dict[str, argparse.Action]:
        return {flag: a for a in self._actions if a.dest != "help" for flag in a.option_strings}

    def _name_variables(self, flags: Collection[str]) -> None:
        for flag, action in self._flags().items():
            if flag in flags:
                vars(action)["env_var"] = variable_of(flag)


class _YamlFile(configargparse.ConfigFileParser):
    """Values stay the text that was typed: YAML's types would turn a revision 0123 into 83.

    No message quotes a value or a line, which may be a key.
    """

    def __init__(self, flags: Callable[[], Mapping[str, argparse.Action]]) -> None:
        self._flags = flags

    def parse(self, stream: IO[bytes]) -> dict[str, str | list[str]]:
        try:
            return self._values(_compose(stream))
        except ValueError as error:
            raise configargparse.ConfigFileParserException(f"{stream.name}: {error}") from None

    def _values(self, root: yaml.Node | None) -> dict[str, str | list[str]]:
        if root is None or root.value == "":
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it must hold lines of the form `flag: value`")
        flags, values = self._flags(), {}
        for key_node, node in root.value:
            where = f"line {key_node.start_mark.line + 1}"
            key = _text(key_node, where).removeprefix("--").replace("_", "-")
            if f"--{key}" not in flags or key == "config":
                # Without a space after its colon, a value can end up in the key.
                raise ValueError(
                    f"{where}: {re.split('[:=]', key_node.value)[0]!r} is no flag here"
                )
            if key in values:
                raise ValueError(f"{where}: {key} is given twice")
            is_repeated = isinstance(flags[f"--{key}"].default, list)
            values[key] = (_texts if is_repeated else _text)(node, f"{where}: {key}")
        return values


def _compose(stream: IO[bytes]) -> yaml.Node | None:
    content = stream.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ValueError(f"it has more than {_MOST_BYTES} bytes")
    if not content.strip():  # As a command that failed leaves it. Its keys would be missing.
        raise ValueError("it is empty")
    try:
        return yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(?<=alias) .*|(?<=handle) .*", "", error.problem or "")
        raise ValueError(f"line {line} is not valid YAML: {problem}") from None
    except yaml.YAMLError:
        raise ValueError("it is not plain text in UTF-8") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _texts(node: yaml.Node, where: str) -> list[str]:
    """For a flag that may be repeated. A mapping stands for NAME=VALUE."""
    if isinstance(node, yaml.MappingNode):
        return [f"{_text(name, where)}={_text(value, where)}" for name, value in node.value]
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [_text(item, where) for item in items]


def _text(node: yaml.Node, where: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"{where} takes one value")
    if node.tag.endswith(":null") or not node.value:
        raise ValueError(f"{where} has no value")
    if re.fullmatch(r"\$\{\w+\}", node.value):  # Or a key would be that well-known text.
        raise ValueError(f"{where} names a variable, but none is expanded. Set {PREFIX}<FLAG>")
    return node.value
