import json

import pytest

from beamwright.commands.chat_template import read_chat_template
from beamwright.errors import ConfigError

TEMPLATE = (
    "{% for m in messages %}\n{% generation %}é{{ m.content }}{%- endgeneration %}{% endfor %}"
)


@pytest.mark.parametrize(
    "saved",
    [
        TEMPLATE.encode(),
        (TEMPLATE + " \n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps({"chat_template": TEMPLATE}).encode(),
        json.dumps(TEMPLATE).encode(),
    ],
)
def test_a_file_as_editors_save_it_is_read(tmp_path, saved):
    (tmp_path / "t").write_bytes(saved)
    assert read_chat_template(str(tmp_path / "t")) == TEMPLATE


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (TEMPLATE.encode("utf-16"), "not UTF-8"),
        (TEMPLATE.encode("cp1252"), "not UTF-8"),
        (TEMPLATE[:-12].encode(), "line 2"),
        (b"", "never reads messages"),
        (json.dumps({"chat_template": [{"template": TEMPLATE}]}).encode(), "no single text"),
        (None, "cannot be read"),
    ],
)
def test_any_other_is_refused_with_its_cause(tmp_path, saved, cause):
    if saved is not None:
        (tmp_path / "t").write_bytes(saved)
    with pytest.raises(ConfigError, match=cause):
        read_chat_template(str(tmp_path / "t"))
