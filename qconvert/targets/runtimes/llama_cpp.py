"""llama.cpp, and Ollama, which is built on it."""

import re
from collections.abc import Iterator
from pathlib import Path

from qconvert._os import shell_command
from qconvert.checkpoint.entry import ManifestEntry
from qconvert.models.gguf.modelfile import modelfile
from qconvert.models.roles import ModelInfo
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Entries, Refusal
from qconvert.targets.gguf import gguf_keys, is_for_comfyui
from qconvert.targets.runtimes.base import Deployment, Runtime


def _embeds(deployment: Deployment) -> bool:
    keys = gguf_keys(deployment.arrangement)
    architecture = keys["general.architecture"]
    return architecture == "bert" or f"{architecture}.pooling_type" in keys


class LlamaCpp(Runtime):
    name, title = "llama.cpp", "llama.cpp"
    layouts = ("gguf",)

    def check_source(self, deployment: Deployment) -> Refusal | None:
        if is_for_comfyui(gguf_keys(deployment.arrangement)):
            return Refusal("it is a diffusion model. Use --runtime comfyui")
        return None

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        return None

    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]:
        if _embeds(deployment):
            return [shell_command(["llama-server", "-m", path, "--embeddings"])]
        if "tokenizer.chat_template" in gguf_keys(deployment.arrangement):
            return [shell_command(["llama-cli", "-m", path])]
        return [shell_command(["llama-completion", "-m", path, "-n", "64", "-p", "Once upon a time"])]


class Ollama(LlamaCpp):
    name, title = "ollama", "Ollama"

    def applies_by_default(self, model: ModelInfo) -> bool:
        return False

    def notes(self, entries: Entries, deployment: Deployment) -> Iterator[str]:
        yield from modelfile("model.gguf", gguf_keys(deployment.arrangement))[1]

    def companion_files(self, output: Path, deployment: Deployment) -> dict[Path, str]:
        text, _ = modelfile(output.name, gguf_keys(deployment.arrangement))
        return {_modelfile_path(output): f"# Written by qconvert, whose --overwrite replaces this file.\n{text}"}

    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]:
        name = re.sub(r"[^a-z0-9_.]+", "-", Path(path).stem.lower()).strip("-._")[:80] or "model"
        create = shell_command(["ollama", "create", name, "-f", str(_modelfile_path(Path(path)))])
        run = shell_command(["ollama", "run", name, *["Some text"] * _embeds(deployment)])
        return [f"{create} && {run}", *super().load_commands(path, entries, deployment)]


def _modelfile_path(output: Path) -> Path:
    return output.with_suffix(".Modelfile")
