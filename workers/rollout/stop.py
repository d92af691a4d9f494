"""Stop strings. vLLM looks for them in its detokenizer, which we do not run."""

from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 8  # decoded alone, a response would lose the space before its first word


class StopStrings:
    """Watches one response."""

    def __init__(self, tokenizer: Any, stops: tuple[str, ...], prompt: list[int], sampled: int) -> None:
        """The last `sampled` tokens of the prompt are the start of the response."""
        self._tokenizer, self._stops, self._text = tokenizer.backend_tokenizer, stops, ""
        start = len(prompt) - sampled
        self._stream = DecodeStream(prompt[:start][-_CONTEXT_TOKENS:], skip_special_tokens=False)
        for token in prompt[start:]:
            self.end_with(token)

    def end_with(self, token: int) -> bool:
        """Whether this next token completes one of them."""
        reach = max(map(len, self._stops))
        self._text = self._text[-reach:] + (self._stream.step(self._tokenizer, token) or "")
        return any(stop in self._text for stop in self._stops)
