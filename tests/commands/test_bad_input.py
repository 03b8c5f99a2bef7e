"""Bad input gets a message that names the cause, and leaves nothing behind."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from tests.support.checkpoints import resave

WEIGHT = "model.layers.1.mlp.up_proj.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"


@pytest.fixture
def refused(tmp_path):
    def check(source, message, **options):
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(qconvert.QConvertError, match=message):
            qconvert.quantize(source, "deep/down/out", **options)
        assert sorted(tmp_path.rglob("*")) == before

    return check


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("options", [{}, {"rank": 4}, {"layout": "awq"}, {"target_bits": 5}], ids=str)
def test_a_weight_that_is_not_finite(value, options, source_file, refused):
    (source_file.parent / "config.json").write_text('{"model_type": "llama"}')
    resave(source_file, lambda tensors: tensors[WEIGHT][3, 4:6].fill_(value))
    refused(source_file.parent, rf"model.safetensors: {WEIGHT} has 2 values that are NaN or Inf", **options)
    assert qconvert.quantize(source_file.parent, skip="model.layers.1.mlp", **options).path.exists()


@pytest.mark.parametrize("size", [1e-9, 1e8])
def test_values_that_a_layouts_scales_cannot_hold(size, source_file, refused):
    resave(source_file, lambda tensors: tensors[WEIGHT].mul_(size))
    refused(source_file, f"{WEIGHT} .* F16 scales cannot hold", layout="awq")
    assert qconvert.quantize(source_file, scheme="int4").error.relative < 0.1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (POINTER.encode(), "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (b"GGUF\x03\0\0\0" + bytes(40), "GGUF"),
        (b"PK\x03\x04" + bytes(40), "torch.save"),
        (b"\x07" * 100, "not a safetensors file"),
        (safetensors_bytes({"a": entry(0, 4)})[:20], "cut off inside its header"),
        (safetensors_bytes({"a": entry(0, 4)}, b"xx"), "cut off: it has"),
        (safetensors_bytes({"a": entry(0, 4)}, bytes(9)), "belong to no tensor"),
        ((2**35).to_bytes(8, "little") + b"{}", "the limit is"),
        (safetensors_bytes(b'{"a":' + b"[" * 100_000), "damaged header"),
        (safetensors_bytes(b'{"a": {}, "a": {}}'), "occurs twice"),
        (safetensors_bytes({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "overlaps"),
        (safetensors_bytes({"a": entry(0, 4, shape=(2**40, 2**40))}, bytes(4)), "do not fit its shape"),
        (safetensors_bytes({"a": entry(0, 4, shape=(-1, -1))}, bytes(4)), "impossible shape"),
        (safetensors_bytes({"a": entry(0, 4, dtype="F31")}, bytes(4)), "unknown dtype"),
        (safetensors_bytes({"a": 3}), "damaged header"),
        (safetensors_bytes({}), "there are no tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_safetensors_file(data, message, tmp_path, refused):
    (tmp_path / "model.safetensors").write_bytes(data)
    refused("model.safetensors", message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "nf5"}, "no scheme 'nf5'. Nearest: nf4"),
        ({"scheme": "fp6-e1m1"}, "must add up to 5"),
        ({"scheme": "int4:0"}, "a block has two dimensions"),
        ({"scheme": "int4:wide"}, "a block is tensor, row"),
        ({"method": "best"}, "Choose from: search, rtn"),
        ({"layout": "onnx"}, "Choose from: native, bnb"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"rank": -1}, "at least 0"),
        ({"rank": 2.5}, "an integer"),
        ({"group_size": 0}, "at least 1"),
        ({"scheme": "int8-row", "group_size": 64}, "does not apply to int8-row"),
        ({"skip": "lm_haed"}, "matches no tensor. Nearest: lm_head"),
        ({"skip": "down_proj"}, r"Nearest: model.layers.\d.mlp.down_proj"),
        ({"skip": "*"}, "Nothing would be quantized"),
        ({"set": "lm_head"}, "GLOB=SCHEME"),
        ({"set": "*norm*=int8"}, "not matrices"),
        ({"layout": "awq", "scheme": "nf4"}, "only grouped int4. Use -s int4"),
        ({"layout": "awq", "hadamard": True}, "does not support --hadamard"),
        ({"layout": "awq", "group_size": 128}, "does not divide .* Valid sizes: 64, 32"),
        ({"layout": "awq", "set": "*.q_proj=int4:32"}, "one group size"),
        ({"layout": "awq", "set": "lm_head=int4"}, "cannot hold lm_head"),
        ({"target_bits": 1.5}, "cannot be met"),
        ({"target_size": "lots"}, "not a size"),
        ({"target_size": "1GB", "target_bits": 4}, "not both"),
        ({"target_bits": 4, "scheme": "int4"}, "picks schemes"),
        ({"recipe": "absent.toml"}, "absent.toml: No such file"),
        ({"write_recipe": "plan.toml"}, "goes with --dry-run"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_an_invalid_option(options, message, source_folder, refused):
    refused(source_folder, message, **options)


@pytest.mark.parametrize(
    ("piece", "count", "message"),
    [(b"{},", 1_100_000, "1,000,000 tensors"), (b"0,", 13_000_000, "12,000,000 values"), (b"[", 65, "64 deep")],
)
def test_a_header_past_a_limit_is_refused_before_it_is_parsed(piece, count, message, tmp_path, refused, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes(safetensors_bytes(b'{"a":[' + piece * count + b"0]}"))
    monkeypatch.delattr(json, "loads")
    refused("model.safetensors", f"more than {message}, which is the limit")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_side_file_past_a_limit(name, source_folder, refused):
    (source_folder / name).write_text('{"a":' * 100 + "0" + "}" * 100)
    refused(source_folder, f"{name} .* nested more than 64 deep")
    os.truncate(source_folder / name, 2**31)
    refused(source_folder, f"{name} .* the limit for text is")


def test_the_tensor_limit_counts_all_shards(source_folder, refused, monkeypatch):
    index = json.loads((file := source_folder / "model.safetensors.index.json").read_text())
    file.write_text(json.dumps({"weight_map": dict(list(index["weight_map"].items())[:3])}))
    monkeypatch.setattr("qconvert.checkpoint.source.MAX_TENSORS", 10)
    refused(source_folder, "tensors, which is the limit")


def test_a_missing_source(refused, tmp_path):
    refused("absent.safetensors", "does not exist")
    refused("~nobody-here/model", "does not exist")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/tf_model.h5").touch()
    refused("old", "no weights in safetensors or from torch.save, only tf_model.h5")


def test_a_missing_shard(source_folder, refused):
    (source_folder / "model-00002-of-00003.safetensors").unlink()
    refused(source_folder, "missing: model-00002-of-00003.safetensors")


def test_shards_without_their_index_are_refused(source_folder, refused):
    (source_folder / "model.safetensors.index.json").unlink()
    first, *others = sorted(source_folder.glob("*.safetensors"))
    refused(source_folder, r"3 of 3 shards, .* model\.safetensors\.index\.json is missing")
    for shard in others:
        shard.unlink()
    refused(source_folder, "1 of 3 shards")
    assert "one shard of 3" in qconvert.quantize(first, dry_run=True).notes[0]
    first.rename(source_folder / "model-00001-of-00001.safetensors")
    assert "shard" not in " ".join(qconvert.quantize(source_folder, dry_run=True).notes)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_json_file_from_a_failed_download(name, source_folder, refused):
    for text, message in (("", "is empty"), (POINTER, "is a Git LFS pointer"), ("<html>", "is an HTML page")):
        (source_folder / name).write_text(text)
        refused(source_folder, f"{name} {message}")


def test_a_side_file_that_is_an_lfs_pointer_gives_a_warning(source_folder):
    (source_folder / "tokenizer.model").write_text(POINTER)
    assert "Git LFS pointers: tokenizer.model." in qconvert.quantize(source_folder, dry_run=True).notes[0]


def test_side_files_with_unusual_names_or_types(source_folder, refused):
    names = {"Icon\r", "Screenshot at 1.02\u202fPM.png"}  # as macOS writes them
    for name in names:
        (source_folder / name).write_text("x")
    os.mkfifo(source_folder / "pipe")
    output = qconvert.quantize(source_folder, method="rtn").path
    assert qconvert.verify(output, source_folder).ok
    assert {file.name for file in output.iterdir()} & {*names, "pipe"} == names
    for name in ("docs\\card.md", os.fsdecode(b"caf\xe9.txt")):
        (source_folder / name).touch()
        refused(source_folder, "Rename it")
        (source_folder / name).unlink()


@pytest.mark.parametrize(
    ("shard", "message"),
    [("../x.safetensors", "outside"), ("/x", "outside"), ("model-00001-of-00003.safetensors", "does not hold it")],
)
def test_an_index_with_a_wrong_shard(shard, message, source_folder, refused):
    index = json.loads((file := source_folder / "model.safetensors.index.json").read_text())
    file.write_text(json.dumps({"weight_map": index["weight_map"] | {"absent": shard}}))
    refused(source_folder, message)


def test_a_damaged_config(source_folder, refused):
    (source_folder / "config.json").write_text("{")
    refused(source_folder, "config.json is not valid JSON")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_in_a_windows_encoding(encoding, source_folder):
    config = json.loads((file := source_folder / "config.json").read_text())
    file.write_text(json.dumps(config, indent=1), encoding=encoding, newline="\r\n")
    output = qconvert.quantize(source_folder).path
    assert config.items() <= json.loads((output / "config.json").read_text(encoding="utf-8")).items()


def test_a_source_in_an_unsupported_quantized_format(source_folder, refused):
    save_file({"a.weight": torch.zeros(64, 1).byte(), "a.weight.absmax": torch.ones(2)}, "bnb.safetensors")
    refused("bnb.safetensors", r"bnb checkpoint .* a\.weight\.absmax")
    save_file({"a.weight": torch.zeros(8, 8).to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(1)}, "8.safetensors")
    refused("8.safetensors", r"a\.weight \(F8_E4M3\) is of no known format")
    (source_folder / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    refused(source_folder, "none of its tensors is quantized")
    (source_folder / "config.json").write_text('{"quantization": {"bits": 4}}')
    refused(source_folder, "its config is of no known format")


def test_a_source_tensor_whose_name_collides_with_a_scale(source_file, refused):
    resave(source_file, lambda tensors: tensors.update({f"{WEIGHT}_scale": torch.ones(3)}))
    refused(source_file, "would both be stored as")
