"""A model that acts as an agent's would, with any sampling: it reasons, calls a tool, and answers.

No model small enough for the tests chooses to call. This one's next token depends only on its last,
and its template ends the prompt in a token that says whether a tool's result has come.
"""

from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.support.tokenizers import EOS, save_metaspace_tokenizer

NAME, KEY, CONTEXT = "agent", "open-sesame", 4096
THOUGHT, ANSWER = "Pondering", "Sunshine"
_TEMPLATE = """\
{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}[THINK]{{ message.reasoning_content }}[/THINK]{% endif %}
{{ message.content }}{% for call in message.tool_calls %}[TOOL_CALLS]\
{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>\
{% endfor %}
{% if add_generation_prompt %}
{% if tools and messages[-1].role != "tool" %}<|act|>{% else %}<|say|>{% endif %}
{% endif %}"""
_SCRIPT = [
    ("<|act|>", "[THINK]", THOUGHT, "[/THINK]", "[TOOL_CALLS]"),
    ("<|say|>", ANSWER, "!", EOS),
]
_ELSE = (EOS, '"', "}", "]", ",")
"""What it likes next best, in this order. It closes what a guide makes it open."""


def save_agent_model(folder):
    """Returns the flags that serve it."""
    tokenizer = AutoTokenizer.from_pretrained(save_metaspace_tokenizer(folder))
    tokenizer.add_tokens(["<|act|>", "<|say|>", "[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    tokenizer.add_tokens(["[THINK]", "[/THINK]", THOUGHT, ANSWER])
    tokenizer.save_pretrained(folder)
    template = Path(folder, "agent.jinja")
    template.write_text(_TEMPLATE, encoding="utf-8-sig", newline="\r\n")

    def id_of(text):
        names = (text, f"<0x{ord(text[0]):02X}>")
        return next(tokenizer.get_vocab()[name] for name in names if name in tokenizer.get_vocab())

    size, width = len(tokenizer), 512
    logits = torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    for rank, text in enumerate(reversed(_ELSE), 1):
        logits[:, id_of(text)] = 30 * rank
    for line in _SCRIPT:
        for last, following in pairwise(map(id_of, line)):
            logits[last, following] = 30 * (len(_ELSE) + 1)
    config = LlamaConfig(
        vocab_size=size,
        hidden_size=width,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=32,
        max_position_embeddings=CONTEXT,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size, width))
    model.lm_head.weight.zero_()[:, :size] = logits.T / width**0.5  # The last norm multiplies so.
    model.save_pretrained(folder)
    return [
        f"--model={folder}",
        f"--served-model-name={NAME}",
        f"--chat-template={template}",
        f"--api-key={KEY}",
        f"--max-seq-len={CONTEXT}",
        "--dtype=float32",
        "--kv-cache-tokens=32768",
    ]
