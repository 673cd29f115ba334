"""Small tokenizers of both common kinds, trained offline and loadable by AutoTokenizer."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

VOCAB_SIZE = 384
EOS = "<|endoftext|>"
SPECIAL_TOKENS = [EOS, "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = [
    "one, two, three, four, five, six, seven, eight, nine, ten, and then one more again.",
    "The capital of France is Paris, and the capital of Japan is Tokyo.\n\nHello world.",
    '{"name": "red", "items": ["green","blue"], "done": true, "next": null, "more": false}',
    "<think>Is the answer yes, no or maybe?</think>\n<think>It is 100.</think>{} é é 聪 聪",
]


def save_byte_level_tokenizer(folder):
    """Like GPT-2's: VOCAB_SIZE ids, of which 0 ends the text. It adds no token to a prompt."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    _train(tokenizer, SPECIAL_TOKENS, pre_tokenizers.ByteLevel.alphabet(), VOCAB_SIZE)
    return _save(tokenizer, folder)


def save_metaspace_tokenizer(folder):
    """Like Llama 2's: VOCAB_SIZE ids, of which 0 ends the text. A prompt starts with `<s>`."""
    special_tokens = [*SPECIAL_TOKENS, "<s>"]
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    _train(trained, special_tokens, [], VOCAB_SIZE - 256)
    learnt = json.loads(trained.to_str())["model"]
    vocab = learnt["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}

    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = trained.pre_tokenizer
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", vocab["<s>"])]
    )
    tokenizer.add_special_tokens(special_tokens)
    return _save(tokenizer, folder, bos_token="<s>")


def _train(tokenizer, special_tokens, alphabet, size):
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special_tokens,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)


def _save(tokenizer, folder, **tokens):
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=EOS, chat_template=CHAT_TEMPLATE, **tokens
    ).save_pretrained(folder)
    return str(folder)
