"""Language and vision-language models: KL divergence, perplexity and top-1 agreement, and sample continuations."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.samples import Samples
from qconvert.errors import QConvertError
from qconvert.formatting import plural
from qconvert.reports.outputs import Example, OutputComparison
from qconvert.reports.report import Divergence
from qconvert.verification.divergence import SEQUENCE_COUNT, Prediction, TextTask, pooled_divergence, token_sums
from qconvert.verification.options import OutputOptions
from qconvert.verification.outputs.running import Batch, LoadedModel, ModelPair, lacks_vision

GENERATED_COUNT, _GENERATED_LENGTH = 16, 256
_SEED = 1_000_003
"""Not calibration's seed, so that a model is not measured on the text that it was calibrated on."""
_EXAMPLES, _PROMPT_TOKENS, _NEW_TOKENS = 3, 32, 32


def on_text(
    pair: ModelPair, dataset: TextDataset | None, options: OutputOptions
) -> Callable[[], tuple[OutputComparison, Divergence]]:
    """Without a dataset, the original generates the text. Both models read the tokens of the original's tokenizer."""
    task = TextTask(pair.source)
    if dataset is None and not task.causal:
        raise QConvertError(f"{task.model_class.__name__} cannot generate a text for --text self. Give --text FILE.")
    given = None if dataset is None else task.sequences(dataset, options.max_samples or SEQUENCE_COUNT)

    def continuations(model: LoadedModel, sequences: Tensor) -> list[str]:
        if task.masked or not options.examples:
            return []
        prompts = model.on_device(_prompts(sequences))
        count = min(_NEW_TOKENS, task.length - prompts.shape[1])
        [tokens] = model.map(lambda _: _generate(model, prompts, max_new_tokens=count), [None], "the text")
        return _decoded(task.tokenizer, tokens[:, prompts.shape[1] if task.causal else 0 :])

    def run() -> tuple[OutputComparison, Divergence]:
        def predict(model: LoadedModel, sequence: Tensor) -> Prediction:
            return task.predict(model.module, model.on_device(sequence))

        def run_original(model: LoadedModel) -> tuple[Tensor, list[str]]:
            sequences = sampled_text(model, task, options.max_samples or GENERATED_COUNT) if given is None else given
            scores.record(model, predict, list(sequences), "the text")
            return sequences, continuations(model, sequences)

        def run_quantized(model: LoadedModel) -> tuple[Divergence, list[str]]:
            return scores.compare(model, predict, list(sequences), "the text"), continuations(model, sequences)

        with stored_scores() as scores:
            sequences, before = pair.with_original(run_original)
            found, after = pair.with_quantized(run_quantized)
        examples = list(map(Example, _decoded(task.tokenizer, _prompts(sequences)), before, after))
        text = "text that the original generated" if given is None else "text"
        return _comparison(found, f"{found.tokens:,} tokens of {text}", examples), found

    return run


def on_samples(
    pair: ModelPair, samples: Samples, options: OutputOptions
) -> Callable[[], tuple[OutputComparison, Divergence]]:
    """The original answers a prompt about each sample, and both models predict the tokens of that answer."""
    if lacks_vision(pair.checkpoint, pair.source):
        raise QConvertError(f"{pair.checkpoint.path} holds only the language model. Check it with --text.")
    batches = pair.original.batches(samples, options.max_samples or SEQUENCE_COUNT)
    if "input_ids" not in batches[0]:
        raise QConvertError(f"The processor of {pair.source.path} gives no prompt for {samples.kind}. Use --text.")
    tokenizer = pair.original.open("AutoTokenizer")

    def answers(model: LoadedModel, chosen: Sequence[Batch]) -> list[Tensor]:
        # A placeholder in the answer would be taken for part of an image when the answer is read again.
        placeholders = (getattr(model.module.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        settings = {"max_new_tokens": _NEW_TOKENS, "suppress_tokens": list(filter(None, placeholders)) or None}

        def answer(batch: Batch) -> Tensor:
            tokens = model.module.generate(**model.on_device(batch), do_sample=False, **settings)
            return tokens[0, batch["input_ids"].shape[1] :].cpu()  # type: ignore[no-any-return]

        return model.map(answer, chosen, "the samples")

    def run() -> tuple[OutputComparison, Divergence]:
        def run_original(model: LoadedModel) -> list[tuple[Batch, Tensor]]:
            answered = list(zip(batches, answers(model, batches), strict=True))
            scores.record(model, _predict_answer, answered, "the samples")
            return answered

        def run_quantized(model: LoadedModel) -> tuple[Divergence, list[Tensor]]:
            found = scores.compare(model, _predict_answer, answered, "the samples")
            return found, answers(model, batches[: _EXAMPLES * options.examples])

        with stored_scores() as scores:
            answered = pair.with_original(run_original)
            found, after = pair.with_quantized(run_quantized)
        texts = (_decoded(tokenizer, tokens) for tokens in ([answer for _, answer in answered], after))
        examples = [Example(f"Sample {n}", *both) for n, both in enumerate(zip(*texts, strict=False), 1)]
        inputs = f"{found.tokens:,} tokens of the original's answers about {plural(len(batches), 'sample')}"
        return _comparison(found, inputs, examples), found

    return run


def _predict_answer(model: LoadedModel, item: tuple[Batch, Tensor]) -> Prediction:
    batch, answer = model.on_device(item)
    prompt, fills = batch["input_ids"], {"input_ids": answer, "attention_mask": torch.ones_like(answer)}
    for key, tensor in batch.items():
        if tensor.shape == prompt.shape:  # masks and token types have a value for each token
            batch[key] = torch.cat([tensor, fills.get(key, torch.zeros_like(answer))[None].to(tensor)], dim=1)
    logits = model.module(**batch, use_cache=False).logits[0, -len(answer) - 1 : -1]
    return logits.log_softmax(dim=-1), answer


class _StoredScores:
    """Only one model is in memory at a time, so the original's predictions wait in files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def record(
        self, model: LoadedModel, predict: Callable[[LoadedModel, Any], Prediction], items: Sequence[Any], what: str
    ) -> None:
        def store(index: int) -> None:
            with (self._folder / f"{index}.pt").open("wb") as stream:
                torch.save(predict(model, items[index])[0], stream)

        model.map(store, range(len(items)), what)

    def compare(
        self, model: LoadedModel, predict: Callable[[LoadedModel, Any], Prediction], items: Sequence[Any], what: str
    ) -> Divergence:
        def sums(index: int) -> Tensor:
            prediction = predict(model, items[index])  # first, so that a paused sequence holds no scores
            return token_sums(torch.load(self._folder / f"{index}.pt", weights_only=True), prediction)

        return pooled_divergence(model.map(sums, range(len(items)), what))


@contextmanager
def stored_scores() -> Iterator[_StoredScores]:
    with tempfile.TemporaryDirectory(prefix="qconvert-") as scratch:
        yield _StoredScores(Path(scratch))


def sampled_text(model: LoadedModel, task: TextTask, count: int) -> Tensor:
    """Token ids [count, length] that the model samples at temperature 1, each after a random first token."""
    device = model.device.torch
    highest = min(len(task.tokenizer), model.module.get_input_embeddings().weight.shape[0])
    starts = torch.randint(highest, (count, 1), generator=torch.Generator().manual_seed(_SEED))
    starts = starts if task.bos is None else torch.nn.functional.pad(starts, (1, 0), value=task.bos)
    new = min(_GENERATED_LENGTH, task.length) - 1
    settings = {"do_sample": True, "top_k": 0, "min_new_tokens": new, "max_new_tokens": new}
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(_SEED)
        [tokens] = model.map(lambda _: _generate(model, starts.to(device), **settings), [None], "generating a text")
    return tokens


def _generate(model: LoadedModel, prompts: Tensor, **settings: object) -> Tensor:
    inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
    return model.module.generate(**inputs, **{"do_sample": False} | settings).cpu()  # type: ignore[no-any-return]


def _prompts(sequences: Tensor) -> Tensor:
    return sequences[:: max(1, len(sequences) // _EXAMPLES)][:_EXAMPLES, : min(_PROMPT_TOKENS, sequences.shape[1] // 2)]


def _decoded(tokenizer: Any, rows: Tensor | Sequence[Tensor]) -> list[str]:
    return [tokenizer.decode(row, skip_special_tokens=True) for row in rows]


def _comparison(found: Divergence, inputs: str, examples: Sequence[Example]) -> OutputComparison:
    return OutputComparison(
        "language", inputs, found.kl, found.original_perplexity, found.perplexity, agreement=found.top1_agreement,
        examples=examples,
    )  # fmt: skip
