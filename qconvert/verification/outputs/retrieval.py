"""Embedding models and rerankers: cosine similarity, and whether they rank texts as the original does."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.samples import Samples
from qconvert.errors import QConvertError, transformers_errors
from qconvert.execution.device import Device
from qconvert.formatting import plural
from qconvert.readers.source import open_source
from qconvert.reports.outputs import OutputComparison
from qconvert.verification.kinds import dense_folders, pooling_mode
from qconvert.verification.outputs.measures import cosines, rank_correlation
from qconvert.verification.outputs.running import Batch, LoadedModel, ModelPair

_MIN_RANKED = 4
_CANDIDATES, _QUERY_CHARACTERS, _MAX_TOKENS = 8, 60, 512


def embeddings(pair: ModelPair, samples: Samples, limit: int) -> Callable[[], OutputComparison]:
    """Each sample ranks all the others by their similarity to it."""

    def embed_all(model: LoadedModel, batches: list[Batch]) -> Tensor:
        mode = pooling_mode(model.stored.config)
        vectors = model.map(lambda batch: _embed(model.module, batch, samples.kind, mode), batches, "the samples")
        pooled = torch.stack(vectors).double()
        for folder in dense_folders(model.stored.files):
            pooled = _dense(pooled, model.stored.files.path / folder)
        return torch.nn.functional.normalize(pooled)

    count, run_both = pair.on_samples(samples, limit, embed_all)

    def run() -> OutputComparison:
        before, after = run_both()
        similarities, others = cosines(list(before), list(after)), ~torch.eye(count, dtype=torch.bool)
        scores = ((vectors @ vectors.T)[others].view(count, -1) for vectors in (before, after))
        agreement = rank_correlation(*scores) if count >= _MIN_RANKED else None
        return _comparison("embedding", plural(count, f"{samples.kind} sample"), similarities, agreement)

    return run


def _embed(model: Any, batch: Batch, kind: str, mode: str | None) -> Tensor:
    """One sample's vector. A batch of one has no padding."""
    if tower := getattr(model, f"get_{kind}_features", None) if hasattr(model, "get_text_features") else None:
        accepted = inspect.signature(tower).parameters  # CLIP's processor gives the inputs of both towers
        output = tower(**{key: value for key, value in batch.items() if key in accepted})
    else:
        output = model(**batch)
    pooled = [f"{kind}_embeds", *["pooler_output"] * bool(tower or (kind != "text" and not mode))]
    if (vector := next((output[key] for key in pooled if key in output), None)) is None:
        states = output[0][0]  # [tokens, width]
        by_mode = {"cls": states[0], "lasttoken": states[-1], "max": states.amax(dim=0)}
        vector = by_mode.get(mode or "", states.mean(dim=0))
    return vector.flatten().cpu()  # type: ignore[no-any-return]


def _dense(vectors: Tensor, folder: Path) -> Tensor:
    """A Dense module of sentence-transformers: a linear layer and an activation from `torch.nn`."""
    layer, cpu = open_source(folder), Device(torch.device("cpu"))
    activation = str((layer.config or {}).get("activation_function", "Tanh")).rpartition(".")[2]
    with transformers_errors(f"The Dense layer in {folder} cannot be applied"):
        weights = {name: cpu.load(tensor)[0].double() for name, tensor in layer.tensors.items()}
        outputs = torch.nn.functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias"))
        return getattr(torch.nn, activation)()(outputs)  # type: ignore[no-any-return]


def reranking(pair: ModelPair, dataset: TextDataset, limit: int) -> Callable[[], OutputComparison]:
    """Each query is the start of one text, and ranks that text together with the ones that follow it."""
    texts = dataset.texts(limit)
    if len(texts) < _MIN_RANKED:
        raise QConvertError(f"A reranker needs at least {_MIN_RANKED} texts or paragraphs, and got {len(texts)}.")
    groups = [
        texts[start : start + _CANDIDATES] for start in range(0, max(1, len(texts) - _CANDIDATES + 1), _CANDIDATES)
    ]
    pairs = [(group[0][:_QUERY_CHARACTERS], text) for group in groups for text in group]

    def score_all(model: LoadedModel) -> Tensor:
        tokenizer = model.stored.open("AutoTokenizer")
        settings = {"truncation": True, "max_length": min(_MAX_TOKENS, tokenizer.model_max_length)}

        def score(both: tuple[str, str]) -> float:
            batch = dict(tokenizer(*both, return_tensors="pt", **settings))
            return float(model.module(**model.on_device(batch)).logits)

        scores = torch.tensor(model.map(score, pairs, "the text")).view(len(groups), -1)
        return scores - scores.mean(dim=1, keepdim=True)

    def run() -> OutputComparison:
        before, after = pair.with_each(score_all)
        inputs = f"{len(pairs)} pairs of a query and a text"
        return _comparison("reranker", inputs, cosines(list(before), list(after)), rank_correlation(before, after))

    return run


def _comparison(kind: str, inputs: str, similarities: Tensor, agreement: float | None) -> OutputComparison:
    mean, worst = float(similarities.mean()), float(similarities.min())
    return OutputComparison(kind, inputs, similarity=mean, worst_similarity=worst, agreement=agreement)
