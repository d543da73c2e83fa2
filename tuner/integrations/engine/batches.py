"""The batches on which paged attention is raced. Ours must win on each of a size's."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

_CONTEXTS = (512, 4096)
_DECODING = 63  # sequences beside the prompt of a mixed batch
MOST_CACHE_BYTES = 256 << 20  # several times L2; a larger batch shares pages


class Batch(NamedTuple):
    queries: list[int]  # of each sequence
    keys: list[int]

    @property
    def decodes(self) -> bool:
        return max(self.queries) == 1

    def tables(
        self, page: int, most_pages: int, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor, int]:
        """Its block table, its lengths, its first tokens, and the pages of the cache."""
        width = -(-max(self.keys) // page)
        pages = min(len(self.keys) * width, most_pages)
        table = torch.arange(len(self.keys) * width, dtype=torch.int32, device=device) % pages
        lens, starts = (
            torch.tensor(own, dtype=torch.int32, device=device)
            for own in (self.keys, [0, *accumulate(self.queries)])
        )
        return table.view(-1, width), lens, starts, pages


def decoding(sequences: int, longest: int) -> Iterator[Batch]:
    for keys in sorted({min(own, longest) for own in _CONTEXTS}, reverse=True):
        yield Batch([1] * sequences, [keys] * sequences)


def prompting(tokens: int, longest: int, most_sequences: int) -> Iterator[Batch]:
    """Prompts alone, and then with sequences that decode."""
    for others in sorted({0, min(_DECODING, most_sequences - 1, tokens // 2)}):
        whole, rest = divmod(tokens - others, longest)
        prompts = [longest] * whole + [rest] * bool(rest)
        yield Batch([1] * others + prompts, [min(_CONTEXTS[0], longest)] * others + prompts)
