"""Small SentencePiece and tiktoken vocabularies, made on the spot."""

import base64
import io

from tests.containers.gguf.models import PROSE


def trained_sentencepiece(**options):
    import sentencepiece

    file = io.BytesIO()
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "vocab_size": 600, "minloglevel": 2, **options}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(PROSE.splitlines()), model_writer=file, **settings)
    return file.getvalue(), sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


def tiktoken_file(tokenizer):
    """The tokens of a byte-level BPE, without the added ones, in tiktoken's format."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    bytes_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = sorted((rank, token) for token, rank in tokenizer.get_vocab(with_added_tokens=False).items())
    return b"".join(b"%b %d\n" % (base64.b64encode(bytes(map(bytes_of.get, token))), rank) for rank, token in ranks)
