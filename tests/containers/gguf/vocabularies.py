"""A small SentencePiece vocabulary, trained on the spot."""

import io

from tests.containers.gguf.models import PROSE


def trained_sentencepiece(**options):
    import sentencepiece

    file = io.BytesIO()
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "vocab_size": 600, "minloglevel": 2, **options}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(PROSE.splitlines()), model_writer=file, **settings)
    return file.getvalue(), sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
