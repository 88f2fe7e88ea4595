"""Guesses a sequence's next tokens from the n-grams of its prompt and its output so far."""

CONTEXTS = (6, 2)  # tokens before a guess; the longest context that has been seen decides
SHORTEST_STREAK = 2
LONGEST_STREAK = 16

Gram = tuple[int, ...]


class Drafter:
    """Also guesses each token that has already come, at no cost to the model, and so knows when to draft.

    It drafts after a streak of right guesses. A draft that misses at once doubles the streak that it takes.
    """

    def __init__(self) -> None:
        self._counts: dict[Gram, int] = {}
        self._likeliest: dict[Gram, Gram] = {}  # by context: it and its commonest, then latest, next token
        self._counted = 0
        self._streak = 0
        self._streak_needed = SHORTEST_STREAK
        self._has_drafted = False

    def length(self, tokens: list[int]) -> int:
        """How long a draft after `tokens` is worth trying: with the last token, 1, 4, 8 or 16 rows."""
        self._count(tokens)
        if self._streak < self._streak_needed:
            return 0
        return 3 if self._streak < 4 else 7 if self._streak < LONGEST_STREAK else 15

    def draft(self, tokens: list[int], length: int) -> list[int]:
        """At most `length` tokens."""
        recent = tuple(tokens[-CONTEXTS[0] :])
        start = len(recent)
        while len(recent) < start + length and (token := self._guess(recent)) is not None:
            recent += (token,)
        self._has_drafted = len(recent) > start
        return list(recent[start:])

    def _guess(self, recent: Gram) -> int | None:
        for size in CONTEXTS:
            if gram := self._likeliest.get(recent[-size:]):
                return gram[-1]
        return None

    def _count(self, tokens: list[int]) -> None:
        counts, likeliest = self._counts, self._likeliest
        for end in range(self._counted, len(tokens)):
            latest = tuple(tokens[max(0, end - CONTEXTS[0]) : end + 1])
            if end >= len(tokens) - LONGEST_STREAK:
                self._judge(self._guess(latest[:-1]) == latest[-1])
            for size in CONTEXTS:
                if end >= size:
                    gram = latest[-size - 1 :]
                    counts[gram] = count = counts.get(gram, 0) + 1
                    if count >= counts[likeliest.setdefault(gram[:-1], gram)]:
                        likeliest[gram[:-1]] = gram
        self._counted = len(tokens)

    def _judge(self, is_right: bool) -> None:
        self._streak = self._streak + 1 if is_right else 0
        if self._has_drafted:
            needed = self._streak_needed
            self._streak_needed = (
                max(SHORTEST_STREAK, needed // 2) if is_right else min(2 * needed, LONGEST_STREAK)
            )
            self._has_drafted = False
