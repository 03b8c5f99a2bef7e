"""Measures of how far two models' outputs differ."""

import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from qconvert.errors import QConvertError

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|(?:(?![\u3040-\u30ff\u3400-\u9fff])[\w'])+")
"""Chinese and Japanese have no spaces, so each of their characters counts as a word."""


def float_tensors(output: object) -> list[Tensor]:
    """The floating-point tensors in a model's output, on the CPU."""
    found = [leaf.cpu() for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not found:
        raise QConvertError(f"its output, a {type(output).__name__}, holds no floating-point tensor.")
    return found


def require_same_shapes(before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
    if [tensor.shape for tensor in before] != [tensor.shape for tensor in after]:
        raise QConvertError("The outputs of the two models have different shapes.")


def relative_error(before: Sequence[Tensor], after: Sequence[Tensor]) -> float:
    require_same_shapes(before, after)
    a, b = (torch.cat([tensor.flatten() for tensor in side]).double() for side in (before, after))
    return float((a - b).norm() / a.norm().clamp(min=1e-300))


def cosines(before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensor:
    """The cosine similarity of each pair of tensors."""
    require_same_shapes(before, after)
    pairs = zip(before, after, strict=True)
    return torch.stack(
        [torch.cosine_similarity(a.flatten().double(), b.flatten().double(), 0, 1e-30) for a, b in pairs]
    )


def rank_correlation(before: Tensor, after: Tensor) -> float:
    """The mean of Spearman's correlation between the rows of two matrices of scores. Ties share a rank."""
    ranks = [_centered_ranks(scores.contiguous()) for scores in (before, after)]
    same = (ranks[0] == ranks[1]).all(dim=1)
    return float(torch.where(same, 1.0, torch.cosine_similarity(ranks[0], ranks[1])).mean())


def _centered_ranks(scores: Tensor) -> Tensor:
    """For each score, the number of lower scores in its row less the number of higher ones."""
    ordered = scores.sort(dim=1).values
    lower, not_higher = (torch.searchsorted(ordered, scores, right=right) for right in (False, True))
    return (lower + not_higher - scores.shape[1]).double()


def word_error_rate(references: Iterable[str], hypotheses: Iterable[str]) -> float:
    """Edits per word of the references, ignoring letter case and punctuation."""
    edits = words = 0
    for texts in zip(references, hypotheses, strict=True):
        reference, hypothesis = (_WORD.findall(text.casefold()) for text in texts)
        row = list(range(len(hypothesis) + 1))
        for word in reference:
            previous, row = row, [row[0] + 1]
            for index, other in enumerate(hypothesis):
                row.append(min(row[-1] + 1, previous[index + 1] + 1, previous[index] + (word != other)))
        edits, words = edits + row[-1], words + len(reference)
    return edits / max(1, words)
