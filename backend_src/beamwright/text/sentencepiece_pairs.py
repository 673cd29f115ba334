"""Marian's and M2M-100's tokenizers, which transformers has only in Python.

Each pairs SentencePiece models with a vocab.json that numbers their pieces afresh. The input is
tokenized by transformers' own code. What the model writes needs the fast form made here.
"""

from typing import Any

import tokenizers


def output_tokenizer(pretrained: Any) -> tokenizers.Tokenizer | None:
    from transformers.convert_slow_tokenizer import SentencePieceExtractor, SpmConverter

    match type(pretrained).__name__:
        case "MarianTokenizer":
            file, languages = pretrained.spm_files[1], {}
        case "M2M100Tokenizer":
            file, languages = pretrained.spm_file, pretrained.lang_token_to_id
        case _:
            return None
    proto = SentencePieceExtractor(file).proto
    scores = {piece.piece: piece.score for piece in proto.pieces}
    names = pretrained.decoder | {token_id: name for name, token_id in languages.items()}
    pieces = [names.get(token_id, f"<unused {token_id}>") for token_id in range(max(names) + 1)]
    ids = {piece: token_id for token_id, piece in enumerate(pieces)}
    proto.trainer_spec.unk_piece = str(pretrained.unk_token)
    proto.trainer_spec.unk_id = ids[str(pretrained.unk_token)]
    vocabulary: Any
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        # A piece of the other language alone is never chosen.
        never = 10 * min(scores.values())
        vocabulary, merges = [(piece, scores.get(piece, never)) for piece in pieces], None
    else:
        known = {piece for piece in scores if piece in ids}
        ranked = sorted(known, key=lambda piece: (-scores[piece], piece))
        halves = ((piece[:at], piece[at:]) for piece in ranked for at in range(1, len(piece)))
        vocabulary, merges = ids, [pair for pair in halves if known.issuperset(pair)]
    del proto.pieces[:]  # Their places are not their ids.
    tokenizer = SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary, merges)
    tokenizer.add_special_tokens(
        [t for t in (*pretrained.all_special_tokens, *languages) if t in ids]
    )
    return tokenizer
