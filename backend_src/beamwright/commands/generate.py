"""Stream a prompt's continuation from a running server to the terminal."""

import argparse
import json
import sys
from collections.abc import Iterable

from beamwright.commands import access_flags, field_flags
from beamwright.commands.standard_input import piped_as_utf8
from beamwright.fields import FIELDS
from beamwright.sampling_config import SamplingConfig
from beamwright_client import Client, Result

_MAX_TOKENS = 128
_FIELDS = field_flags.offered(FIELDS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="the text to continue, or - to read standard input")
    access_flags.add_triton_connection(parser)
    field_flags.add_arguments(parser, _FIELDS)
    parser.set_defaults(max_tokens=_MAX_TOKENS)


def run(arguments: argparse.Namespace) -> None:
    prompt = arguments.prompt
    if prompt == "-":
        with piped_as_utf8():
            prompt = sys.stdin.read()
    fields = field_flags.values_of(arguments, _FIELDS)
    sampling = SamplingConfig(**fields)
    with Client(
        arguments.triton,
        api_key=arguments.triton_api_key,
        ca_certs=arguments.ssl_ca_certs,
        server_name=arguments.triton_server_name,
    ) as client:
        if sampling.is_beam_search or sampling.num_sequences > 1:
            _print_each(client.generate(prompt, exclude_input_in_output=True, **fields))
        elif client.can_stream():
            _print_stream(client.stream(prompt, **fields))
        else:
            _print_stream([client.generate(prompt, exclude_input_in_output=True, **fields)])


def _print_stream(results: Iterable[Result]) -> None:
    for result in results:
        # The checkpoint's defaults may ask for beams, which only the last response has whole.
        if "settled_lengths" in result.tensors:
            continue
        (sequence,) = result.sequences
        print(sequence.reasoning, end="", file=sys.stderr, flush=True)
        print(sequence.text, end="", flush=True)
    print()


def _print_each(result: Result) -> None:
    """Beams change until the end, so several sequences come whole: one JSON string a line."""
    for sequence in result.sequences:
        print(json.dumps(sequence.text, ensure_ascii=False))
