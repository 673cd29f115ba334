"""Flags from a file and from variables."""

import pytest

from beamwright.cli import build_parser
from tests.support.docs import blocks

SAMPLE = """\
# A comment, with é
model: my/modèle
revision: 0123
max_batch_size: 8
no-openai: yes
lora:
  sql: adapters/sql
  chat: adapters/chat
catalog: [shop=items.txt]
allowed-origins: HTTPS://App.Example.Test:443/
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def parse(content, *flags, command="serve", **variables):
        path = tmp_path / "flags.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        for name, value in variables.items():
            monkeypatch.setenv(f"BEAMWRIGHT_{name}", value)
        return build_parser().parse_args([command, f"--config={path}", *flags])

    return parse


@pytest.fixture
def refusal(parse, capsys):
    def refusal(*arguments, **variables):
        with pytest.raises(SystemExit, match="2"):
            parse(*arguments, **variables)
        errors = capsys.readouterr().err
        assert "s3cret" not in errors
        return errors.splitlines()[-1]

    return refusal


@pytest.mark.parametrize(
    "content",
    [SAMPLE, SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"), f"---\n{SAMPLE}".encode("utf-16")],
    ids=["clean", "BOM and CRLF", "UTF-16"],
)
def test_a_file_gives_the_values_as_typed(parse, content):
    got = parse(content)
    assert (got.model, got.revision, got.max_batch_size) == ("my/modèle", "0123", 8)
    assert got.openai is False
    assert got.loras == ["sql=adapters/sql", "chat=adapters/chat"]
    assert got.catalogs == ["shop=items.txt"]
    assert got.allowed_origins == ["https://app.example.test"]


@pytest.mark.parametrize("words", [["--apikey", "s3cret"], ["--apikey=s3cret"]])
def test_a_mistyped_flag_is_named_without_its_value(capsys, words):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["serve", *words])
    assert capsys.readouterr().err.endswith("unrecognized arguments: --apikey\n")


def test_the_manuals_file_is_read(parse):
    (content,) = blocks("docs/serving.md", "yaml")
    got = parse(content)
    assert (got.restart, got.enable_kv_cache_reuse, got.max_batch_size) == (True, False, 64)


@pytest.mark.parametrize("content", ["{}", "# Nothing yet\n", "---\n"])
def test_a_file_with_no_flags_changes_nothing(parse, content):
    assert parse(content).max_batch_size == 256


def test_the_command_line_wins_over_variables_and_they_over_the_file(parse):
    variables = {"MODEL": "b", "REVISION": "b", "NO_OPENAI": "false", "LORA": '["x=1", "y=2"]'}
    got = parse(SAMPLE, "--model", "c", "--catalog=c=c", **variables)
    assert (got.model, got.revision, got.max_batch_size, got.openai) == ("c", "b", 8, True)
    assert (got.loras, got.catalogs) == (["x=1", "y=2"], ["c=c"])


def test_service_variables_are_passed_over_and_a_mistyped_one_is_named(parse, capsys):
    links = {"PORT": "tcp://10.0.0.1:80", "OPENAI_PORT": "tcp://10.0.0.2:80"}
    links |= {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT_GRPC": "1", "PORT_80_TCP_ADDR": "10.0.0.1"}
    assert parse("{}", **links, TEST_KERNELS="cpu").openai_port == 9000
    assert parse("port: 81", command="openai").port == 81
    assert capsys.readouterr().err == ""
    parse("{}", APIKEY="s3cret")
    warning = "Warning: BEAMWRIGHT_APIKEY names no flag of beamwright serve.\n"
    assert capsys.readouterr().err == warning


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("model: a\napikey: s3cret", "line 2: 'apikey' is no flag here"),
        ("\n", "it is empty"),
        ("api-key: ${s3cret}", "api-key names a variable, but none is expanded"),
        ("config: other.yaml", "'config' is no flag here"),
        ("{api-key:s3cret}", "'api-key' is no flag here"),
        ("api-key:s3cret", "`flag: value`"),
        ("api-key: s3cret\napi_key: s3cret", "line 2: api-key is given twice"),
        ("api-key:", "api-key has no value"),
        ("api-key: !s3cret", "api-key has no value"),
        ("api-key: [s3cret]", "api-key takes one value"),
        ("api-key: *s3cret", "line 1 is not valid YAML: found undefined alias"),
        ("model: a\n\tapi-key: s3cret", "line 2 is not valid YAML"),
        ("triton-api-key: |\n  s3cret\n", "with no space or line end"),
        ("lora: [[a]]", "lora takes one value"),
        ("restart: perhaps", "restart"),
        ("max-batch-size: many", "flags.yaml)"),
        ("allowed-origins: example.test", "SCHEME://HOST[:PORT]"),
        ("otlp-traces-endpoint: grpc://localhost:4317", "no traces over gRPC"),
        ("model: é".encode("latin-1"), "UTF-8"),
        pytest.param("- " * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 2**21, "more than 1048576 bytes", id="large"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_no_key_is_quoted(refusal, content, cause):
    assert cause in refusal(content)


@pytest.mark.parametrize("variable", ["API_KEY", "TRITON_API_KEY", "HTTP_PORT"])
def test_an_empty_variable_is_refused_by_name(refusal, variable):
    assert refusal("{}", **{variable: ""}).endswith(f"(from BEAMWRIGHT_{variable})")
