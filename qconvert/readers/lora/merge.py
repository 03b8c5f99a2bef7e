"""The checkpoint that results from merging an adapter into its base: its tensors, config and files."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

from qconvert.checkpoint import folder
from qconvert.checkpoint.merged import MergedCheckpoint
from qconvert.checkpoint.source import Checkpoint, folder_name
from qconvert.containers.files import read_json
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.formatting import plural, short_list
from qconvert.layouts.merged_tensor import MergedTensor
from qconvert.layouts.quantized_tensor import source_checksum
from qconvert.models.module_names import HEAD, vocabulary_layer
from qconvert.models.roles import ModelInfo, is_vocabulary_matrix, rule_for
from qconvert.readers.lora.adapter import Adapter
from qconvert.readers.lora.names import HEAD_WEIGHT, ModelNames, candidate_names
from qconvert.readers.lora.updates import Merger, MismatchError

_VOCABULARY_FILES = re.compile(r"tokenizer\.(json|model.*)|tekken\.json|vocab\.\w+|merges\.txt|s\w*piece[\w.]*\.model")
_TOKENIZER_FILES = re.compile(r"tokenizer(_config)?\.json|special_tokens_map\.json|added_tokens\.json")
_CHAT_FILES = re.compile(r"chat_template\.\w+|additional_chat_templates/.+")
_OTHER_FILES = re.compile(r"(generation|\w*processor)_config\.json")
_ADAPTER_FILES = re.compile(r"adapter_(config|model)\.\w+")


def merge_adapter(adapter: Adapter, base: Checkpoint, base_id: str, notes: list[str]) -> MergedCheckpoint:
    """`notes` are about the base."""
    try:
        tensors, config, more_notes = _merged_model(adapter, base)
    except MismatchError as error:
        raise QConvertError(
            f"The adapter {adapter.path} does not fit {base_id}: {error}. Is that the model it was trained on?"
        ) from None
    if base.gguf and {n: t.shape for n, t in tensors.items()} != {n: t.shape for n, t in base.tensors.items()}:
        raise QConvertError(f"{adapter.path} adds or resizes tensors, so its base cannot be a GGUF file. Use --base.")
    changed = sum(tensor is not base.tensors.get(name) for name, tensor in tensors.items())
    notes = [f"Merged the adapter into {plural(changed, 'tensor')} of {base_id}.", *notes, *more_notes]

    shards = [replace(h, tensors={n: tensors[n] for n in h.tensors if n in tensors}) for h in base.shards]
    shards[-1].tensors.update({name: tensor for name, tensor in tensors.items() if name not in base.tensors})
    own_files = {} if base.gguf else _own_files(adapter.path)
    merged = replace(
        base, name=folder_name(adapter.path), shards=tuple(shards), config=config or base.config,
        side_files=tuple(_inherited_files(base, own_files)),
    )  # fmt: skip
    return MergedCheckpoint(
        **{field.name: getattr(merged, field.name) for field in fields(Checkpoint)}, adapter_path=adapter.path,
        base_id=base_id, adapter_weights=adapter.weights, adapter_files=own_files, merge_notes=tuple(notes),
    )  # fmt: skip


def _merged_model(adapter: Adapter, base: Checkpoint) -> tuple[dict[str, TensorLocation], Json, list[str]]:
    if not adapter.weights.tensors:
        raise QConvertError(f"{adapter.weights.file} holds no tensors. Save the adapter again.")
    model, tensors = ModelInfo(base.tensors, base.config), dict(base.tensors)
    if tie := _tied_names(model):
        tensors[tie[1]] = replace(tensors[tie[0]], name=tie[1])
    mismatch = None
    for names in candidate_names(tensors, model.config, adapter.config):
        merger = Merger(adapter, model, names, tensors, tie)
        try:
            merger.merge()
        except MismatchError as error:
            mismatch = error
        else:
            break
    else:
        raise mismatch or AssertionError

    config, notes, merged = dict(model.config), [], merger.tensors
    if merged.keys() - tensors.keys():
        notes += _use_class(names, merged, config)
    if tie and tie[1] in merged:
        notes += _settle_tie(adapter, base, merged, config, *tie)
    _resize(model, merged, config)
    return merged, config, notes


def _tied_names(model: ModelInfo) -> tuple[str, ...]:
    """The names of a language model's embedding and of the output head that is tied to it, or nothing."""
    embeddings = (
        name for name, tensor in model.tensors.items()
        if is_vocabulary_matrix(tensor, model) and rule_for(tensor, model).role == "embedding"
    )  # fmt: skip
    embedding = min(embeddings, key=len, default=None)
    head = next((name for name in model.tensors if vocabulary_layer(name) == HEAD), None)
    has_head = re.search("CausalLM|LMHead|ConditionalGeneration", str(model.config.get("architectures")))
    if (is_tied := model.setting("tie_word_embeddings")) is None:
        is_tied = sum(is_vocabulary_matrix(tensor, model) for tensor in model.tensors.values()) == 1
    return (embedding, head or f"{HEAD}.weight") if embedding and has_head and is_tied else ()


def _settle_tie(
    adapter: Adapter, base: Checkpoint, tensors: dict[str, TensorLocation], config: Json, embedding: str, head: str
) -> list[str]:
    """Keep the head tied if it still equals the embedding. In training, an update to one did not reach the other."""
    both_adapted = all(isinstance(tensors[name], MergedTensor) for name in (embedding, head))
    if (adapter.config.ensure_weight_tying and both_adapted) or _same_values(tensors[embedding], tensors[head]):
        tensors[head] = replace(tensors[embedding], name=head)
        if head not in base.tensors:
            del tensors[head]
        elif tensors[embedding] is base.tensors[embedding]:
            tensors[head] = base.tensors[head]
        return []
    if config.get("is_encoder_decoder"):
        raise QConvertError(
            f"{adapter.path} changes {embedding} and the output head in different ways, but they are tied, "
            "and qconvert cannot untie those of an encoder-decoder model."
        )
    _set(config, "tie_word_embeddings", False)
    return ["The adapter makes the output head differ from the embedding, so they are no longer tied."]


def _same_values(first: TensorLocation, second: TensorLocation) -> bool:
    if replace(first, name="") == replace(second, name=""):
        return True
    updates = [tensor.update if isinstance(tensor, MergedTensor) else None for tensor in (first, second)]
    return updates[0] == updates[1] and source_checksum(first) == source_checksum(second)


def _use_class(names: ModelNames, tensors: dict[str, TensorLocation], config: Json) -> list[str]:
    """The adapter brings a new head, such as a classifier, so the output is a model of the class that has it."""
    config["architectures"] = [names.model_class]
    for name in names.unused:
        del tensors[name]
    notes = [f"The adapter has a head of its own, so the output is a {names.model_class}."]
    if absent := sorted(name for name, found in names.tensors.items() if not found.pieces and name not in tensors):
        notes.append(f"WARNING: neither the adapter nor its base has {short_list(absent, 3)}.")
    return notes


def _resize(base: ModelInfo, tensors: Mapping[str, TensorLocation], config: Json) -> None:
    """Put the adapter's numbers of tokens and of labels in the config."""
    vocabulary = [t for name, t in base.tensors.items() if name in tensors and is_vocabulary_matrix(t, base)]
    if grown := next((t for t in vocabulary if tensors[t.name].shape != t.shape), None):
        tokens = tensors[grown.name].shape[0]
        for old in vocabulary:
            if old.shape == grown.shape and tensors[old.name].shape[0] != tokens:
                raise MismatchError(f"it resizes {grown.name} to {tokens} tokens, but not {old.name}")
        _set(config, "vocab_size", tokens)
    for name, tensor in tensors.items():
        is_new = name not in base.tensors or base.tensors[name].shape != tensor.shape
        if is_new and HEAD_WEIGHT.search(name) and len(config.get("id2label") or ()) != tensor.shape[0]:
            config["id2label"] = {str(label): f"LABEL_{label}" for label in range(tensor.shape[0])}
            config["label2id"] = {text: int(label) for label, text in config["id2label"].items()}


def _set(config: Json, key: str, value: object) -> None:
    """Set a key of the text model, which a multimodal model's config may have in two places."""
    if has_text := isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | {key: value}
    if key in config or not has_text or key == "tie_word_embeddings":
        config[key] = value


def _own_files(adapter: Path) -> dict[str, Path]:
    kinds = _VOCABULARY_FILES, _TOKENIZER_FILES, _CHAT_FILES, _OTHER_FILES
    return {name: adapter / name for name in folder.list_files(adapter) if any(k.fullmatch(name) for k in kinds)}


def _inherited_files(base: Checkpoint, own: Mapping[str, Path]) -> list[str]:
    """The base's side files, without those that transformers would prefer to the adapter's, or mix with them."""
    stale, settings = [_ADAPTER_FILES], own.get("tokenizer_config.json")
    if settings and any(map(_VOCABULARY_FILES.fullmatch, own)):
        stale.append(_TOKENIZER_FILES)
    if any(map(_CHAT_FILES.fullmatch, own)) or (settings and read_json(settings).get("chat_template")):
        stale.append(_CHAT_FILES)
    return [name for name in base.side_files if name not in own and not any(kind.fullmatch(name) for kind in stale)]
