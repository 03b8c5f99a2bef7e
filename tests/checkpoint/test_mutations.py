"""Seeded mutations of headers, indexes, manifests, recipes and pickles. Each must work or raise QConvertError."""

import copy
import json
import random
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

import qconvert
from qconvert.checkpoint.manifest import CHECKSUM_KEY, KEY, _metadata_checksum
from qconvert.checkpoint.source import open_checkpoint
from qconvert.commands.inspect import inspect_checkpoint
from qconvert.containers import limits
from qconvert.containers.files import read_bytes, read_json
from qconvert.containers.safetensors import read_header
from qconvert.planning.recipe import Recipe
from tests.support.checkpoints import llama_config, llama_tensors, relative_error, write_folder

ROUNDS = 100
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 3, 2**31, 2**63, 10**400, 0.5, -1e308, float("inf"), float("nan")),
    *("", ".", "..", "../x", "/x", "a\0b", "\ud800", "x" * 300, "*", "[", "F16", "nf4", "int4:0", "transposed"),
    *([], [[]], [0], [0, 0], [-1, -1], [2**40, 2**40], ["a"], [None], {}, {"a": {}}, {"": 1}),
]


def all_fields(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from all_fields(node[key])


def mutated(document, rng):
    document = copy.deepcopy(document)
    everywhere = list(all_fields(document))
    parent, key = rng.choice(everywhere if rng.random() < 0.8 else [(document, key) for key in document])
    other, other_key = rng.choice(everywhere)
    action = rng.randrange(6)
    if action == 0:
        del parent[key]
    elif action == 1 and isinstance(parent, dict):
        parent[rng.choice([value for value in ODD_VALUES if isinstance(value, str)])] = parent.pop(key)
    elif action == 2:
        parent[key] = copy.deepcopy(other[other_key])
    elif action == 3 and type(parent[key]) is int:
        parent[key] += rng.choice([-1, 1, parent[key]])
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return document


def corrupt_bytes(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + rng.choice([b"", rng.randbytes(1), rng.randbytes(3), b"9", b'"', b"["]) + data[at + 1 :]


def variants(document, dump=lambda document: json.dumps(document).encode()):
    """Mutations of a document's structure, and every fifth time of its bytes."""
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        yield dump(mutated(document, rng)) if seed % 5 else corrupt_bytes(dump(document), rng)


def split(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def joined(header, data):
    return len(header).to_bytes(8, "little") + header + data


def attempt(function, *arguments, **options):
    """Return None on a QConvertError. Any other exception fails the test."""
    with suppress(qconvert.QConvertError):
        return function(*arguments, **options)
    return None


def convert(source, **options):
    return qconvert.quantize(source, "out", **{"method": "rtn", "device": "cpu", "overwrite": True} | options)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def small():
    config = llama_config(layers=1, hidden=32, inner=32, vocab=16)
    tensors = {name: t for name, t in llama_tensors(config).items() if "attn" not in name}
    return write_folder(Path("small"), tensors, config, shards=2)


def test_a_header_that_is_accepted_means_the_same_to_the_safetensors_library():
    tensors = {"fc.weight": torch.randn(8, 16), "fc.bias": torch.randn(8).half(), "none": torch.ones(0, 2).int()}
    header, data = split(save(tensors, {"note": 'a "[{" \\'}))
    accepted = 0
    for text in variants(header):
        (file := Path("a.safetensors")).write_bytes(joined(text, data))
        if ours := attempt(read_header, file):
            theirs, accepted = load(file.read_bytes()), accepted + 1
            assert {n: (t.shape, read_bytes(t)) for n, t in ours.tensors.items()} == {
                n: (t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for n, t in theirs.items()
            }
            if report := attempt(convert, file):
                assert qconvert.verify(report.path, file).ok
    assert 0 < accepted < ROUNDS


def test_an_index_never_loses_or_swaps_a_tensor_unnoticed(small):
    expected, file = open_checkpoint(small).tensors, small / "model.safetensors.index.json"
    reports = []
    for text in variants(read_json(file)):
        file.write_bytes(text)
        if report := attempt(qconvert.quantize, small, dry_run=True):
            assert open_checkpoint(small).tensors == expected
            reports.append(report)
    assert 0 < len(reports) < ROUNDS


@pytest.mark.parametrize("layout", ["native", "compressed-tensors"])
def test_a_mutated_config_never_crashes_planning(layout, small):
    config = read_json(file := small / "config.json") | {"text_config": {"hidden_size": 32}, "dtype": "bfloat16"}
    for text in variants(config):
        file.write_bytes(text)
        if report := attempt(qconvert.quantize, small, layout=layout, dry_run=True):
            assert len(report.quantized) == 3


@pytest.mark.parametrize("options", [{"rank": 2}, {"layout": "awq", "balance": True}], ids=str)
def test_a_manifest_never_changes_what_is_loaded(options, small):
    output = convert(small, **options).path
    expected, verdicts = qconvert.load_state_dict(output), set()
    for text in variants(read_json(output / "qconvert.json")):
        (output / "qconvert.json").write_bytes(text)
        report, loaded = attempt(qconvert.verify, output), attempt(qconvert.load_state_dict, output)
        if listed := attempt(inspect_checkpoint, output):
            json.dumps(listed.to_dict(), allow_nan=False)
        if loaded or (report and report.ok):
            assert_same(loaded, expected)
        verdicts.add(bool(report and report.ok))
    assert verdicts == {True, False}


@pytest.mark.parametrize("options", [{"rank": 2, "hadamard": True}, {"layout": "bnb"}], ids=str)
def test_a_mutated_header_manifest_with_a_valid_checksum_verifies_only_if_the_values_are_right(options):
    source = {"fc.weight": torch.randn(16, 64), "fc.bias": torch.randn(16)}
    Path("a.safetensors").write_bytes(save(source))
    header, data = split(convert("a.safetensors", **options).path.read_bytes())
    metadata = header["__metadata__"]
    for text in variants(json.loads(metadata[KEY])):
        metadata[KEY] = text.decode(errors="replace")
        metadata[CHECKSUM_KEY] = _metadata_checksum(metadata)
        (file := Path("b.safetensors")).write_bytes(joined(json.dumps(header).encode(), data))
        loaded, report = attempt(qconvert.load_state_dict, file), attempt(qconvert.verify, file, "a.safetensors")
        if report and report.ok:
            assert all(relative_error(loaded[name], tensor) < 0.3 for name, tensor in source.items())


def toml(value, top=True):
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {toml(inner, False)}" for key, inner in value.items()]
        return "\n".join(pairs) if top else "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(toml(inner, False) for inner in value) + "]"
    return "1979-05-27" if value is None else repr(value) if isinstance(value, float) else json.dumps(value)


def test_a_recipe_is_refused_or_gives_a_valid_output(small):
    recipe = {
        **{"scheme": "int4", "group_size": 32, "method": "rtn", "layout": "native", "seed": 1, "skip": ["*.gate_proj"]},
        "override": [{"match": ["*.up_proj"], "scheme": "own", "rank": 2, "rounding": "stochastic", "hadamard": True}],
        "tables": {"own": {"values": [-1, -0.5, -0.2, 0, 0.2, 0.5, 1], "block": 16, "scale": "BF16"}},
    }
    assert tomllib.loads(toml(recipe)) == recipe
    converted = 0
    for text in variants(recipe, lambda document: toml(document).encode()):
        (file := Path("recipe.toml")).write_bytes(text)
        if report := attempt(convert, small, recipe=file, method=None):
            converted += 1
            assert qconvert.verify(report.path, small).ok or "WARNING" in "".join(report.notes)
            file.write_text((read := Recipe.read(file)).to_toml(), encoding="utf-8")
            assert Recipe.read(file) == read
    assert 0 < converted < ROUNDS


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("zipped", [True, False])
def test_a_corrupted_pickle_is_refused_or_read_as_torch_reads_it(zipped):
    saved = {"fc.weight": torch.randn(2, 3), "transposed": torch.randn(3, 2).T}
    torch.save(saved, file := Path("a.pt"), _use_new_zipfile_serialization=zipped)
    data = file.read_bytes()
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        at = rng.randrange(len(data))
        file.write_bytes(data[:at] + rng.randbytes(1) + data[at + 1 :])
        if attempt(inspect_checkpoint, file):
            source, theirs = open_checkpoint(file), torch.load(file, "cpu", weights_only=True)
            for name, tensor in source.tensors.items():
                assert attempt(read_bytes, tensor) in (None, theirs[name].contiguous().numpy().tobytes())


def depth(node):
    inner = node.values() if isinstance(node, dict) else node
    return 1 + max(map(depth, inner), default=0) if isinstance(node, dict | list) else 0


def test_nesting_depth_is_correct_for_any_chunk_size(monkeypatch):
    rng = random.Random(0)
    for _ in range(ROUNDS):
        monkeypatch.setattr(limits, "_CHUNK_BYTES", rng.randint(1, 40))
        document = 0
        for _ in range(limits.MAX_NESTING + rng.randint(-1, 1)):
            text = "".join(rng.choices('[]{}"\\é', k=3))
            document = rng.choice([[text, document], {text: document}])
        if depth(document) > limits.MAX_NESTING:
            with pytest.raises(ValueError, match="nested more than 64 deep"):
                limits.check_json(json.dumps(document).encode())
        else:
            limits.check_json(json.dumps(document).encode())
