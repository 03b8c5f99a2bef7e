"""Rotary position embeddings: transformers' parameters as llama.cpp's keys and tensors, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from qconvert.fields import Json
from qconvert.models.gguf.settings import Settings, Unsupported

DIVISORS = "rope_freqs.weight"
_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
CONSTANTS = (DIVISORS, *_FACTORS.values())

ORIGINAL_CONTEXT = "original_max_position_embeddings"
ORIGINAL_CONTEXT_KEY = "rope.scaling.original_context_length"
ATTENTION_FACTOR_KEY = "rope.scaling.attn_factor"
LOG_MULTIPLIER_KEY = "rope.scaling.yarn_log_multiplier"
BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
"""YaRN's defaults, which llama.cpp uses for most architectures whatever the file says."""


@dataclass(frozen=True)
class StoredRope:
    keys: Json
    constants: dict[str, tuple[float, ...]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def parameters_of(config: Settings, nested: Json | None = None) -> Settings:
    """The rope parameters in transformers 5's spelling. `nested` replaces the config's `rope_parameters`."""
    given = config.section("rope_scaling") or config.section("rope_parameters") if nested is None else nested
    values = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values[ORIGINAL_CONTEXT] = config.get("max_position_embeddings")
    values |= {key: value for key, value in given.items() if value is not None}
    values[ORIGINAL_CONTEXT] = config.get(ORIGINAL_CONTEXT, values[ORIGINAL_CONTEXT])
    kind = str(values.get("rope_type") or values.get("type") or "default")
    return Settings(values | {"rope_type": {"mrope": "default", "su": "longrope"}.get(kind, kind)})


def store(rope: Settings, dimensions: int, context: int) -> StoredRope:
    """`dimensions` is the number of rotated values in a head."""
    if dimensions % 2 or not dimensions:
        raise Unsupported(f"its rope rotates {dimensions} values of each head, which is not a number of pairs")
    keys: Json = {"rope.freq_base": rope.number("rope_theta"), "rope.dimension_count": dimensions}
    match rope.get("rope_type"):
        case "linear":
            return StoredRope(keys | {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")})
        case "dynamic":
            return StoredRope(keys, notes=(f"llama.cpp lacks the dynamic rope scaling for over {context} tokens.",))
        case "yarn":
            note = (
                "llama.cpp rounds the limits of YaRN's ramp, which this model does not, so its results differ a little."
            )
            return StoredRope(keys | _yarn_keys(rope, context), notes=() if rope.get("truncate", True) else (note,))
        case "llama3":
            return StoredRope(keys, {DIVISORS: _llama3_divisors(rope, dimensions)})
        case "longrope":
            original = rope.count(ORIGINAL_CONTEXT, least=2)
            factor = rope.number(
                "attention_factor", _longrope_scale(rope.number("factor", context / original), original)
            )
            keys |= {"rope.scaling.type": "longrope", ORIGINAL_CONTEXT_KEY: original, ATTENTION_FACTOR_KEY: factor}
            note = (
                f"llama.cpp uses LongRoPE's long factors whenever its context size (-c) exceeds {original}, "
                "and transformers only when the text does."
            )
            return StoredRope(
                keys, {name: rope.numbers(key, dimensions // 2) for key, name in _FACTORS.items()}, (note,)
            )
    return StoredRope(keys)


def store_as_divisors(rope: Settings, stored: StoredRope) -> StoredRope:
    """LongRoPE with one set of factors only divides the frequencies, which is what `rope_freqs.weight` does."""
    if rope.get("rope_type") != "longrope" or stored.keys[ATTENTION_FACTOR_KEY] != 1:
        return stored
    long, short = stored.constants.values()
    keys = {key: value for key, value in stored.keys.items() if not key.startswith("rope.scaling.")}
    return StoredRope(keys, {DIVISORS: long}) if long == short else stored


def recover(file: Settings, dimensions: int) -> Json:
    """The config's `rope_theta` and `rope_scaling`, the spelling that every release of transformers reads.

    `file` has the keys without the architecture's name, and the constants.
    """
    theta, context = file.number("rope.freq_base", 10000.0), file.count("context_length")
    original = file.count(ORIGINAL_CONTEXT_KEY, 0, least=0) or context
    file.require("rope.scaling.type", "none", "linear", "yarn", "longrope")
    kind = file.get("rope.scaling.type", "linear")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in file else "rope.scale_linear"
    factor = file.number(factor_key) if file.get(factor_key) and kind != "none" else 1.0
    attention = file.number(ATTENTION_FACTOR_KEY, 1.0)
    found: list[Json] = []
    if DIVISORS in file:
        found.append(_recover_divisors(file.numbers(DIVISORS, dimensions // 2), theta, context))
    if any(name in file for name in _FACTORS.values()):
        factors = {key: list(file.numbers(name, dimensions // 2)) for key, name in _FACTORS.items()}
        found.append({"rope_type": "longrope", ORIGINAL_CONTEXT: original, "attention_factor": attention} | factors)
    if kind == "yarn":
        found.append({"rope_type": "yarn", "factor": factor, ORIGINAL_CONTEXT: original})
        if attention != 1:
            found[-1]["attention_factor"] = attention * yarn_scale(factor)
    elif factor != 1:
        found.append({"rope_type": "linear", "factor": factor})
    if len(found) > 1:
        raise Unsupported("it combines two kinds of rope scaling, which transformers cannot do")
    return {"rope_theta": theta, "rope_scaling": found[0] if found else None}


def yarn_scale(factor: float, multiplier: float = 1.0) -> float:
    """What YaRN multiplies the rotated queries and keys by."""
    return 1 + 0.1 * multiplier * math.log(factor) if factor > 1 else 1.0


def _yarn_keys(rope: Settings, context: int) -> Json:
    original = rope.count(ORIGINAL_CONTEXT)
    factor = rope.number("factor", context / original)
    if factor < 1:
        raise rope.unsupported("factor", "YaRN needs at least 1")
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, ORIGINAL_CONTEXT_KEY: original}
    scale = yarn_scale(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = yarn_scale(factor, rope.number("mscale")) / yarn_scale(factor, rope.number("mscale_all_dim"))
    # llama.cpp applies the usual scale by itself, and multiplies it by this key.
    correction = rope.number("attention_factor", scale) / yarn_scale(factor)
    return keys if math.isclose(correction, 1, rel_tol=1e-6) else keys | {ATTENTION_FACTOR_KEY: correction}


def _longrope_scale(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0


def _turns_per_token(theta: float, pairs: int) -> list[float]:
    return [theta ** (-pair / pairs) / math.tau for pair in range(pairs)]


def _llama3_divisors(rope: Settings, dimensions: int) -> tuple[float, ...]:
    """Llama 3 slows the pairs that turn few times in the original context, and blends those that turn a few more."""
    factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = [
        rate * rope.count(ORIGINAL_CONTEXT) for rate in _turns_per_token(rope.number("rope_theta"), dimensions // 2)
    ]
    kept = [0.0 if count <= low else 1.0 if count >= high else (count - low) / (high - low) for count in turns]
    return tuple(1 / (share + (1 - share) / factor) for share in kept)


def _recover_divisors(divisors: Sequence[float], theta: float, context: int) -> Json:
    """Llama 3's parameters if they give these divisors. Otherwise LongRoPE's, which can express any."""
    factor, rates = divisors[-1], _turns_per_token(theta, len(divisors))
    blended = [
        (rate, (1 / divisor - 1 / factor) / (1 - 1 / factor))
        for rate, divisor in zip(rates, divisors, strict=True)
        if 1.0001 < divisor < factor / 1.0001
    ]
    guesses = [(8192, 4.0)]
    if len(blended) > 1 and blended[0][0] > blended[-1][0] and blended[0][1] > blended[-1][1]:
        # The share is linear in the rate. Only the ratios of the three parameters matter, so the low one is 1.
        (fast, most), (slow, least) = blended[0], blended[-1]
        width = (fast - slow) / (most - least)
        start = slow - least * width
        if 2**-30 < start <= 1 and width < 1:
            guesses.append((round(1 / start), round(1 + width / start, 3)))
    for original, high in guesses:
        scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": high}
        scaling[ORIGINAL_CONTEXT] = original
        computed = _llama3_divisors(Settings(scaling | {"rope_theta": theta}), 2 * len(divisors))
        if all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(computed, divisors, strict=True)):
            return scaling
    scaling = {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0, ORIGINAL_CONTEXT: context}
    return scaling | {key: list(divisors) for key in _FACTORS}
