"""Serve Hugging Face language models on Triton Inference Server."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from beamwright.commands import chat, generate, openai, repo, serve, transcribe
from beamwright.commands.flag_sources import CommandParser
from beamwright.errors import BeamwrightError
from beamwright_client import ClientError

_COMMANDS = {
    "serve": serve,
    "generate": generate,
    "chat": chat,
    "transcribe": transcribe,
    "repo": repo,
    "openai": openai,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="beamwright", description=__doc__)
    parser.add_argument("--version", action="version", version=version("beamwright"))
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=CommandParser
    )
    for name, module in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        if module in (serve, repo, openai):
            command.take_every_flag_from_variables_and_file()
        else:
            command.take_connection_from_variables()
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (BeamwrightError, ClientError, OSError) as error:
        print("beamwright:", *str(error).split(), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
