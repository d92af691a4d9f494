"""From token ids to text."""

from typing import Any

_CONTEXT_TOKENS = 8


def decode(tokenizer: Any, sequences: list[list[int]], special: bool) -> list[str]:
    """Each sequence's text, with its special tokens or without them."""
    if tokenizer.is_fast:  # transformers 5.17's batch_decode checks the type of every id in Python
        return tokenizer.backend_tokenizer.decode_batch(sequences, skip_special_tokens=not special)
    options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
    return [tokenizer.decode(ids, **options) for ids in sequences]


def continuation(tokenizer: Any, context: Any, ids: list[int], special: bool) -> str:
    """The text that `ids` add to a context. Alone they would lose a leading space under SentencePiece."""
    end = list(map(int, context[-_CONTEXT_TOKENS:]))
    before, whole = decode(tokenizer, [end, end + ids], special)
    return whole[len(before) :] if whole.startswith(before) else decode(tokenizer, [ids], special)[0]
