"""The tokenizers that translation models come with, beside transformers' own."""

import io
import json
import random

import pytest
import sentencepiece
from transformers import M2M100Tokenizer, MarianTokenizer, MBartTokenizer, NllbTokenizer

from beamwright.http_api.generation.scores import ScoredToken
from beamwright.http_api.openai.log_probs import CompletionLogProbs
from beamwright.text.tokenizer import Tokenizer

ENGLISH = ["the house is small", "the weather is nice today", "we walk to the station, slowly"]
GERMAN = ["das Haus ist klein", "das Wetter ist heute schön", "wir gehen langsam zum Bahnhof"]


def train(path, texts, kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 3),
        model_writer=model,
        model_type=kind,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(str(path))
    return processor.id_to_piece(list(range(3, len(processor))))


def write_vocabulary(path, specials, pieces):
    """In another order than SentencePiece's, as in the published models."""
    pieces = sorted(set(pieces))
    random.Random(0).shuffle(pieces)
    path.write_text(json.dumps({piece: at for at, piece in enumerate([*specials, *pieces])}))
    return str(path)


def marian(folder):
    source, target = folder / "source.spm", folder / "target.spm"
    pieces = [*train(source, ENGLISH, "unigram"), *train(target, GERMAN, "unigram"), ">>de<<"]
    vocabulary = write_vocabulary(folder / "vocab.json", ["</s>", "<unk>", "<pad>"], pieces)
    return MarianTokenizer(str(source), str(target), vocabulary)


def m2m(folder):
    pieces = train(model := folder / "sentencepiece.bpe.model", ENGLISH + GERMAN, "bpe")
    vocabulary = write_vocabulary(folder / "vocab.json", ["<s>", "<pad>", "</s>", "<unk>"], pieces)
    return M2M100Tokenizer(vocabulary, str(model), tgt_lang="de")


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("make", [marian, m2m])
def test_both_sides_are_tokenized_as_in_transformers(tmp_path, make):
    (stock := make(tmp_path)).save_pretrained(tmp_path)
    tokenizer = Tokenizer.load(str(tmp_path))
    for text in (*ENGLISH, ">>de<< the  house?"):
        assert tokenizer.encode(text) == stock(text).input_ids
    for text in GERMAN:
        written = stock(text_target=text).input_ids
        assert tokenizer.decode(written) == text
        assert tokenizer.text_of(written).decode() == f" {text}"
        assert tokenizer.encode_output(text) == written[make is m2m : -1]
    assert tokenizer.has_dummy_prefix


def test_offsets_pass_over_the_space_that_a_text_starts_without(tmp_path):
    m2m(tmp_path).save_pretrained(tmp_path)
    tokenizer = Tokenizer.load(str(tmp_path))
    tokens = [ScoredToken(token, 0.0, []) for token in tokenizer.encode_output(GERMAN[0])]
    written = CompletionLogProbs(tokenizer, True).write("", [], tokens, GERMAN[0])
    assert GERMAN[0][written["text_offset"][-1] :] == written["tokens"][-1]


def test_a_text_can_name_its_language_in_m2m(tmp_path):
    (stock := m2m(tmp_path)).save_pretrained(tmp_path)
    tokenizer, stock.src_lang = Tokenizer.load(str(tmp_path)), "de"
    assert tokenizer.encode(f"__de__ {GERMAN[0]}") == stock(GERMAN[0]).input_ids
    assert tokenizer.encode_output("__fr__") == [stock.get_lang_id("fr")]


def test_a_text_can_name_its_language_in_nllb(tmp_path):
    vocabulary = {piece: at for at, piece in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a"])}
    (stock := NllbTokenizer(vocab=vocabulary, merges=[])).save_pretrained(tmp_path)
    tokenizer = Tokenizer.load(str(tmp_path))
    assert tokenizer.encode("a") == stock("a").input_ids
    stock.src_lang = "deu_Latn"
    assert tokenizer.encode("deu_Latn a") == stock("a").input_ids
    assert tokenizer.encode_output("fra_Latn") == [stock.convert_tokens_to_ids("fra_Latn")]


def test_a_text_can_name_its_language_in_mbart(tmp_path):
    pieces = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "▁", "a")]
    (stock := MBartTokenizer(vocab=pieces, src_lang="en_XX")).save_pretrained(tmp_path)
    tokenizer, stock.src_lang = Tokenizer.load(str(tmp_path)), "ro_RO"
    assert tokenizer.encode("ro_RO a") == stock("a").input_ids != tokenizer.encode("a")
