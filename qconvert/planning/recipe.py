"""The recipe: every option that affects the output, from flags and from a TOML file."""

from __future__ import annotations

import math
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import tomli_w

from qconvert.checkpoint.entry import ROUNDINGS
from qconvert.containers.files import read_text
from qconvert.errors import QConvertError, suggest
from qconvert.fields import Json, get_field
from qconvert.methods import METHODS
from qconvert.models.roles import ModelInfo
from qconvert.schemes.gguf import is_gguf_name
from qconvert.schemes.grids import TableGrid
from qconvert.schemes.presets import PRESETS, parse_scheme, with_block
from qconvert.schemes.scheme import ACTIVATIONS, Scheme
from qconvert.schemes.spellings import respell
from qconvert.targets import TARGETS
from qconvert.targets.runtimes import RUNTIMES, check_runtime_options

KV_CACHE_FORMATS = ("fp8",)
KEEP = "keep"
"""The value of `--embeddings` that leaves them unquantized."""
AUTO = "auto"
"""The value of `--embeddings` that lets a budget choose their schemes."""
_BUDGETS = ("target_bits", "target_size", "max_kl")
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def check_option(name: str, value: object, kind: type, low: float | None = None, among: Collection[str] = ()) -> None:
    if value is None:
        return
    type_names = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise QConvertError(f"The option '{name}' takes {type_names[kind]}, not {value!r}.")
    if low is not None and isinstance(value, int | float) and not low <= value < 2**31:
        raise QConvertError(f"The option '{name}' must be at least {low} (and below 2^31), not {value}.")
    if among and value not in among:
        raise QConvertError(f"There is no {name} '{value}'. Choose from: {', '.join(among)}.")


def _lower_case(options: object, *names: str) -> None:
    """Accept these fields of a frozen dataclass in any letter case."""
    for name in names:
        if isinstance(value := getattr(options, name), str):
            object.__setattr__(options, name, value.strip().lower())


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as `6GB` or `1.5 GiB`."""
    match = re.fullmatch(r"(\d{1,15}\.?\d*) ?([kmgt]i?)?b?", str(size).strip().lower())
    if not match or float(match[1]) <= 0:
        raise QConvertError(f"'{size}' is not a size. Write it like 6GB, 750MB or 1.5GiB.")
    return int(float(match[1]) * _UNITS[match[2] or ""])


@dataclass(frozen=True)
class TensorSettings:
    """The options that can be set per tensor. None means unset."""

    scheme: str | None = None
    group_size: int | None = None
    method: str | None = None
    balance: bool | None = None
    hadamard: bool | None = None
    rank: int | None = None
    rounding: str | None = None
    activations: str | None = None

    def __post_init__(self) -> None:
        _lower_case(self, "method", "rounding", "activations")
        check_option("scheme", self.scheme, str)
        check_option("group_size", self.group_size, int, low=1)
        check_option("method", self.method, str, among=METHODS)
        check_option("balance", self.balance, bool)
        check_option("hadamard", self.hadamard, bool)
        check_option("rank", self.rank, int, low=0)
        check_option("rounding", self.rounding, str, among=ROUNDINGS)
        check_option("activations", self.activations, str, among=(*ACTIVATIONS, "none"))

    def to_json(self) -> Json:
        return {key: value for key, value in vars(self).items() if value is not None}

    def overridden_by(self, other: TensorSettings) -> TensorSettings:
        return replace(self, **other.to_json())


_SETTINGS = tuple(option.name for option in fields(TensorSettings))


@dataclass(frozen=True)
class Override:
    match: tuple[str, ...]
    settings: TensorSettings


@dataclass(frozen=True)
class CalibrationConfig:
    """The number and length of calibration sequences, and how they are used. A recipe never holds the text."""

    windows: int = 128
    length: int = 512
    sampled: float | None = None
    """With a dataset, the fraction of sequences that the model generates itself. None means half, if it can."""
    drift: float = 0.5

    def __post_init__(self) -> None:
        check_option("calibration windows", self.windows, int, low=1)
        check_option("calibration length", self.length, int, low=16)
        for name, fraction in (("sampled", self.sampled), ("drift", self.drift)):
            check_option(name, fraction, float, low=0)
            if fraction is not None and fraction > 1:
                raise QConvertError(f"The option '{name}' must be between 0 and 1, not {fraction}.")

    def to_json(self) -> Json:
        return {key: value for key, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Recipe:
    settings: TensorSettings = TensorSettings()
    layout: str = "native"
    skip: tuple[str, ...] = ()
    overrides: tuple[Override, ...] = ()
    """Later ones win."""
    seed: int = 0
    target_bits: float | None = None
    target_size: int | None = None
    tables: Mapping[str, Json] = field(default_factory=dict)
    """User-defined lookup-table schemes, by name."""
    calibration: CalibrationConfig | None = None
    runtime: str | None = None
    tensor_parallel: int = 1
    layout_given: bool = field(default=False, compare=False)
    """Whether the user chose the layout. If not, the runtime does."""
    kv_cache: str | None = None
    embeddings: str | None = None
    """The scheme of the token embedding and the output head, or KEEP or AUTO. None is the default."""
    max_kl: float | None = None

    def __post_init__(self) -> None:
        _lower_case(self, "layout", "runtime", "kv_cache")
        check_option("layout", self.layout, str, among=TARGETS)
        check_option("embeddings", self.embeddings, str)
        check_option("runtime", self.runtime, str, among=RUNTIMES)
        check_option("tensor_parallel", self.tensor_parallel, int, low=1)
        if not self.layout_given and any(_names_gguf_type(s, self.tables) for s in self._all_settings):
            object.__setattr__(self, "layout", "gguf")
        elif self.runtime and not self.layout_given and self.layout not in RUNTIMES[self.runtime].layouts:
            object.__setattr__(self, "layout", RUNTIMES[self.runtime].layouts[0])
        self._respell_schemes()
        check_option("kv_cache", self.kv_cache, str, among=KV_CACHE_FORMATS)
        check_option("seed", self.seed, int, low=0)
        check_option("target_bits", self.target_bits, float, low=1)
        check_option("max_kl", self.max_kl, float)
        if self.max_kl is not None and not 0 < self.max_kl < math.inf:
            raise QConvertError(f"--max-kl takes a positive number of nats per token, such as 0.02, not {self.max_kl}.")
        if len(given := [f"--{key.replace('_', '-')}" for key in _BUDGETS if getattr(self, key) is not None]) > 1:
            raise QConvertError(f"Give {given[0]} or {given[1]}, not both.")
        if self.has_budget and (self.settings.scheme or self.settings.group_size):
            raise QConvertError("A budget picks schemes and group sizes itself. Drop yours, or pin tensors with --set.")
        if self.has_budget and not TARGETS[self.layout].budget_schemes:
            loaded = RUNTIMES[self.runtime].layouts if self.runtime else TARGETS
            layouts = " or ".join(name for name in loaded if TARGETS[name].budget_schemes)
            remedy = f"Use --layout {layouts}" if layouts else "Use --set to mix schemes"
            raise QConvertError(f"A budget is not supported with --layout {self.layout}. {remedy}.")
        custom = self.custom_schemes()
        for settings in self._all_settings:
            if settings.scheme is not None and self.layout != "gguf" and not _names_gguf_type(settings, custom):
                scheme = parse_scheme(settings.scheme, None, custom)
                if settings.group_size and (":" in settings.scheme or not scheme.grouped):
                    raise QConvertError(
                        f"A group size does not apply to {settings.scheme}, which already sets its block. "
                        "Choose a grouped scheme, such as nf4, int4 or int8."
                    )

    def _respell_schemes(self) -> None:
        """Give each scheme the one name by which layouts know it."""
        overrides = tuple(replace(o, settings=self._respelled(o.settings)) for o in self.overrides)
        object.__setattr__(self, "overrides", overrides)
        object.__setattr__(self, "settings", self._respelled(self.settings))
        object.__setattr__(self, "embeddings", self._respelled(TensorSettings(self.embeddings)).scheme)

    def _respelled(self, settings: TensorSettings) -> TensorSettings:
        name = (settings.scheme or "").strip().lower()
        if name in self.tables or name in (KEEP, AUTO):
            return replace(settings, scheme=name)
        _refuse_other_option(name)
        scheme, activations = respell(name, settings.activations)
        if not name or self.layout == "gguf" or is_gguf_name(name):
            return settings
        return replace(settings, scheme=scheme, activations=activations)

    @property
    def _all_settings(self) -> list[TensorSettings]:
        embeddings = [TensorSettings(self.embeddings)] if self.embeddings_scheme else []
        return [self.settings, *embeddings, *(override.settings for override in self.overrides)]

    @property
    def has_budget(self) -> bool:
        return any(getattr(self, key) is not None for key in _BUDGETS)

    @property
    def embeddings_scheme(self) -> str | None:
        return None if self.embeddings in (KEEP, AUTO) else self.embeddings

    @property
    def mixes_embeddings(self) -> bool:
        """Whether a budget chooses the schemes of the token embedding and the output head."""
        by_default = self.max_kl is not None or TARGETS[self.layout].quantizes_embeddings
        return self.has_budget and (self.embeddings == AUTO if self.embeddings else by_default)

    def for_model(self, model: ModelInfo | None) -> Recipe:
        """The recipe with the layout that its runtime prefers for this model, or for a pipeline if that is None."""
        if not self.runtime or self.layout_given:
            return self
        if self.layout == "gguf" or self._needs_native:
            return replace(self, layout_given=True)
        runtime = RUNTIMES[self.runtime]
        return replace(self, layout=runtime.default_layout(model) if model else runtime.layouts[0], layout_given=True)

    @property
    def _needs_native(self) -> bool:
        """Whether the layout is native by default, and the runtime's preferred one cannot store what is requested."""
        assert self.runtime
        target, custom = TARGETS[RUNTIMES[self.runtime].layouts[0]], self.custom_schemes()
        settings = self._all_settings
        schemes = (parse_scheme(target.aliases.get(s.scheme, s.scheme), None, custom) for s in settings if s.scheme)
        special = self.has_budget or any(s.hadamard or s.activations == "fp8" for s in settings)
        return self.layout == "native" and (special or any(map(target.check_scheme, schemes)))

    def with_calibration(self, given: bool, windows: int | None, length: int | None) -> Recipe:
        """Apply the calibration flags. `given` is whether a dataset was passed. If not, the model can generate one."""
        methods = {settings.method for settings in self._all_settings}
        sizes: Json = {key: value for key, value in (("windows", windows), ("length", length)) if value is not None}
        if (
            given
            or self.calibration
            or self.kv_cache
            or any(METHODS[name].calibration == "required" for name in methods if name)
        ):
            return replace(self, calibration=replace(self.calibration or CalibrationConfig(), **sizes))
        if sizes:
            raise QConvertError(f"--calibration-{next(iter(sizes))} needs --calibration, or --method awq or gptq.")
        return self

    def check_runtime(self) -> None:
        """Call it once the flags are applied, since a recipe file may leave the runtime and the layout to them."""
        check_runtime_options(self.layout, self.runtime, self.tensor_parallel)
        if self.embeddings == AUTO and not self.has_budget:
            raise QConvertError("--embeddings auto needs --target-size, --target-bits or --max-kl. Or name a scheme.")
        if not self.kv_cache:
            return
        servers = [name for name, runtime in RUNTIMES.items() if runtime.quantizes_kv_cache]
        if self.runtime and self.runtime not in servers:
            title, remedy = RUNTIMES[self.runtime].title, f"Use --runtime {' or '.join(servers)}, or drop it"
            raise QConvertError(f"{title} does not keep its KV cache in FP8, so --kv-cache gains nothing. {remedy}.")
        if not TARGETS[self.layout].stores_kv_scales:
            layouts = " or ".join(name for name, target in TARGETS.items() if target.stores_kv_scales)
            raise QConvertError(f"--layout {self.layout} cannot hold the scales of --kv-cache. Use --layout {layouts}.")

    def custom_schemes(self) -> dict[str, Scheme]:
        return {name: _table_scheme(name, table) for name, table in self.tables.items()}

    def with_flags(
        self, settings: TensorSettings, skip: str | Iterable[str], assignments: str | Iterable[str] | Mapping[str, str],
        **options: Any,
    ) -> Recipe:  # fmt: skip
        """This recipe with a command's flags applied. A flag that is not None overrides the recipe."""
        if isinstance(assignments, Mapping):
            pairs = list(assignments.items())
        else:
            pairs = [_parse_assignment(text) for text in _strings("set", assignments)]
        overrides = tuple(Override(_strings("set", glob), TensorSettings(scheme)) for glob, scheme in pairs)
        options = {key: value for key, value in options.items() if value is not None}
        if "layout" in options:
            options["layout_given"] = True
        elif (settings.scheme or options.get("runtime", self.runtime) != self.runtime) and not self.layout_given:
            options["layout"] = "native"
        if "target_size" in options:
            options["target_size"] = parse_size(options["target_size"])
        # A flag clears conflicting options: a budget excludes a scheme, and a scheme resets the group size.
        current, budget = self.settings, options.keys() & set(_BUDGETS)
        if budget or settings.scheme:
            current = replace(current, scheme=None, group_size=None)
        if budget or settings.scheme or settings.group_size:
            options = dict.fromkeys(_BUDGETS) | options
        return replace(
            self,
            settings=current.overridden_by(settings),
            skip=self.skip + _strings("skip", skip),
            overrides=self.overrides + overrides,
            **options,
        )

    def to_json(self) -> Json:
        optional = {
            "runtime": self.runtime,
            "tensor_parallel": self.tensor_parallel > 1 and self.tensor_parallel,
            "kv_cache": self.kv_cache,
            "embeddings": self.embeddings,
            "seed": self.seed,
            "target_bits": self.target_bits,
            "target_size": self.target_size,
            "max_kl": self.max_kl,
            "skip": list(self.skip),
            "calibration": self.calibration and self.calibration.to_json(),
            "tables": dict(self.tables),
            "override": [{"match": list(o.match), **o.settings.to_json()} for o in self.overrides],
        }
        return {**self.settings.to_json(), "layout": self.layout, **{k: v for k, v in optional.items() if v}}

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_json())

    @classmethod
    def read(cls, file: Path) -> Recipe:
        try:
            text = read_text(file)
            return cls._from_json(tomllib.loads(text))
        except (ValueError, RecursionError) as error:
            raise QConvertError(f"The recipe {file} cannot be used: {error}.") from None
        except QConvertError as error:
            raise QConvertError(f"The recipe {file} cannot be used. {error}") from None

    @classmethod
    def _from_json(cls, document: Json) -> Recipe:
        scalar_keys = (
            "layout",
            "runtime",
            "tensor_parallel",
            "kv_cache",
            "embeddings",
            "seed",
            "target_bits",
            "max_kl",
        )
        overrides = tuple(
            Override(_strings("match", entry.get("match")), _parse_settings(entry, "match"))
            for entry in get_field(document, "override", list[Json], [])
        )
        return cls(
            _parse_settings(document, *scalar_keys, "target_size", "skip", "override", "tables", "calibration"),
            skip=_strings("skip", document.get("skip", ())),
            overrides=overrides,
            layout_given="layout" in document,
            target_size=parse_size(document["target_size"]) if "target_size" in document else None,
            tables=get_field(document, "tables", Json, {}),
            calibration=_parse_calibration(get_field(document, "calibration", Json))
            if "calibration" in document
            else None,
            **{key: document[key] for key in scalar_keys if key in document},
        )


def _names_gguf_type(settings: TensorSettings, tables: Collection[str]) -> bool:
    return is_gguf_name(settings.scheme) and str(settings.scheme).strip().lower() not in tables


def _refuse_other_option(name: str) -> None:
    """Explain a method or a layout that was given as a scheme."""
    if name in METHODS and name in TARGETS:
        raise QConvertError(
            f"'{name}' is not a scheme. --method {name} is the algorithm, and --layout {name} is the file format that "
            f"{name.upper()} loaders read. Give either or both, and -s only for the number format, "
            f"such as {TARGETS[name].default_scheme}."
        )
    for flag, names in (("method", METHODS), ("layout", TARGETS), ("runtime", RUNTIMES)):
        if name in names:
            raise QConvertError(f"'{name}' is a {flag}, not a scheme. Use --{flag} {name}.")


def _reject_unknown_keys(document: Json, *known: str) -> None:
    for key in document:
        if key not in known:
            raise QConvertError(f"There is no option '{key}' here. {suggest(key, known)}")


def _parse_calibration(document: Json) -> CalibrationConfig:
    _reject_unknown_keys(document, *(option.name for option in fields(CalibrationConfig)))
    return CalibrationConfig(**document)


def _parse_settings(document: Json, *others: str) -> TensorSettings:
    _reject_unknown_keys(document, *_SETTINGS, *others)
    return TensorSettings(**{key: value for key, value in document.items() if key in _SETTINGS})


def _strings(option: str, value: object) -> tuple[str, ...]:
    strings = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(text, str) for text in strings):
        raise QConvertError(f"The option '{option}' takes a string or a list of strings.")
    return tuple(map(str, strings))


def _parse_assignment(text: str) -> tuple[str, str]:
    glob, _, scheme = text.rpartition("=")
    if not glob or not scheme:
        raise QConvertError(f"--set takes GLOB=SCHEME, such as '*.down_proj=int8-row', not '{text}'.")
    return glob, scheme


def _table_scheme(name: str, table: Json) -> Scheme:
    """A user-defined lookup table. Its block and scale format default to those of nf4."""
    try:
        reserved = name in PRESETS and not PRESETS[name].is_trellis  # a recipe may be older than those presets
        if reserved or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
            raise ValueError("its name must be new, and consist of lowercase letters, digits, '-' and '_'")
        grid = TableGrid(tuple(get_field(table, "values", list[Any])))
        _reject_unknown_keys(table, "values", "block", "scale")
        scheme = replace(PRESETS["nf4"], grid=grid)
        if "scale" in table:
            scheme = replace(scheme, scale=get_field(table, "scale", str).upper())
        return replace(with_block(scheme, str(table.get("block", 64))), name=name)
    except ValueError as error:
        raise QConvertError(f"The table '{name}' cannot be used: {error}.") from None
