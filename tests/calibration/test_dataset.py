"""Reading calibration and evaluation text, in the files and record formats that people have."""

import csv
import gzip
import importlib.util
import json
import os
import socket
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch

import qconvert
from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.sequences import evaluation_windows
from tests.support.optional import require
from tests.support.text_models import WORDS, source, text

transformers = require("transformers")
datasets = require("datasets")

ASKED, ANSWER = "w1 w2", "w3 w4"
CHAT = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}]
AS_CHAT = "user w1 w2 </s> assistant w3 w4 </s>"
AS_TEXTS = "w1 w2 </s> w3 w4 </s>"
RECORDS = {
    "openai": {"id": "a", "messages": CHAT},
    "parts": {
        "messages": [
            {"role": "user", "content": [{"type": "image_url"}, *({"type": "text", "text": w} for w in ASKED.split())]},
            {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
        ]
    },
    "role and value": {"messages": [{"role": turn["role"], "value": turn["content"]} for turn in CHAT]},
    "sharegpt": {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]},
    "alpaca": {"instruction": "w1", "input": "w2", "output": ANSWER},
    "alpaca without input": {"instruction": ASKED, "input": "", "output": ANSWER},
    "completion": {"prompt": ASKED, "completion": ANSWER},
    "completion as messages": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "serialized": {"messages": json.dumps(CHAT)},
    "another name": {"id": 1, "dialogue": CHAT},
}


@pytest.fixture(autouse=True)
def _no_network(monkeypatch, tmp_path):
    """datasets ignores a failure to report its use, so attempts are counted as well as refused."""
    attempts = []

    def refuse(host, *_, **__):
        attempts.append(host)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    yield
    assert not attempts


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(source(num_hidden_layers=1)[1])


def words(path, tokenizer, column=None):
    return " ".join(WORDS[token] for token in TextDataset.read(path, column).tokens(tokenizer, 100))


def write(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    lines = "".join(json.dumps(record) + "\n" for record in records)
    if name.endswith(".parquet"):
        datasets.Dataset.from_list(records).to_parquet(name)
    elif name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(lines.encode()))
    else:
        Path(name).write_text(json.dumps(records, indent=1) if name.endswith(".json") else lines)
    return name


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a[1].parquet", "a.jsonl.gz", "a.gz"])
def test_every_record_format_in_every_file_format_gives_the_same_chat(name, tokenizer):
    for kind, record in RECORDS.items():
        assert words(write(name, [record] * 2), tokenizer) == f"{AS_CHAT} {AS_CHAT}", kind


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_lines_mix_texts_and_chats_and_need_no_library(encoding, tokenizer, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    Path("data").write_text(f'{{"text": "w0"}}\r\n\n"w9"\n{json.dumps({"messages": CHAT})}\n', encoding=encoding)
    assert words("data", tokenizer) == f"w0 </s> w9 </s> {AS_CHAT}"
    assert TextDataset.read("data").description == (
        "Read 3 records of data as texts from 'text' and texts and chats from 'messages'."
    )
    Path("data.csv").write_text("text\nw1\n")
    with pytest.raises(qconvert.QConvertError, match=r'pip install "qconvert\[datasets\]"'):
        TextDataset.read("data.csv")


def test_without_a_chat_template_the_turns_are_joined(tokenizer):
    tokenizer.chat_template = None
    assert words(write("a.jsonl", [RECORDS["alpaca"]] * 2), tokenizer) == "w1 w2 w3 w4 </s> w1 w2 w3 w4 </s>"


def test_a_tool_call_keeps_its_keys_and_other_turns_gain_none():
    chat = [CHAT[0], {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    for name in ("a.jsonl", "a.parquet"):
        assert list(TextDataset.read(write(name, [{"messages": chat}])).documents()) == [chat]


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding", "header"),
    [("a.csv", ",", "utf-8", "text"), ("A.CSV", ";", "utf-8-sig", "Body"), ("a.tsv", "\t", "utf-16", "body")],
)
def test_a_table_gives_its_text_column_without_empty_rows(name, delimiter, encoding, header, tokenizer):
    with Path(name).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([["id", header], [0, ""], [1, "w1\nw2"], [2, " "], [3, ANSWER]])
    assert words(name, tokenizer) == AS_TEXTS
    assert f"as texts from '{header}'" in TextDataset.read(name).description


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_an_ambiguous_dataset_lists_its_columns_and_one_can_be_picked(name, tokenizer):
    write(name, [{"id": 1, "title": "w9", "body": body} for body in (ASKED, None, ANSWER)])
    with pytest.raises(qconvert.QConvertError, match=r"text: 'title', 'body'\. Pick one with --column"):
        TextDataset.read(name)
    with pytest.raises(qconvert.QConvertError, match=r"no column 'Body'\. Its columns are 'id', 'title', 'body'"):
        TextDataset.read(name, "Body")
    assert words(name, tokenizer, "body") == AS_TEXTS


def test_audio_beside_the_text_is_not_decoded(tokenizer):
    table = {"audio": [{"bytes": b"not audio", "path": None}] * 2, "sentence": [ASKED, ANSWER]}
    datasets.Dataset.from_dict(table).cast_column("audio", datasets.Audio()).to_parquet("a.parquet")
    assert words("a.parquet", tokenizer) == AS_TEXTS


def test_folders_give_their_train_split(tokenizer):
    rows = [{"text": ASKED}, {"text": ANSWER}]
    write("json/train.jsonl", rows), write("json/test.jsonl", [{"text": "w9"}])
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk("saved")
    assert words("json", tokenizer) == words("saved", tokenizer) == AS_TEXTS
    assert "the train split of json" in TextDataset.read("json").description
    Path("notes").mkdir()
    Path("notes/a.txt").write_text(ASKED), Path("notes/b.txt").write_text("w3\nw4")
    assert words("notes", tokenizer) == "w1 w2 w3 w4"
    Path("notes/c.md").write_text("w5"), Path("notes/d.md").write_text("w6")
    assert words("notes", tokenizer) == "w1 w2 w3 w4 w5 w6"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_json_list_as_windows_saves_it(encoding, tokenizer):
    Path("a.json").write_text(json.dumps([RECORDS["alpaca"]], indent=1), encoding=encoding, newline="\r\n")
    assert words("a.json", tokenizer) == AS_CHAT
    assert words(Path("a.json").rename("misnamed.jsonl"), tokenizer) == AS_CHAT


def test_a_hub_id_names_a_subset_a_split_and_a_revision(tokenizer, monkeypatch):
    write("one/train.jsonl", [{"text": "w9"}]), write("one/test.jsonl", [{"text": ASKED}, {"text": ANSWER}])
    Path("README.md").write_text(
        "---\nconfigs:\n- {config_name: one, data_dir: one}\n- {config_name: two, data_dir: one}\n---\n"
    )
    asked, load = [], datasets.load_dataset_builder

    def from_this_folder(repo, name, revision):
        asked.append((repo, revision))
        return load(str(Path.cwd()), name)

    monkeypatch.setattr(datasets, "load_dataset_builder", from_this_folder)
    assert words("owner/corpus:one:test@v1", tokenizer) == AS_TEXTS
    assert words("owner/corpus:two", tokenizer) == "w9 </s>"
    assert asked == [("owner/corpus", "v1"), ("owner/corpus", None)]
    assert TextDataset.read("owner/corpus:one@v1").hub_id == "owner/corpus:one@v1"
    for name, message in [("owner/corpus", "subsets .*'one', 'two'"), ("owner/corpus:one:dev", "no split 'dev'")]:
        with pytest.raises(qconvert.QConvertError, match=message):
            TextDataset.read(name)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", LFS_POINTER, "Git LFS pointer"),
        ("a.txt", LFS_POINTER, "Git LFS pointer"),
        ("folder/a.parquet", LFS_POINTER, "Git LFS pointer"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as a dataset"),
        ("a.bin", b"PAR1\xff\xfe\x80", "is not text in UTF-8"),
        ("a.jsonl", b'{"messages": [{"role": "user", "body": "w1"}]}', "Line 1 of .* keys 'role', 'body'"),
        ("a.jsonl", b'{"input_ids": [1, 2]}', "no text. Its columns are 'input_ids'"),
        ("a.jsonl", b'{"text": "w1"}\n{"note": "w2"}', "Line 2 of .* has only 'note'"),
        ("a.jsonl", b'{"text": {"en": "w1"}}', "neither text nor a list"),
        ("a.csv", b"messages\n\"[{'role': 'user', 'content': 'w1'}]\"\n", "not valid JSON"),
        ("a.csv", b"id,text\n1,\n", "has no text"),
        ("folder/a.csv", b"id;text\n1;w1\n", "not split into columns"),
        ("folder/a.png", b"pixels", "Give it with --samples"),
        ("a.txt", b'[\n {"a": "w1", "b": "w2"}\n]', "several columns"),
    ],
)
def test_structured_or_broken_data_is_never_read_as_prose(name, content, message):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content)
    with pytest.raises(qconvert.QConvertError, match=message):
        TextDataset.read(Path(name).parts[0])


@pytest.mark.parametrize("name", ["", "corpus", "data/train.jsonl", "here/corpus"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(name):
    Path("here").mkdir()
    with pytest.raises(qconvert.QConvertError, match="does not exist"):
        TextDataset.read(name)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_once(tokenizer):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=[ASKED], daemon=True).start()
    assert words("pipe", tokenizer) == ASKED


@pytest.mark.parametrize("name", ["huge.txt", "huge.jsonl"])
def test_a_huge_file_is_subsampled_evenly_in_little_memory(name, tokenizer):
    halves = ["w1 " * 1000] * 2000 + ["w2 " * 1000] * 2000
    Path(name).write_text("".join(halves)) if name.endswith(".txt") else write(name, [{"text": t} for t in halves])
    tracemalloc.start()
    tokens = TextDataset.read(name).tokens(tokenizer, 2000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2000 < len(tokens) < 50_000 and peak < Path(name).stat().st_size / 4
    assert 0.3 < tokens.count(WORDS.index("w2")) / len(tokens) < 0.7


def test_a_stream_is_left_once_there_is_enough(tokenizer):
    rows = [{"body": "w1 " * 100}] * 1000 + [{"body": "w2"}]
    assert set(words(write("a.parquet", rows), tokenizer).split()) == {"w1", "</s>"}


def test_evaluation_windows_are_cut_from_the_whole_text(tokenizer):
    Path("a.txt").write_text(content := text(10_000))
    whole = torch.tensor(tokenizer(content).input_ids).view(100, 100)
    assert torch.equal(evaluation_windows(TextDataset.read("a.txt"), tokenizer, 100, 3), whole[[0, 33, 66]])
    assert evaluation_windows(TextDataset.read("a.txt"), tokenizer, 100, 3, bos=1)[:, 0].tolist() == [1, 1, 1]


def test_short_texts_are_records_paragraphs_or_lines():
    Path("paragraphs.txt").write_text("a\nb\n\nc\n \nd\n\ne\n"), Path("lines.txt").write_text("a\nb\nc\n")
    assert TextDataset.read("paragraphs.txt").texts(2) == ["a\nb", "d"]
    assert TextDataset.read("lines.txt").texts(9) == ["a", "b", "c"]
    assert TextDataset.read(write("a.jsonl", [RECORDS["sharegpt"]])).texts(9) == [f"{ASKED}\n\n{ANSWER}"]


def test_quantize_takes_a_column_and_says_how_it_read_the_data():
    _, folder = source(num_hidden_layers=1)
    write("a.parquet", [{"title": "w9", "body": text(40)} for _ in range(4)])
    small = {"calibration_windows": 2, "calibration_length": 16}
    report = qconvert.quantize(folder, "out", calibration="a.parquet", column="body", **small)
    assert "Read the first records of a.parquet as texts from 'body'." in report.notes
    with pytest.raises(qconvert.QConvertError, match="Give the dataset with --calibration"):
        qconvert.quantize(folder, "other", method="gptq", column="body")
