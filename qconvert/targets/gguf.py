"""GGUF, for llama.cpp, Ollama and ComfyUI-GGUF."""

from dataclasses import replace

from qconvert.checkpoint.entry import VIEWS, ManifestEntry
from qconvert.checkpoint.gguf import GgufContainer, model_keys, read_constants
from qconvert.checkpoint.merged import config_folder
from qconvert.checkpoint.source import Checkpoint
from qconvert.containers.gguf import GgufFile
from qconvert.fields import Json
from qconvert.layouts.gguf import GgufCodec
from qconvert.layouts.third_party.gguf import restore_file
from qconvert.models.gguf import GgufModel, describe
from qconvert.models.gguf.diffusion import DIFFUSION_ARCHITECTURES
from qconvert.models.gguf.tokenizer import model_name, read_tokenizer
from qconvert.models.roles import ModelInfo
from qconvert.schemes.gguf import block_weights, gguf_type
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Arrangement, Entries, Refusal, Target, keep


class GgufTarget(Target):
    """Its schemes are chosen in `planning/gguf.py`, by llama.cpp's names for them."""

    name = "gguf"
    codec = GgufCodec()
    default_scheme = "Q4_K_M"
    budget_schemes = (
        "Q2_K", "Q3_K", "IQ4_XS", "Q4_0", "IQ4_NL", "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0",
    )  # fmt: skip
    views = VIEWS
    single_file = True
    quantizes_embeddings = True

    def arrange(self, model: ModelInfo, source: Checkpoint) -> Arrangement:
        described = describe_source(model, source)
        container = GgufContainer(keys=described.metadata, constants=described.constants, order=list(described.shapes))
        return Arrangement(described.placements, described.dropped, described.notes, container)

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        return None if gguf_type(scheme) else Refusal("it is not one of GGUF's types")

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme) -> Refusal | None:
        if entry.placement is None or entry.placement.width % block_weights(scheme):
            return keep(f"{scheme.name} needs inputs in multiples of {block_weights(scheme)}")
        return None

    def config(self, entries: Entries) -> Json:
        return {}


def gguf_keys(arrangement: Arrangement) -> Json:
    """The metadata of a GGUF output. It is empty for any other layout."""
    return arrangement.container.keys if isinstance(arrangement.container, GgufContainer) else {}


def is_for_comfyui(keys: Json) -> bool:
    """Whether a GGUF file with this metadata holds a diffusion model. Some of those name no architecture."""
    return keys.get("general.architecture", "flux") in DIFFUSION_ARCHITECTURES


def describe_source(model: ModelInfo, source: Checkpoint, with_tokenizer: bool = True) -> GgufModel:
    """What a GGUF file of this source holds."""
    if source.gguf:
        return _as_in_file(source.gguf)
    with config_folder(source) as folder:
        described = describe(model, folder)
        if is_for_comfyui(described.metadata) or not with_tokenizer:
            return described
        tokens = described.shapes["token_embd.weight"][0]
        tokenizer = read_tokenizer(folder, model.config, described.architecture, tokens)
    general = {"general.type": "model", "general.name": model_name(source.name, tokenizer.metadata)}
    metadata = described.metadata | tokenizer.metadata | general
    return replace(described, metadata=metadata, notes=described.notes + tokenizer.notes)


def _as_in_file(file: GgufFile) -> GgufModel:
    """A GGUF source keeps its own keys and names."""
    restored, keys = restore_file(file), model_keys(file.metadata)
    architecture = str(keys.get("general.architecture"))
    keys = {key: value for key, value in keys.items() if not key.startswith("quantize.imatrix.")}
    if left_out := keys.pop(f"{architecture}.nextn_predict_layers", 0):
        keys[f"{architecture}.block_count"] -= left_out
    constants = {name: tuple(values) for name, values in read_constants(file).items()}
    return GgufModel(architecture, keys, restored.placements, {}, constants, restored.notes)
