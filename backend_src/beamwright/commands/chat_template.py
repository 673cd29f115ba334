"""Reads the file of `--chat-template`."""

import json
import re
from contextlib import suppress

from beamwright.errors import ConfigError

_MOST_CHARACTERS = 2**20
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")


def read_chat_template(path: str) -> str:
    """A Jinja file, or JSON that holds one, as `chat_template.json` does."""
    import jinja2

    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"--chat-template {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"--chat-template {path} is not UTF-8. Save it as UTF-8.") from None
    if len(text) > _MOST_CHARACTERS:
        raise ConfigError(f"--chat-template {path} has more than {_MOST_CHARACTERS} characters.")
    with suppress(json.JSONDecodeError, RecursionError):
        match json.loads(text):
            case str(inner) | {"chat_template": str(inner)}:
                text = inner
            case _:
                raise ConfigError(
                    f"--chat-template {path} is JSON, but has no single text under chat_template. "
                    "Save the one template that you want as a file of its own."
                )
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        # transformers adds the tag `generation`, which is a block like `with`.
        tree = environment.parse(_GENERATION_TAG.sub(r"\1with", text))
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"--chat-template {path}, line {error.lineno}: {error.message}") from None
    if "messages" not in (name.name for name in tree.find_all(jinja2.nodes.Name)):
        raise ConfigError(f"--chat-template {path} is no chat template: it never reads messages.")
    # Blank lines that an editor left after the last tag would end every prompt.
    return text.rstrip() if text.rstrip().endswith(("%}", "#}")) else text
