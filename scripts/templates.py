"""Checks tool use against a folder of real chat templates: python -m scripts.templates FOLDER"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from beamwright.constraints.guides import GuideCompiler
from beamwright.errors import InvalidRequestError
from beamwright.http_api.chat.conversation import Message
from beamwright.http_api.chat.formats import FORMATS
from beamwright.http_api.chat.template import ChatTemplate
from beamwright.text.tokenizer import Tokenizer
from tests.support import tool_formats as support
from tests.support.guides import allows

EXACT, SPACING, NO_CHAT = "exact", "white space differs", "renders no plain chat"


def judge(template: ChatTemplate, tokenizer: Tokenizer, compiler: GuideCompiler) -> str:
    """Whether a call that is read, and then rendered, is again what the model wrote."""
    try:
        support.rendered(template, [Message("user", ["Hi"])], [])
    except InvalidRequestError:
        return NO_CHAT
    try:
        if lost := support.lost_parts(template):
            return f"FAILED: loses {', '.join(lost)}"
    except InvalidRequestError as error:
        return f"FAILED: {str(error)[:150]}"
    form, verdict = template.form, EXACT
    guide = support.guide_for(compiler, tokenizer, form)
    for call in support.CALLS:
        text = form.write([call])
        readings = [support.read_pieces(form, support.cut(text, size)) for size in (1, 2, 5, 999)]
        if not allows(guide, tokenizer, text) or any(each != readings[0] for each in readings):
            return "FAILED: its grammar or its reader"
        ((name, arguments),) = readings[0][1]
        prompt = support.rendered(template, support.history([(call[0], name, arguments)]))
        if text not in prompt and text.removesuffix(form.closing) in prompt:
            return "the template leaves a lone call unclosed"
        if json.loads(arguments) != call[2] or "".join(text.split()) not in "".join(prompt.split()):
            return "the template spells the call otherwise"
        verdict = verdict if text in prompt else SPACING
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds *.jinja")
    if not (paths := sorted(parser.parse_args().folder.glob("*.jinja"))):
        parser.error("The folder has no *.jinja file.")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = support.marks_tokenizer(folder)
    compiler, verdicts = GuideCompiler(tokenizer, len(tokenizer), [0]), Counter()
    names = {frozenset(form.texts): name for name, form in FORMATS.items()}
    for path in paths:
        template = support.template_with(tokenizer, path.read_text(encoding="utf-8-sig"))
        verdict = judge(template, tokenizer, compiler)
        name = names[frozenset(template.form.texts)] if template.knows_tools else "(taught)"
        verdicts[f"{'own format' if template.knows_tools else 'taught'}, {verdict}"] += 1
        marker = template.markers.end[:12] if template.markers else ""
        print(f"{path.stem[:44]:45}{name:15}{marker:13}{verdict}")
    compiler.close()
    print(*(f"{count:4} {verdict}" for verdict, count in verdicts.most_common()), sep="\n")
    sys.exit(any("FAILED" in verdict for verdict in verdicts))


if __name__ == "__main__":
    main()
