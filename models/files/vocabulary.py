"""Tokens that a tokenizer has and its model lacks."""

from collections.abc import Sequence
from typing import Any


def beyond_embedding(ids: Sequence[int], vocab_size: int, tokenizer: Any) -> str | None:
    """The end of a sentence about a text that holds a token which its model lacks, if it does."""
    if (token := max(ids, default=0)) < vocab_size:
        return None
    return (
        f"holds the token {tokenizer.convert_ids_to_tokens(token)!r} with the id {token}, but the model "
        f"embeds only {vocab_size} tokens. Remove it, or resize the embedding"
    )
