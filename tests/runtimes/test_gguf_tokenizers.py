"""llama.cpp gives the original tokenizer's ids from the metadata that qconvert writes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer

from qconvert.containers.gguf import build_gguf_header, read_gguf
from qconvert.models.gguf.tokenizer import read_tokenizer
from qconvert.models.gguf.tokenizer_splits import PRE_TOKENIZERS
from tests.runtimes.programs import llama_cpp, llama_cpp_source
from tests.support.tokenizers import HARD_TEXT, KINDS, save_sentencepiece_model, save_tokenizer

SIZE = 1024
"""Enough for every word of the text to become one token, so that any other split changes the ids."""
TEXT = HARD_TEXT + "<|im_start|>user\nHi <think>  12<|im_end|> [MASK] unseen Zoë 987654<|endoftext|>"
REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "openai-community/gpt2": "gpt2",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
}


def without_marks(text):
    """Without the Hindi and Thai words, whose vowels are combining marks."""
    return re.sub("[\u0900-\u0e7f]", "", text)


@pytest.fixture
def llama_ids(tmp_path):
    def tokenize(metadata, text):
        file = tmp_path / "vocabulary.gguf"
        file.write_bytes(build_gguf_header(file, [], {"general.architecture": "llama", **metadata})[0])
        (tmp_path / "text").write_bytes(text.encode())
        command = [llama_cpp("llama-tokenize"), "-m", file, "-f", tmp_path / "text", "--ids", "--no-escape"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr[-2000:]
        return json.loads(done.stdout)

    return tokenize


def real_tokenizer(name):
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt"], ignore_patterns=["onnx/*"]))
    config = json.loads((folder / "config.json").read_text())
    return folder, read_tokenizer(folder, config, REAL[name], config["vocab_size"])


@pytest.mark.parametrize("kind", KINDS)
def test_ids_match_tokenizer_json_except_as_noted(kind, tmp_path, llama_ids):
    original = save_tokenizer(tmp_path, kind, SIZE)
    ours = read_tokenizer(tmp_path, {}, "llama", SIZE)
    text, notes = TEXT, " ".join(ours.notes)
    if "Hindi" in notes or "adds a space" in notes:
        assert llama_ids(ours.metadata, text) != original.encode(text).ids
        text = without_marks(text) if "Hindi" in notes else HARD_TEXT
    assert llama_ids(ours.metadata, text) == original.encode(text).ids


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        *(("llama-bpe", known.name) for known in PRE_TOKENIZERS if known.name not in ("llama-bpe", "dbrx")),
        ("smollm", "gpt-2"),
        ("qwen35", "qwen2"),
        ("gpt-4o", "tekken"),
        ("deepseek-llm", "deepseek-coder"),
    ],
)
def test_a_wrong_pre_tokenizer_is_detected(kind, wrong, tmp_path, llama_ids):
    original = save_tokenizer(tmp_path, kind, SIZE)
    metadata = read_tokenizer(tmp_path, {}, "llama", SIZE).metadata | {"tokenizer.ggml.pre": wrong}
    text = without_marks(TEXT) if kind == "gpt-4o" else TEXT
    assert llama_ids(metadata, text) != original.encode(text).ids


@pytest.mark.parametrize("known", PRE_TOKENIZERS, ids=lambda known: known.name)
def test_the_table_knows_which_pre_tokenizers_ignore_merges(known, tmp_path, llama_ids):
    save_tokenizer(tmp_path, known.name, SIZE)
    metadata = read_tokenizer(tmp_path, {}, "llama", SIZE).metadata
    metadata["tokenizer.ggml.tokens"][-1], metadata["tokenizer.ggml.token_type"][-1] = "zzzz", 1
    assert (SIZE - 1 in llama_ids(metadata, "zzzz")) == known.ignore_merges


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "▁▁▁", "\n\n"]}])
def test_ids_match_tokenizer_model(options, tmp_path, llama_ids):
    processor = save_sentencepiece_model(tmp_path, SIZE, **options)
    metadata = read_tokenizer(tmp_path, {}, "llama", SIZE).metadata
    assert llama_ids(metadata, HARD_TEXT) == processor.encode(HARD_TEXT, add_bos=True)


def test_phi3s_special_tokens_drop_the_whitespace_after_them(tmp_path, llama_ids):
    original = save_tokenizer(tmp_path, "llama-spm", SIZE)
    original.add_special_tokens([AddedToken("<|end|>", rstrip=True, normalized=False)])
    original.save(str(tmp_path / "tokenizer.json"))
    metadata = read_tokenizer(tmp_path, {}, "phi3", SIZE).metadata
    text = "The lamp<|end|>\n lit"
    assert llama_ids(metadata, text) == original.encode(text).ids
    assert llama_ids(metadata | {"general.name": "other"}, text) != original.encode(text).ids


@pytest.mark.hub
@pytest.mark.parametrize("name", REAL)
def test_ids_match_a_real_tokenizer(name, llama_ids):
    folder, ours = real_tokenizer(name)
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    original.no_truncation()
    original.no_padding()
    text = without_marks(TEXT) if REAL[name] == "bert" else TEXT  # as its note says
    assert llama_ids(ours.metadata, text) == original.encode(text).ids


@pytest.mark.hub
def test_keys_match_those_of_llama_cpps_convert_script(tmp_path):
    save_sentencepiece_model(small := tmp_path / "small", SIZE)
    cases = [real_tokenizer(name) for name in REAL]
    config = json.loads((cases[0][0] / "config.json").read_text()) | {"vocab_size": SIZE}
    (small / "config.json").write_text(json.dumps(config))
    cases.append((small, read_tokenizer(small, config, "llama", SIZE)))
    # One process converts them all, since the script's imports take most of its time.
    script = (
        "import sys, convert_hf_to_gguf as script\n"
        "for index, folder in enumerate(sys.argv[1:]):\n"
        f"    sys.argv[1:] = [folder, '--vocab-only', '--outtype', 'f16', '--outfile', f'{tmp_path}/{{index}}.gguf']\n"
        "    script.main()"
    )
    command = [sys.executable, "-B", "-c", script, *(folder for folder, _ in cases)]
    done = subprocess.run(command, cwd=llama_cpp_source(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    # Build 9222 does not read these keys for these kinds of tokenizer.
    unused = {"gpt2": {"clean_spaces", "add_space_prefix"}, "bert": {"normalizer.lowercase", "pre"}, "llama": set()}
    for index, (folder, ours) in enumerate(cases):
        theirs = read_gguf(tmp_path / f"{index}.gguf").metadata
        differing = {
            key.removeprefix("tokenizer.ggml.")
            for key, value in theirs.items()
            if key.startswith("tokenizer.") and ours.metadata.get(key) != value
        }
        assert differing <= unused[theirs["tokenizer.ggml.model"]], folder
