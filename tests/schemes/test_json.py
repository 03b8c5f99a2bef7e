"""A scheme's JSON is validated strictly, and an error names the key."""

import pytest

from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import Scheme

INT4 = PRESETS["int4"].to_json()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shift": 1}, "unknown field `shift`"),
        ({"zero": 1}, r"Expected `bool`.*\.zero"),
        ({"block": [1, 2, 3]}, r"length 2.*\.block"),
        ({"block": [True, 64]}, r"Expected `int`.*\.block"),
        ({"block": [1, 64.0]}, r"Expected `int`.*\.block"),
        ({"scale": "F64"}, "scales are stored as one of"),
        ({"scale": PRESETS["fp8"].to_json() | {"extra": 1}}, r"unknown field `extra`.*\.scale"),
        ({"grid": {"bits": 4, "signed": False}}, "missing required field `kind`"),
        ({"grid": {"kind": "lattice"}}, "lattice"),
        ({"grid": INT4["grid"] | {"exponent": 2}}, r"unknown field `exponent`.*\.grid"),
        ({"grid": INT4["grid"] | {"bits": 9}}, "2 to 8 bits"),
        ({"grid": {"kind": "table", "values": [-1, 0, True]}}, "are numbers"),
    ],
)
def test_an_invalid_scheme_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Scheme.from_json(INT4 | change)


@pytest.mark.parametrize("key", INT4)
def test_every_key_is_required(key):
    with pytest.raises(ValueError, match=f"missing required field `{key}`"):
        Scheme.from_json({name: value for name, value in INT4.items() if name != key})
