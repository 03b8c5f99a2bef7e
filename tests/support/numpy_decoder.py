"""A decoder for the qconvert format, written from formats/SPEC.md alone.

It shows that the specification is enough, so it must not import or copy from the package.
The gguf package reads GGUF files, and decodes ggml's blocks.
Whatever it refuses raises ValueError.
"""

import base64
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import xxhash

Json = dict[str, Any]

# NumPy has no BF16 or 8-bit floats: they are read as integers and widened in Tensor.array.
DTYPES = {
    "BOOL": "?",
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "C64": "<c8",
    "BF16": "<u2",
    "F8_E4M3": "u1",
    "F8_E5M2": "u1",
}
E4M3 = {"kind": "float", "exponent": 4, "mantissa": 3, "signed": True, "reserved": 1}

RECORD_KEYS = {"dtype", "shape", "role", "shard", "source_checksum", "parts", "scheme", "fold", "tuned", "placement"}
KEPT_KEYS = RECORD_KEYS | {"kept"}
QUANTIZED_KEYS = RECORD_KEYS | {"view", "rounding", "rank", "column_scale", "hadamard", "activations", "split"}
PLACEMENT_KEYS = {"pieces", "width", "transposed", "values", "column_order", "dtype"}
PIECE_KEYS = {"name", "shape", "sizes", "strides", "first", "start", "transposed"}
GGUF_CONSTANTS = {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"}
GRID_KEYS = {
    "int": {"kind", "bits", "signed"},
    "table": {"kind", "values"},
    "float": {"kind", "exponent", "mantissa", "signed", "reserved"},
    "trellis": {"kind", "bits"},
}
TRELLIS_GAINS = np.array([8, 13, 18, 22, 25, 28, 31, 34, 37, 41, 46, 53, 64, 88, 128, 192], np.float32) / 32


class Tensor(NamedTuple):
    """A tensor as its file holds it."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    def array(self) -> np.ndarray:
        """Return the values: floats as float32, others in their own dtype."""
        require(self.dtype in DTYPES, f"unknown dtype {self.dtype}")
        values = np.frombuffer(self.data, DTYPES[self.dtype])
        if self.dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        elif self.dtype == "F8_E5M2":
            values = (values.astype(np.uint16) << 8).view(np.float16)
        elif self.dtype == "F8_E4M3":
            values = grid_values(E4M3)[values]
        return values.astype(np.float32 if values.dtype.kind == "f" else values.dtype).reshape(self.shape)


Parts = dict[str, Tensor]


def require(condition: bool, problem: str) -> None:
    """Refuse the file unless the condition holds."""
    if not condition:
        raise ValueError(problem)


def checksum(data: bytes) -> str:
    """Return XXH3-64 as 16 hexadecimal digits."""
    return xxhash.xxh3_64_hexdigest(data)


def metadata_checksum(metadata: dict[str, str]) -> str:
    """Return what the `qconvert.checksum` entry should be."""
    entries = (f"{key}\0{value}\0" for key, value in sorted(metadata.items()) if key != "qconvert.checksum")
    return checksum("".join(entries).encode())


def read_safetensors(file: str | Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors by name, and its metadata."""
    content = Path(file).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    require(start <= len(content), f"{file}: the header runs past the end")
    header, body = json.loads(content[8:start].decode()), content[start:]
    metadata = header.pop("__metadata__", {})
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        require(0 <= begin <= end <= len(body), f"{file}: {name} runs past the end")
        tensors[name] = Tensor(entry["dtype"], tuple(entry["shape"]), body[begin:end])
    return tensors, metadata


def read_gguf(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a GGUF file's tensors without the constants, and qconvert's keys, after checking the settings."""
    reader, tensors, metadata, settings = gguf.GGUFReader(file), {}, {}, {}
    for tensor in reader.tensors:
        shape = tuple(int(size) for size in tensor.shape[::-1])
        tensors[tensor.name] = Tensor(tensor.tensor_type.name, shape, tensor.data.tobytes())
    for key, field in reader.fields.items():
        if key.partition(".")[0] == "qconvert":
            metadata[key] = field.contents()
        elif not key.startswith("GGUF."):  # the reader adds these
            before = int(field.types[-1] == gguf.GGUFValueType.STRING)  # a string follows its length
            settings[key] = b"".join(part.tobytes() for i in field.data for part in field.parts[i - before : i + 1])
    settings |= {name: tensors.pop(name).data for name in GGUF_CONSTANTS & tensors.keys()}
    found = checksum(b"".join(name.encode() + b"\0" + data for name, data in sorted(settings.items())))
    require(found == metadata["qconvert.settings_checksum"], "wrong checksum of the settings")
    return tensors, metadata


def read_weights(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a weights file of either kind."""
    return read_gguf(file) if file.suffix == ".gguf" else read_safetensors(file)


def check_keys(entry: Json, known: set[str]) -> None:
    """Refuse a key that the specification does not name."""
    require(entry.keys() <= known, f"unknown keys {sorted(entry.keys() - known)}")


def check_scheme(scheme: Json) -> None:
    """Refuse unknown keys in a scheme, in its grid and in the scheme of its scales."""
    check_keys(scheme, {"grid", "block", "scale", "zero", "offset"})
    require(scheme["grid"]["kind"] in GRID_KEYS, "unknown kind of grid")
    check_keys(scheme["grid"], GRID_KEYS[scheme["grid"]["kind"]])
    for inner in (scheme["scale"], scheme.get("offset")):
        if isinstance(inner, dict):
            plain = not inner["zero"] and isinstance(inner["scale"], str) and "offset" not in inner
            require(plain, "quantized scales must have plain scales alone")
            check_scheme(inner)


def grid_values(grid: Json) -> np.ndarray:
    """Return the number that each of the 2^b codes stands for, or NaN where there is none."""
    if grid["kind"] == "int":
        count = 2 ** grid["bits"]
        return np.arange(count, dtype=np.float32) - (count // 2 if grid["signed"] else 0)
    if grid["kind"] == "table":
        count = len(grid["values"])
        return np.array(grid["values"] + [np.nan] * (2 ** (count - 1).bit_length() - count), np.float32)
    steps, bias = 2 ** grid["mantissa"], 2 ** (grid["exponent"] - 1) - 1
    e, m = np.divmod(np.arange(2 ** grid["exponent"] * steps), steps)
    sizes = np.where(e == 0, m / steps * 2.0 ** (1 - bias), (1 + m / steps) * 2.0 ** (e - bias))
    sizes[len(sizes) - grid["reserved"] :] = np.nan
    return np.concatenate([sizes, -sizes] if grid["signed"] else [sizes]).astype(np.float32)


def take(parts: Parts, key: str, dtype: str, *shape: int) -> np.ndarray:
    """Remove a part and return its values. No checksum covers its dtype and shape, so they are checked here."""
    part = parts.pop(key)
    require((part.dtype, part.shape) == (dtype, shape), f"part {key} should be {dtype} {list(shape)}")
    return part.array()


def unpack(parts: Parts, key: str, grid: Json, rows: int, columns: int) -> np.ndarray:
    """Return the numbers that a part's packed rows stand for."""
    values = grid_values(grid)
    b = (len(values) - 1).bit_length()
    size = math.ceil(columns * b / 8)
    packed = take(parts, key, "U8", *([rows * size] if key == "codes" else [rows, size]))
    bits = np.unpackbits(packed.reshape(rows, size), axis=1, count=columns * b, bitorder="little")
    numbers = values[bits.reshape(rows, columns, b) @ (1 << np.arange(b))]
    require(not np.isnan(numbers).any(), f"part {key} has a code that stands for no number")
    return numbers


def blocks(scheme: Json, n: int, k: int) -> tuple[int, int, Any]:
    """Return R, C, and the index that spreads an R x C matrix over the n x k weights."""
    height, width = (axis if side == -1 else side for side, axis in zip(scheme["block"], (n, k), strict=True))
    return math.ceil(n / height), math.ceil(k / width), np.ix_(np.arange(n) // height, np.arange(k) // width)


def trellis_matrix(parts: Parts, b: int, n: int, k: int) -> np.ndarray:
    """Do step 1 for a trellis grid."""
    bands, run_bytes = math.ceil(n / 64), 8 * b
    stored = take(parts, "codes", "U8", bands * (run_bytes * k + 2 * math.ceil(k / 4))).reshape(bands, -1)
    runs = stored[:, : run_bytes * k].reshape(bands, 4 * b, k, 2).transpose(0, 2, 1, 3).reshape(bands, k, run_bytes)
    positions = (b * np.arange(64)[:, None] + np.arange(14)) % (64 * b)
    windows = np.unpackbits(runs, axis=2, bitorder="little")[..., positions] @ (1 << np.arange(14))
    hashes = windows * 0x65A24E8B % 2**32
    values = sum(hashes >> shift & 255 for shift in (0, 8, 16, 24)) - 510
    gains = TRELLIS_GAINS[codes_in(stored[:, run_bytes * k :], 4, k)]
    matrix = (values.astype(np.float32) * gains[..., None]).transpose(0, 2, 1).reshape(-1, k)
    return matrix[:n] * take(parts, "scale", "BF16", n, 1)


def native_matrix(parts: Parts, scheme: Json, n: int, k: int, codes: str = "codes", scale: str = "scale") -> np.ndarray:
    """Do step 1 for the native layout, on weights or on quantized scales."""
    if scheme["grid"]["kind"] == "trellis":
        return trellis_matrix(parts, scheme["grid"]["bits"], n, k)
    r, c, spread = blocks(scheme, n, k)
    if isinstance(scheme["scale"], dict):
        scales = native_matrix(parts, scheme["scale"], r, c, "scale", "scale_scale")
    elif scheme["scale"] == "E8M0":
        scales = np.ldexp(np.float32(1), take(parts, scale, "U8", r, c).astype(np.int32) - 127)
    else:
        scales = take(parts, scale, scheme["scale"], r, c)
    zeros = unpack(parts, "zero", scheme["grid"], r, c)[spread] if scheme["zero"] else 0
    return (unpack(parts, codes, scheme["grid"], n, k) - zeros) * scales[spread]


def awq_matrix(parts: Parts, scheme: Json, n: int, k: int) -> np.ndarray:
    """Do step 1 for the awq layout."""
    _, c, spread = blocks(scheme, n, k)
    shifts = 4 * np.argsort([0, 2, 4, 6, 1, 3, 5, 7])

    def numbers(key: str, rows: int) -> np.ndarray:
        codes = (take(parts, key, "I32", rows, n // 8)[:, :, None] >> shifts) & 15
        return grid_values(scheme["grid"])[codes.reshape(rows, n).T]

    return (numbers("qweight", k) - numbers("qzeros", c)[spread]) * take(parts, "scales", "F16", c, n).T[spread]


def codes_in(stored: np.ndarray, b: int, count: int) -> np.ndarray:
    """Return the first codes of each packed row, whatever integer type holds the bytes."""
    data = np.ascontiguousarray(stored).view(np.uint8)
    bits = np.unpackbits(data, axis=1, count=count * b, bitorder="little")
    return bits.reshape(len(data), count, b) @ (1 << np.arange(b))


def high_first(stored: np.ndarray, n: int, k: int) -> np.ndarray:
    """Return 4-bit codes that are stored with the first of a pair in the high bits."""
    return np.stack([stored >> 4, stored & 15], axis=-1).reshape(n, k)


def take_numbers(parts: Parts, grid: Json, n: int, k: int) -> np.ndarray:
    """Return the 8-bit numbers of the part `weight`."""
    dtype = "I8" if grid["kind"] == "int" else f"F8_E{grid['exponent']}M{grid['mantissa']}"
    return take(parts, "weight", dtype, n, k).astype(np.float32)


def bnb_matrix(parts: Parts, scheme: Json, n: int, k: int) -> np.ndarray:
    """Do step 1 for the bnb layout."""
    if scheme["grid"]["kind"] == "int":
        take(parts, "weight_format", "U8")
        return take_numbers(parts, scheme["grid"], n, k) * (take(parts, "SCB", "F32", n)[:, None] / np.float32(127))
    _, c, spread = blocks(scheme, n, k)
    take(parts, "quant_map", "F32", 16)
    take(parts, "quant_state", "U8", len(parts["quant_state"].data))
    if isinstance(inner := scheme["scale"], dict):
        take(parts, "nested_quant_map", "F32", 256)
        outer = take(parts, "nested_absmax", "F32", math.ceil(n * c / 256))[np.arange(n * c) // 256]
        scales = grid_values(inner["grid"])[take(parts, "absmax", "U8", n * c)] * outer
    else:
        scales = take(parts, "absmax", "F32", n * c)
    codes = high_first(take(parts, "weight", "U8", n * k // 2, 1), n, k)
    return grid_values(scheme["grid"])[codes] * scales.reshape(n, c)[spread]


def compressed_tensors_matrix(parts: Parts, scheme: Json, n: int, k: int) -> np.ndarray:
    """Do step 1 for the compressed-tensors layout."""
    (r, c, spread), grid, storage = blocks(scheme, n, k), scheme["grid"], scheme["scale"]
    if isinstance(storage, dict):
        scales = take(parts, "weight_scale", "F8_E4M3", r, c) * (1 / take(parts, "weight_global_scale", "F32", 1))
    elif storage == "E8M0":
        scales = np.ldexp(np.float32(1), take(parts, "weight_scale", "U8", r, c).astype(np.int32) - 127)
    else:
        scales = take(parts, "weight_scale", storage, *([1] if scheme["block"] == [-1, -1] else [r, c])).reshape(r, c)
    if "weight" in parts:
        return take_numbers(parts, grid, n, k) * scales[spread]
    if grid["kind"] == "float":
        return grid_values(grid)[codes_in(take(parts, "weight_packed", "U8", n, k // 2), 4, k)] * scales[spread]
    if "weight_shape" in parts:
        take(parts, "weight_shape", "I64", 2)
    b = grid["bits"]
    x = grid_values(grid)[codes_in(take(parts, "weight_packed", "I32", n, math.ceil(k * b / 32)), b, k)]
    if scheme["zero"]:
        x -= codes_in(take(parts, "weight_zero_point", "I32", math.ceil(n * b / 32), c).T, b, n).T[spread]
    return x * scales[spread]


def awq_v2_matrix(parts: Parts, scheme: Json, n: int, k: int) -> np.ndarray:
    """Do step 1 for the awq-v2 layout."""
    _, c, spread = blocks(scheme, n, k)
    scales, shifts = (take(parts, key, "F16", math.ceil(c / 8) * 8, n)[:c].T for key in ("scales", "qzeros"))
    zeros = np.rint(np.divide(-shifts, scales, out=np.zeros_like(scales), where=scales != 0))
    i, j = np.ix_(np.arange(n), np.arange(k))
    place = 256 * (j // 64) + 64 * (i % 4) + 32 * (j % 64 // 32) + 4 * (j % 8) + j % 32 // 8
    codes = codes_in(take(parts, "qweight", "I16", n // 4, k), 4, 4 * k)[i // 4, place]
    return (grid_values(scheme["grid"])[codes] - zeros[spread]) * scales[spread]


def gptq_matrix(parts: Parts, scheme: Json, n: int, k: int) -> np.ndarray:
    """Do step 1 for the gptq layout."""
    (_, c, spread), b = blocks(scheme, n, k), scheme["grid"]["bits"]
    take(parts, "g_idx", "I32", k)
    x = grid_values(scheme["grid"])[codes_in(take(parts, "qweight", "I32", k * b // 32, n).T, b, k)]
    zeros = codes_in(take(parts, "qzeros", "I32", c, n * b // 32), b, n).T + 1
    if scheme["zero"]:
        x -= zeros[spread]
    return x * take(parts, "scales", "F16", c, n).T[spread]


def comfyui_matrix(parts: Parts, scheme: Json, n: int, k: int) -> np.ndarray:
    """Do step 1 for the comfyui layout."""
    take(parts, "comfy_quant", "U8", len(parts["comfy_quant"].data))
    if not isinstance(scheme["scale"], dict):
        scales = take(parts, "weight_scale", "F32", *([n, 1] if scheme["block"] == [1, -1] else []))
        return take_numbers(parts, scheme["grid"], n, k) * scales
    r, c, spread = blocks(scheme, n, k)
    tiled = take(parts, "weight_scale", "F8_E4M3", math.ceil(r / 128) * 128, across := math.ceil(c / 4) * 4)
    i, j = np.ix_(np.arange(r), np.arange(c))
    place = 128 * across * (i // 128) + 512 * (j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4
    scales = tiled.reshape(-1)[place] * take(parts, "weight_scale_2", "F32")
    return grid_values(scheme["grid"])[high_first(take(parts, "weight", "U8", n, k // 2), n, k)] * scales[spread]


def mlx_matrix(parts: Parts, scheme: Json, n: int, k: int) -> np.ndarray:
    """Do step 1 for the mlx layout."""
    (_, c, spread), values, storage = blocks(scheme, n, k), grid_values(scheme["grid"]), scheme["scale"]
    b = (len(values) - 1).bit_length()
    x = values[codes_in(take(parts, "weight", "U32", n, k * b // 32), b, k)]
    if "offset" in scheme:
        scales, offsets = take(parts, "scales", storage, n, c), take(parts, "biases", scheme["offset"], n, c)
        return x * scales[spread] + offsets[spread]
    codes = take(parts, "scales", "U8", n, c)
    scales = np.ldexp(np.float32(1), codes.astype(np.int32) - 127) if storage == "E8M0" else grid_values(E4M3)[codes]
    return x * scales[spread]


def ggml_type(scheme: Json) -> str:
    """Return the name of the ggml type that stores a scheme."""
    grid, super_blocks = scheme["grid"], isinstance(scheme["scale"], dict)
    if grid["kind"] != "int":
        return "MXFP4" if grid["kind"] == "float" else "IQ4_XS" if super_blocks else "IQ4_NL"
    return f"Q{grid['bits']}_{'K' if super_blocks else int('offset' in scheme)}"


def gguf_matrix(parts: Parts, scheme: Json, n: int, k: int) -> np.ndarray:
    """Do step 1 for the gguf layout."""
    part, name = parts.pop("blocks"), ggml_type(scheme)
    require((part.dtype, part.shape) == (name, (n, k)), f"part blocks should be {name} {[n, k]}")
    return gguf.dequantize(np.frombuffer(part.data, np.uint8).reshape(n, -1), gguf.GGMLQuantizationType[name])


LAYOUTS = {
    "native": native_matrix,
    "bnb": bnb_matrix,
    "compressed-tensors": compressed_tensors_matrix,
    "awq": awq_matrix,
    "awq-v2": awq_v2_matrix,
    "gptq": gptq_matrix,
    "comfyui": comfyui_matrix,
    "mlx": mlx_matrix,
    "gguf": gguf_matrix,
}


def rotate(x: np.ndarray, widest: int) -> None:
    """Do step 3, in place."""
    start = 0
    while start < x.shape[1]:
        w = 2 ** (min(widest, x.shape[1] - start).bit_length() - 1)
        h = np.array([[(-1) ** (i & j).bit_count() for j in range(w)] for i in range(w)], np.float32)
        x[:, start : start + w] = x[:, start : start + w] @ (h / np.sqrt(np.float32(w)))
        start += w


def split_layers(record: Json, parts: Parts) -> Iterator[Parts]:
    """Remove the parts of each layer of split experts, in the order of the rows."""
    for expert in range(record["shape"][0]):
        for prefix in (f"{expert}.{prefix}" for prefix in record["split"]):
            yield {key.removeprefix(prefix): parts.pop(key) for key in list(parts) if key.startswith(prefix)}


def pieces_of(record: Json) -> Iterator[tuple[str, Json]]:
    """Yield each piece of a record's placement, after the prefix of its parts' keys."""
    pieces = record["placement"]["pieces"]
    for position, piece in enumerate(pieces):
        yield f"{position}." if len(pieces) > 1 else "", piece


def located_parts(record: Json, stored: dict[str, Tensor]) -> Iterator[tuple[str, int, Tensor]]:
    """Yield each part's key, its offset in bytes in the stored tensor, and its own rows of that tensor."""
    for key, part in record["parts"].items():
        tensor = stored[part["name"]]
        if "placement" not in record:
            yield key, 0, tensor
            continue
        piece = dict(pieces_of(record))[key[: key.rfind(".") + 1]]
        whole = tensor.shape == tuple(piece["shape"]) or record["scheme"] is not None
        require(whole and tensor.shape[:-1] == tuple(piece["shape"][:-1]), f"{part['name']} has the wrong shape")
        all_rows, rows = math.prod(piece["shape"]) // record["placement"]["width"], math.prod(piece["sizes"])
        row_bytes = len(tensor.data) // all_rows
        begin, shape = piece.get("start", 0) * row_bytes, (rows, math.prod(tensor.shape) // all_rows)
        yield key, begin, Tensor(tensor.dtype, shape, tensor.data[begin : begin + rows * row_bytes])


def unplace(record: Json, parts: Parts, description: Json) -> np.ndarray:
    """Do step 1 for each piece, or read its values, and undo the placement."""
    placement, shape = record["placement"], record["shape"]
    check_keys(placement, PLACEMENT_KEYS)
    width, numbers, matrices = placement["width"], [], []
    for prefix, piece in pieces_of(record):
        check_keys(piece, PIECE_KEYS)
        own = {key.removeprefix(prefix): parts.pop(key) for key in list(parts) if key.startswith(prefix)}
        sizes, n = piece["sizes"], math.prod(piece["sizes"])
        if record["scheme"] is None:
            x = take(own, "data", placement.get("dtype", record["dtype"]), n, width)
        else:
            x = LAYOUTS[description["layout"]](own, description["schemes"][record["scheme"]], n, width)
        require(not own, f"unknown parts {sorted(own)}")
        if piece.get("transposed", False):
            x = x.reshape(*sizes[:-1], width, sizes[-1]).swapaxes(-1, -2).reshape(n, width)
        matrices.append(x)
        numbers.append(piece.get("first", 0) + piece.get("strides", [1]) @ np.indices(sizes).reshape(len(sizes), n))
    rows = np.concatenate(numbers)
    require(sorted(rows) == list(range(math.prod(shape) // width)), "the pieces must hold every row once")
    x = np.concatenate(matrices)[np.argsort(rows)]
    if "column_order" in placement:
        x = x.reshape(len(x), *placement["column_order"][::-1], -1).swapaxes(1, 2)
    x = {"same": lambda: x, "plus-one": lambda: x - 1, "negative-exp": lambda: np.log(-x)}[
        placement.get("values", "same")
    ]()
    if placement.get("transposed", False):
        return x.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
    return x.reshape(shape)


def dequantize(record: Json, parts: Parts, description: Json) -> np.ndarray:
    """Do steps 1 to 5."""
    shape, view = record["shape"], record["view"]
    require(view in ("rows-first", "columns-last", "transposed"), f"unknown view {view}")
    if "placement" in record:
        return unplace(record, parts, description)
    if view == "transposed":
        shape = [*shape[:-2], shape[-1], shape[-2]]
    cut = 1 if view == "rows-first" else -1
    n, k = math.prod(shape[:cut]), math.prod(shape[cut:])
    matrix, scheme = LAYOUTS[description["layout"]], description["schemes"][record["scheme"]]
    if "split" in record:
        layers = list(split_layers(record, parts))
        x = np.concatenate([matrix(layer, scheme, n // len(layers), k) for layer in layers])
        require(not any(layers), "unknown parts of an expert")
    else:
        x = matrix(parts, scheme, n, k)
    if rank := record.get("rank", 0):
        x += take(parts, "up", "BF16", n, rank) @ take(parts, "down", "BF16", rank, k)
    if widest := record.get("hadamard", 0):
        rotate(x, widest)
    if record.get("column_scale", False):
        x *= take(parts, "column_scale", "BF16", k)
    x = x.reshape(shape)
    return x.swapaxes(-1, -2) if view == "transposed" else x


def unfold(x: np.ndarray, fold: Json, folds: dict[str, str], transposed: bool) -> np.ndarray:
    """Do step 6."""
    check_keys(fold, {"rows", "columns", "offset"})
    rows, columns = (
        np.frombuffer(base64.b64decode(folds[fold[key]]), "<f4") if key in fold else np.ones(1, np.float32)
        for key in ("rows", "columns")
    )
    offset, columns = np.float32(fold.get("offset", 0)), columns[:, None] if transposed else columns
    return (x + offset) / rows.reshape(-1, *[1] * (x.ndim - 1)) * columns - offset


def decode_record(record: Json, stored: dict[str, Tensor], description: Json) -> np.ndarray:
    """Return one source tensor. The wanted dtype of step 7 is float32."""
    parts = {key: tensor for key, _, tensor in located_parts(record, stored)}
    if not (kept := record["scheme"] is None):
        x = dequantize(record, parts, description)
    elif "placement" in record:
        x = unplace(record, parts, description)
    else:
        x = take(parts, "data", record["dtype"], *record["shape"])
    require(not parts, f"unknown parts {sorted(parts)}")
    if "fold" in record:
        x = unfold(x, record["fold"], description["folds"], record.get("view") == "transposed")
    elif kept:
        return x  # The source's own bytes: a mask keeps its infinities.
    return np.clip(x, np.finfo(np.float32).min, np.finfo(np.float32).max)


def read_description(file: Path, stored: dict[str, Tensor], metadata: dict[str, str]) -> Json:
    """Return a weights file's description, after the checks that need no other shard. Adds its adapter's parts."""
    require(metadata.get("qconvert.checksum") == metadata_checksum(metadata), "wrong metadata checksum")
    description = json.loads(metadata["qconvert"])
    require(description["format_version"] in (1, 2, 3, 4), "unknown format version")
    require(description["layout"] in LAYOUTS, "unknown layout")
    for scheme in description["schemes"].values():
        check_scheme(scheme)
    for record in description["tensors"].values():
        check_keys(record, KEPT_KEYS if record["scheme"] is None else QUANTIZED_KEYS)
    parts = [part for record in description["tensors"].values() for part in record["parts"].values()]
    if "adapter" in description:
        pairs, marks = read_safetensors(file.parent / description["adapter"])
        require(marks == {"format": "pt", "qconvert.adapter": description["id"]}, "wrong conversion id of the adapter")
        stored |= {part["name"]: pairs[part["name"]] for part in parts if part["name"] in pairs}
    require({part["name"] for part in parts} == stored.keys(), "each tensor must be a part of one record")
    ranges: dict[str, list[tuple[int, int]]] = {name: [] for name in stored}
    for record in description["tensors"].values():
        for key, begin, tensor in located_parts(record, stored):
            part = record["parts"][key]
            require(checksum(tensor.data) == part["checksum"], f"wrong checksum of {part['name']}")
            ranges[part["name"]].append((begin, begin + len(tensor.data)))
    for name, found in ranges.items():
        begins, ends = zip(*sorted(found), strict=True)
        require((0, *ends) == (*begins, len(stored[name].data)), "each row must be in a part of one record")
    return description


def decode_files(path: Path) -> dict[str, np.ndarray]:
    """Check that the weights files make one whole conversion, and decode them."""
    files, folder = {}, path.is_dir()
    for file in path.rglob("*.safetensors") if folder else [path]:
        stored, metadata = read_weights(file)
        if "qconvert" in metadata:  # Any other is a side file, or is missed below as a shard.
            files[file] = stored, read_description(file, stored, metadata)
    require(bool(files), f"{path} has no description")

    records = {name: record for _, description in files.values() for name, record in description["tensors"].items()}
    sums = [part["checksum"] for name in sorted(records) for _, part in sorted(records[name]["parts"].items())]
    tensors = {}
    for file, (stored, description) in files.items():
        shards = [path / shard for shard in description["shards"]] or [path]
        require(sorted(shards) == sorted(files), "the weights files are not those that shards names")
        require(description["id"] == checksum("".join(sums).encode()), "wrong conversion id")
        for name, record in description["tensors"].items():
            require(record["shard"] == shards.index(file), f"{name} is in the wrong shard")
            tensors[name] = decode_record(record, stored, description)
    return tensors


def decode(path: str | Path) -> dict[str, np.ndarray]:
    """Return every source tensor of a converted file or folder: floats as float32, others in their own dtype."""
    try:
        return decode_files(Path(path))
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path}: malformed header: {error!r}") from error
