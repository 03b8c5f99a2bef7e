"""llama.cpp itself checks the token ids in tests/runtimes/test_gguf_tokenizers.py."""

import json
import random

import pytest

from qconvert import QConvertError
from qconvert.models.gguf.tokenizer import model_name, read_tokenizer
from qconvert.models.gguf.tokenizer_files import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from tests.support.tokenizers import (
    BPE_KINDS,
    CHATML,
    PRE_OF_KIND,
    VOCAB_SIZE,
    save_sentencepiece_model,
    save_tokenizer,
)


def read(folder, size=VOCAB_SIZE, architecture="llama", **config):
    tokenizer = read_tokenizer(folder, config, architecture, size)
    keys = {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in tokenizer.metadata.items()}
    return keys, tokenizer.notes


def edit(file, change):
    document = json.loads(file.read_bytes()) if file.exists() else {}
    change(document)
    file.write_text(json.dumps(document))


def types_of(keys, *tokens):
    return [keys["token_type"][keys["tokens"].index(token)] for token in tokens]


@pytest.mark.parametrize("kind", BPE_KINDS)
def test_the_pre_tokenizer_is_recognized(kind, tmp_path):
    tokenizer = save_tokenizer(tmp_path, kind)
    keys, _ = read(tmp_path)
    assert (keys["model"], keys["pre"]) == ("gpt2", PRE_OF_KIND.get(kind, kind))
    assert keys["add_bos_token"] == (tokenizer.encode("").tokens == ["<s>"])


def test_there_is_one_token_for_each_row_of_the_embedding(tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    keys, notes = read(tmp_path, VOCAB_SIZE + 2)
    assert keys["tokens"] == [*map(tokenizer.id_to_token, range(VOCAB_SIZE)), "[PAD512]", "[PAD513]"] and not notes
    assert types_of(keys, "a", "<|im_end|>", "<think>", "[PAD513]") == [NORMAL, CONTROL, USER_DEFINED, UNUSED]
    keys, notes = read(tmp_path, VOCAB_SIZE - 1)
    assert len(keys["tokens"]) == VOCAB_SIZE - 1 and "no row for '<think>'" in notes[0]
    with pytest.raises(QConvertError, match="only 300 rows"):
        read(tmp_path, 300)


def test_every_stop_token_gets_a_role(tmp_path):
    ids = save_tokenizer(tmp_path).get_vocab()
    edit(tmp_path / "generation_config.json", lambda it: it.update(eos_token_id=[ids["<|endoftext|>"], 300, 301, 9999]))
    keys, notes = read(tmp_path)
    assert [keys[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [ids["</s>"], ids["<|im_end|>"], 300]
    assert keys["eos_token_ids"] == [ids["</s>"], ids["<|im_end|>"], ids["<|endoftext|>"], 300, 301]
    assert len(notes) == 1 and repr(keys["tokens"][301]) in notes[0]


def test_special_ids_fall_back_on_the_models_config(tmp_path):
    save_tokenizer(tmp_path, "wordpiece")
    keys, _ = read(tmp_path, architecture="bert", type_vocab_size=1)
    assert (keys["bos_token_id"], keys["seperator_token_id"], keys["token_type_count"]) == (2, 3, 1)
    save_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    keys, _ = read(tmp_path, bos_token_id=None, text_config={"bos_token_id": 0, "eos_token_id": [1, 5]})
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["eom_token_id"]) == (0, 1, 5)
    assert "no end-of-text token" in read(tmp_path)[1][0]


def test_the_settings_add_bos_only_where_the_post_processor_is_silent(tmp_path):
    for kind, setting in (("gpt-2", True), ("llama-bpe", False)):
        save_tokenizer(tmp_path, kind)
        edit(tmp_path / "tokenizer_config.json", lambda it, setting=setting: it.update(add_bos_token=setting))
        assert read(tmp_path)[0]["add_bos_token"]


def test_chat_templates_are_found_in_every_place(tmp_path):
    def templates():
        return {key: value for key, value in read(tmp_path)[0].items() if key.startswith("chat")}

    save_tokenizer(tmp_path, chat_template=None)
    assert templates() == {}
    edit(tmp_path / "chat_template.json", lambda it: it.update(chat_template=CHATML))
    assert templates() == {"chat_template": CHATML}
    save_tokenizer(tmp_path, chat_template=[{"name": "default", "template": "a"}, {"name": "rag-1", "template": "b"}])
    assert templates() == {"chat_template": "a", "chat_template.rag_1": "b", "chat_templates": ["rag_1"]}
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfc\r\nd")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("e")
    assert templates() == {"chat_template": "c\nd", "chat_template.tool_use": "e", "chat_templates": ["tool_use"]}
    (tmp_path / "chat_template.jinja").write_text("{% if %}")
    assert "chat template fails" in read(tmp_path)[1][0]


@pytest.mark.parametrize("kind", ["gpt-2", "qwen2", "wordpiece"])
def test_every_way_of_saving_gives_the_same_keys(kind, tmp_path):
    def save_as_on_windows():
        for file in tmp_path.iterdir():
            file.write_bytes(file.read_text("utf-8-sig").replace("\n", "\r\n").encode("utf-8-sig"))

    tokenizer = save_tokenizer(tmp_path, kind)
    expected, _ = read(tmp_path)
    if kind != "wordpiece":
        edit(tmp_path / "tokenizer.json", lambda it: it["model"].update(merges=expected["merges"]))
    save_as_on_windows()
    assert read(tmp_path)[0] == expected

    save_tokenizer(tmp_path, kind)
    added = {token.pop("id"): token for token in json.loads(tokenizer.to_str())["added_tokens"]}
    name = {"gpt-2": "GPT2Tokenizer", "qwen2": "Qwen2TokenizerFast", "wordpiece": "BertTokenizer"}[kind]
    edit(tmp_path / "tokenizer_config.json", lambda it: it.update(added_tokens_decoder=added, tokenizer_class=name))
    tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    save_as_on_windows()
    assert read(tmp_path)[0] == expected
    edit(tmp_path / "tokenizer_config.json", lambda it: it.update(tokenizer_class="OtherTokenizer"))
    with pytest.raises(QConvertError, match=r"Add the model's tokenizer\.json"):
        read(tmp_path)


def test_tokenizer_model_is_read_as_sentencepiece_reads_it(tmp_path):
    processor = save_sentencepiece_model(tmp_path, user_defined_symbols=["▁▁▁▁"], add_dummy_prefix=False)
    size = processor.vocab_size()
    edit(tmp_path / "added_tokens.json", lambda it: it.update({"<extra>": size}))
    keys, notes = read(tmp_path, size + 1)
    assert keys["tokens"][4:size] == processor.id_to_piece(list(range(4, size))) and not notes
    assert keys["scores"][:size] == processor.get_score(list(range(size)))
    assert types_of(keys, "<unk>", "<s>", "<0x41>", "    ", "<extra>") == [UNKNOWN, CONTROL, BYTE, *[USER_DEFINED] * 2]
    assert (keys["add_space_prefix"], keys["add_bos_token"], keys["eos_token_id"]) == (False, True, 2)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model_type": "unigram"}, "not BPE"),
        ({"byte_fallback": False}, "no byte fallback"),
        ({"remove_extra_whitespaces": True}, "normalizes"),
    ],
)
def test_a_sentencepiece_model_that_llama_cpp_would_misread_is_refused(options, reason, tmp_path):
    save_sentencepiece_model(tmp_path, **options)
    with pytest.raises(QConvertError, match=reason):
        read(tmp_path)


def _steps(document):
    return document["pre_tokenizer"]["pretokenizers"]


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("qwen2", lambda it: _steps(it)[0]["pattern"].update(Regex=r"\w+"), "pre-tokenizer is none"),
        ("qwen2", lambda it: _steps(it)[0].update(behavior="MergedWithNext"), "pre-tokenizer is none"),
        ("qwen2", lambda it: _steps(it)[1].update(use_regex=True), "pre-tokenizer is none"),
        ("gpt-2", lambda it: _steps(it)[0].update(add_prefix_space=True), "pre-tokenizer is none"),
        ("smollm", lambda it: _steps(it)[0].update(individual_digits=False), "pre-tokenizer is none"),
        ("gpt-2", lambda it: it.update(normalizer={"type": "Lowercase"}), r"normalizer \(Lowercase\)"),
        ("gpt-2", lambda it: it["model"].update(end_of_word_suffix="</w>"), "prefix or suffix"),
        ("gpt-2", lambda it: it["model"].update(type="Unigram", vocab=[["a", 0.0]]), "Unigram"),
        ("gpt-2", lambda it: it["added_tokens"][-1].update(content="a"), "would both be 'a'"),
        ("gpt-2", lambda it: it["model"]["merges"].append(["no", "such"]), "merge 'no such'"),
        ("gpt-2", lambda it: it["model"]["vocab"].update(twin=7), "repeated id"),
        ("gpt-oss", lambda it: it["model"]["merges"].pop(), "ignore_merges"),
        ("llama-bpe", lambda it: (one := it["post_processor"]["single"]).insert(0, one[0]), "more than one token"),
        ("llama-spm", lambda it: it["normalizer"]["normalizers"].append({"type": "NFKC"}), "NFKC step"),
        ("llama-spm", lambda it: it["model"]["vocab"].pop("<0xFF>"), "lacks <0xFF>"),
        ("wordpiece", lambda it: it["normalizer"].update(lowercase=False), "keeps case"),
        ("wordpiece", lambda it: it["normalizer"].update(strip_accents=False), "or accents"),
        ("wordpiece", lambda it: it.update(pre_tokenizer={"type": "Whitespace"}), "not BERT's"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_misread_is_refused(kind, change, reason, tmp_path):
    save_tokenizer(tmp_path, kind)
    edit(tmp_path / "tokenizer.json", change)
    with pytest.raises(QConvertError, match=reason):
        read(tmp_path)


def test_only_phi3s_tokenizer_gets_the_name_that_makes_llama_cpp_strip_whitespace(tmp_path):
    save_tokenizer(tmp_path, "llama-spm")
    plain = read_tokenizer(tmp_path, {}, "phi3", VOCAB_SIZE).metadata
    assert model_name("my-Phi-3-phi3", plain) == "my-Phi 3-phi 3"
    edit(tmp_path / "tokenizer.json", lambda it: it["added_tokens"][-1].update(content="<|end|>", rstrip=True))
    phi3 = read_tokenizer(tmp_path, {}, "phi3", VOCAB_SIZE)
    assert model_name("tuned", phi3.metadata) == "tuned (Phi-3)" and not phi3.notes
    assert "drops whitespace next to '<|end|>'" in read(tmp_path)[1][0]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_missing_or_damaged_file_is_named(name, tmp_path):
    with pytest.raises(QConvertError, match="has none"):
        read(tmp_path)
    (save_tokenizer if name == "tokenizer.json" else save_sentencepiece_model)(tmp_path)
    whole = (tmp_path / name).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    for contents, reason in [
        (b"", "is empty"),
        (whole[:999], "is damaged"),
        (b"[" * 9999, "is damaged"),
        (pointer, "LFS"),
    ]:
        (tmp_path / name).write_bytes(contents)
        with pytest.raises(QConvertError, match=f"{name} .*{reason}"):
            read(tmp_path)


def test_damage_never_raises_anything_but_a_qconvert_error(tmp_path):
    rng = random.Random(0)

    def damage(node):
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if node[key] and isinstance(node[key], dict | list) and rng.random() < 0.8:
            return damage(node[key])
        node[key] = rng.choice([None, -1, 2**70, "", "x", [], {}, [[]], True])

    save_sentencepiece_model(binary := tmp_path / "binary")
    whole, refused = (binary / "tokenizer.model").read_bytes(), 0
    for _ in range(120):
        if kind := rng.choice(["llama-bpe", "gemma-spm", "wordpiece", None]):
            save_tokenizer(tmp_path, kind, chat_template=None)
            edit(tmp_path / rng.choice(["tokenizer.json"] * 3 + ["tokenizer_config.json"]), damage)
        else:
            at = rng.randrange(len(whole))
            (binary / "tokenizer.model").write_bytes(whole[:at] + rng.randbytes(2) + whole[at + 2 :])
        try:
            assert len(read(tmp_path if kind else binary)[0]["tokens"]) == VOCAB_SIZE
        except QConvertError:
            refused += 1
    assert 20 < refused < 120
