from pathlib import Path

import pytest
import torch

import qconvert
from qconvert.planning.recipe import Recipe, parse_size

RECIPE = """
scheme = "int4"
rank = 2
skip = ["*.1.self_attn"]

[tables.ternary]
values = [-1, 0, 1]
block = "row"
scale = "F32"

[[override]]
match = "*.down_proj"
scheme = "ternary"
rank = 0

[[override]]
match = ["*.q_proj", "*.k_proj"]
hadamard = true
group_size = 32
"""


def recipe(text, **writing):
    (file := Path("recipe.toml")).write_text(text, **writing)
    return file


def schemes(report):
    return {t.name.split(".")[-2]: t.scheme for t in report.tensors if t.name.startswith("model.layers.0.")}


def test_options_overrides_and_a_custom_lookup_table(source_file):
    report = qconvert.quantize(source_file, recipe=recipe(RECIPE))
    assert (
        schemes(report).items()
        >= {
            "up_proj": "int4 +balance +rank2",
            "q_proj": "int4:32 +balance +hadamard +rank2",
            "down_proj": "ternary",
        }.items()
    )
    assert len(report.kept()["skipped on request"]) == 4
    assert len(qconvert.load_state_dict(report.path)["model.layers.0.mlp.down_proj.weight"][0].unique()) == 3
    assert qconvert.verify(report.path, source_file).ok


def test_flags_win_over_the_file(source_file):
    report = qconvert.quantize(
        source_file, recipe=recipe(RECIPE), scheme="fp4", rank=0, set="*.down_proj=fp8", dry_run=True
    )
    assert schemes(report).items() >= {"up_proj": "fp4 +balance", "down_proj": "fp8"}.items()


@pytest.mark.parametrize("text", ["target_bits = 3.7", "group_size = 32"])
def test_a_scheme_flag_clears_conflicting_recipe_options(text, source_file):
    report = qconvert.quantize(source_file, recipe=recipe(text), scheme="int8-row", dry_run=True)
    assert {tensor.scheme for tensor in report.quantized} == {"int8-row"}


def test_a_recipe_round_trips_through_toml():
    first = Recipe.read(recipe(RECIPE.replace("*.q_proj", 'é\\"\\\\😀')))
    assert Recipe.read(recipe(first.to_toml())) == first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_in_a_windows_encoding(encoding):
    assert Recipe.read(recipe(RECIPE, encoding=encoding, newline="\r\n")) == Recipe.read(recipe(RECIPE))


def test_writing_a_recipe_does_not_overwrite_a_file(source_file):
    with pytest.raises(qconvert.QConvertError, match="exists"):
        qconvert.quantize(source_file, dry_run=True, write_recipe=recipe(RECIPE))
    assert Path("recipe.toml").read_text() == RECIPE


def test_stochastic_rounding_follows_its_seed(source_file):
    def run(name, seed):
        output = qconvert.quantize(source_file, name, recipe=recipe(f'rounding = "stochastic"\nseed = {seed}')).path
        assert qconvert.verify(output, source_file).ok
        return qconvert.load_state_dict(output)["model.layers.0.mlp.up_proj.weight"]

    first = run("a", 1)
    assert torch.equal(first, run("b", 1))
    assert not torch.equal(first, run("c", 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scheme = ", "Invalid value"),
        ("shceme = 'nf4'", "no option 'shceme' here. Nearest: scheme"),
        ("rank = '3'", "takes an integer"),
        ("balance = 1", "takes true or false"),
        ("skip = [1]", "takes a string"),
        ("override = 3", "Expected `array`"),
        ("[[override]]\nrank = 1", "'match' takes a string"),
        ("[[override]]\nmatch = 'a'\nlayout = 'awq'", "no option 'layout'"),
        ("[tables.t]\nvalues = [1, 2, 3]", "needs zero"),
        ("[tables.t]\nvalues = [-1, 0, 1, 1.0001]", "differ by at least"),
        ("[tables.t]\nvalues = [-1, 0, nan]", "are numbers"),
        ("[tables.nf4]\nvalues = [-1, 0, 1]", "name must be new"),
    ],
)
def test_an_invalid_recipe(text, message):
    with pytest.raises(qconvert.QConvertError, match=f"recipe.toml .*{message}"):
        Recipe.read(recipe(text))


def test_sizes():
    assert [parse_size(s) for s in ("6GB", "1.5 GiB", "750mb", "2k", 12)] == [6e9, 1.5 * 2**30, 750e6, 2000, 12]
