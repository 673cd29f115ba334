"""What users can depend on, read from the installed package as facts: words about subjects.

A release's facts must all stay true. New ones may join them.
"""

import argparse
import dataclasses
import inspect
import json
import pkgutil
import re
import textwrap
import typing
from collections import defaultdict
from urllib.request import Request, urlopen

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

from beamwright.cli import build_parser

# The manual names it, though the package does not export it.
_DOCUMENTED = ["beamwright.errors.EngineStoppedError"]
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
_RESULTS = ("RequestOutput", "SequenceOutput", "Result", "Sequence")
_TEXT = {"text_input": "Hi", "max_tokens": 2}
_COMPLETION = {"prompt": "Hi", "max_tokens": 2, "temperature": 0}
_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "temperature": 0}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def render(facts):
    lines = (f"{subject}: {' '.join(words)}" for subject, words in facts.items())
    style = {"subsequent_indent": "    ", "break_long_words": False, "break_on_hyphens": False}
    return "".join(textwrap.fill(line, 100, **style) + "\n" for line in lines)


def parse(text):
    entries = (entry.partition(":") for entry in re.split(r"\n(?=\S)", text))
    return {subject: words.split() for subject, _, words in entries}


def lost(pinned, present):
    """The pinned facts that no longer hold."""
    return [
        f"{subject}: {word}"
        for subject, words in pinned.items()
        for word in words
        if word not in present.get(subject, ())
    ]


def python_names():
    names = [
        f"{package}.{name}"
        for package in ("beamwright", "beamwright_client")
        for name in pkgutil.resolve_name(package).__all__
    ]
    facts = {}
    for name in names + _DOCUMENTED:
        facts |= _describe(name, pkgutil.resolve_name(name))
    return facts


def _describe(name, thing):
    if not inspect.isclass(thing):
        return {name: _arguments(thing)} if callable(thing) else {name: ["exists"]}
    if issubclass(thing, Exception):
        return {name: [f"is-{base.__name__}" for base in thing.__mro__[1:-2]]}
    if thing.__name__ in _RESULTS:
        return _result(name, thing)
    facts = {name: _arguments(thing)}
    if attributes := _attributes(thing):
        facts[f"{name} attributes"] = attributes
    for key, member in inspect.getmembers(thing, inspect.isfunction):
        if key in _PROTOCOLS:
            facts[name].append(key)
        elif not key.startswith("_"):
            facts[f"{name}.{key}"] = _arguments(member)
    return facts


def _result(name, kind):
    """Users read results and make none, so only attributes count, and those of their parts."""
    facts = {f"{name} attributes": _attributes(kind)}
    for key, hint in typing.get_type_hints(kind).items():
        for part in (hint, *typing.get_args(hint)):
            if _fields(part) and part.__name__ not in _RESULTS:
                facts |= _result(f"{name}.{key}", part)
    return facts


def _fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def _attributes(kind):
    properties = inspect.getmembers(kind, lambda member: isinstance(member, property))
    return [key for key in (*_fields(kind), *dict(properties)) if not key.startswith("_")]


def _arguments(function):
    """`0=model` is a place, `model='x'` a default, and `needs(...)` what a call must give."""
    words, needed = [], []
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            words.append("*" if parameter.kind is parameter.VAR_POSITIONAL else "**")
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            words.append(f"{place}={parameter.name}")
        if parameter.default is parameter.empty:
            needed.append(parameter.name)
        else:
            words.append(f"{parameter.name}={parameter.default!r}".replace(" ", ""))
    kind = "async" if inspect.iscoroutinefunction(function) else "plain"
    return [kind, f"needs({','.join(needed)})", *words]


def flags():
    return _flags_of("beamwright", build_parser())


def _flags_of(command, parser):
    """`--flag=default` takes a value, `--flag:x` is a choice, and a bare flag is a switch."""
    words, needed, subcommands = [], [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                subcommands |= _flags_of(f"{command} {name}", subparser)
        elif action.required:
            needed += action.option_strings[:1] or [action.dest]
        else:
            many = "..." if isinstance(action, argparse._AppendAction) else ""
            default = "" if action.default in (None, []) else action.default
            if getattr(action, "env_var", None) == "BEAMWRIGHT_API_KEY":
                default = f"${action.env_var}"
            for flag in action.option_strings:
                words.append(flag if action.nargs == 0 else f"{flag}={default}{many}")
                words += [f"{flag}:{choice}" for choice in action.choices or ()]
    return {command: [f"needs({','.join(needed)})", *words], **subcommands}


def read_config(model_folder):
    return text_format.Parse((model_folder / "config.pbtxt").read_text(), ModelConfig())


def models(repository):
    facts = {}
    for folder in sorted(repository.iterdir()):
        config = read_config(folder)
        needed = [tensor.name for tensor in config.input if not tensor.optional]
        facts[config.name] = [
            f"max_batch_size={config.max_batch_size}",
            f"decoupled={config.model_transaction_policy.decoupled}",
            f"needs({','.join(needed)})",
        ]
        for side in ("input", "output"):
            facts[f"{config.name} {side}"] = [
                f"{tensor.name}={DataType.Name(tensor.data_type)}{list(tensor.dims)}"
                for tensor in getattr(config, side)
            ]
        # The format's number may rise.
        facts[f"{config.name} parameters"] = [
            f"{key}={value.string_value}"
            for key, value in sorted(config.parameters.items())
            if key != "beamwright_format"
        ]
    return facts


def routes(server):
    """Each route's status and media type, and the keys of what it answers."""
    openai, triton = server.openai_url.removesuffix("/v1"), f"http://{server.http_url}"
    with urlopen(f"{openai}/v1/models", timeout=60) as response:
        model = json.load(response)["data"][0]["id"]
    tensors = [
        {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["Hi"]},
        {"name": "max_tokens", "datatype": "INT32", "shape": [1, 1], "data": [2]},
    ]
    completion, chat = ({"model": model, **body} for body in (_COMPLETION, _CHAT))
    calls = [
        (openai, "GET /health", None),
        (openai, "HEAD /health", None),
        (openai, "GET /v1/models", None),
        (openai, "GET /v1/models/{model}", None),
        (openai, "POST /v1/completions", completion | {"logprobs": 0}),
        (openai, "POST /v1/completions streamed", completion | _STREAM),
        (openai, "POST /v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 1}),
        (openai, "POST /v1/chat/completions streamed", chat | _STREAM),
        (triton, "GET /v2/health/ready", None),
        (triton, "POST /v2/models/ensemble/generate", _TEXT),
        (triton, "POST /v2/models/ensemble/generate_stream", _TEXT | {"stream": True}),
        (triton, "POST /v2/models/tensorrt_llm_bls/generate", _TEXT),
        (triton, "POST /v2/models/tensorrt_llm_bls/generate_stream", _TEXT | {"stream": True}),
        (triton, "POST /v2/models/tensorrt_llm_bls_unary/infer", {"inputs": tensors}),
    ]
    facts = {}
    for origin, subject, body in calls:
        method, path, *_ = subject.format(model=model).split()
        data = body and json.dumps(body).encode()
        request = Request(origin + path, data, {"Content-Type": "application/json"}, method=method)
        with urlopen(request, timeout=60) as response:
            documents = re.findall(r"^(?:data: )?(\{.*)$", response.read().decode(), re.MULTILINE)
        keys = {key for document in documents for key in _keys(json.loads(document))}
        facts[subject] = [str(response.status), response.headers.get_content_type(), *sorted(keys)]
    return facts


def _keys(value, path=""):
    if isinstance(value, list) and value:
        return [key for entry in value for key in _keys(entry, path)]
    # A completion has tokens for keys there.
    if isinstance(value, dict) and value and path != ".choices.logprobs.top_logprobs":
        return [key for name, entry in value.items() for key in _keys(entry, f"{path}.{name}")]
    return [path]


def metrics(server):
    """Each family's kind, the labels of its series, and their values."""
    with urlopen(f"http://{server.metrics_url}/metrics", timeout=60) as response:
        page = response.read().decode()
    facts = defaultdict(list)
    for name, kind in re.findall(r"^# TYPE ((?:beamwright|nv_trt_llm)_\w+) (\w+)", page, re.M):
        facts[name].append(kind)
        for text in re.findall(rf"^{name}(?:_bucket)?\{{(.*)\}}", page, re.MULTILINE):
            labels = sorted(re.findall(r'(\w+)="(.*?)"', text))
            facts[name].append(f"labels({','.join(key for key, _ in labels)})")
            facts[name] += [f"{key}={value}" for key, value in labels]
    return {name: sorted(set(words)) for name, words in sorted(facts.items())}
