"""Turns a reply's tokens into text that is safe to send, one token at a time."""

from collections.abc import Sequence

from model_folder import Tokenizer

INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


class Detokenizer:
    """Gives whole characters only, though a token may end in the middle of one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.context: list[int] = []  # the last tokens given out: a leading space depends on them
        self.pending: list[int] = []

    def add(self, tokens: list[int], last: bool) -> str:
        self.pending += tokens
        given = self.tokenizer.decode(self.context)
        text = self.tokenizer.decode(self.context + self.pending)[len(given) :]
        if not text or (text.endswith(INCOMPLETE) and not last):
            return ""
        self.context, self.pending = self.pending, []
        return text


class StopStrings:
    """Cuts the text before the first stop string, and holds back what may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held = ""
        self.found = False

    def add(self, text: str, last: bool) -> str:
        text = self.held + text
        if starts := [text.index(stop) for stop in self.stops if stop in text]:
            self.found = True
            return text[: min(starts)]
        end = 0
        while end < len(text) and (last or not self.begins_stop(text[end:])):
            end += 1
        self.held = text[end:]
        return text[:end]

    def begins_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self.stops)
