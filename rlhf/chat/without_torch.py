"""What an agent's process needs of transformers, in a form that spares it the seconds of importing torch."""

import sys
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils

# transformers 5.17 imports torch to see whether a type hint is a tensor. Without that import, none is.
chat_template_utils.is_torch_available = lambda: "torch" in sys.modules
json_schema = chat_template_utils.get_json_schema  # a tool's schema, from its type hints and its docstring


class BareTokenizer:
    """Stands in for a fast tokenizer, whose classes import torch, in a `Renderer`. It can be pickled."""

    is_fast = True
    apply_chat_template = PreTrainedTokenizerBase.apply_chat_template
    get_chat_template = PreTrainedTokenizerBase.get_chat_template

    def __init__(self, tokenizer: Any) -> None:
        self.backend_tokenizer = tokenizer.backend_tokenizer
        self.backend_tokenizer.no_truncation()  # as any call of the tokenizer without those options does
        self.backend_tokenizer.no_padding()
        self.added_tokens_decoder = tokenizer.added_tokens_decoder
        self.special_tokens_map = tokenizer.special_tokens_map
        self.eos_token, self.eos_token_id = tokenizer.eos_token, tokenizer.eos_token_id
        self.chat_template = tokenizer.chat_template
        self.response_template = getattr(tokenizer, "response_template", None)

    def convert_ids_to_tokens(self, token: int) -> str | None:
        return self.backend_tokenizer.id_to_token(token)
