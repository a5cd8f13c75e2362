"""The switch's file: values as typed, and a typed error for all else."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.proxy.catalogue import read_catalogue

FUZZ = settings(max_examples=4 * settings().max_examples)
SAMPLE = """\
default_model: b
models:
  a: &a {model: org/a, revision: 0123456, hf_overrides: {x: [1, 2.5]}, enable-lora: true}
  b:
    <<: *a
    model: "org/b"
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)

    def read(text, suffix="yaml"):
        file = tmp_path / f"models.{suffix}"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_catalogue(file)

    return read


@pytest.mark.parametrize(
    "typed",
    ["0123456", "1.10", "1234e56", "0x1F", "1_000", "1:30", "2024-01-02", "+1", ".inf", "="],
)
def test_a_value_is_the_text_as_typed(read, typed):
    catalogue = read(
        f"default_model: {typed}\nmodels:\n {typed}:\n  model: {typed}\n  revision: {typed}"
    )
    assert catalogue.models == {typed: [typed, "--revision", typed]} and catalogue.default == typed


def test_a_json_number_is_the_text_as_typed(read):
    catalogue = read('{"models": {"a": {"model": "m", "revision": 1.10}}}', "json")
    assert catalogue.models["a"] == ["m", "--revision", "1.10"]


def test_values_within_a_mapping_keep_their_types(read):
    inner = "{a: 010, b: 1e-5, c: 1_000, d: 2024-01-02, e: '7', f: [yes, ~, -.5, 0.50], 1.10: 0x10}"
    _, _, word = read(f"models: {{a: {{model: m, hf_overrides: {inner}}}}}").models["a"]
    expected = dict(a="010", b=1e-5, c=1000, d="2024-01-02", e="7", f=[True, None, "-.5", 0.5])
    assert json.loads(word) == expected | {"1.10": 16}


def test_lists_take_the_form_that_their_flag_reads(read):
    catalogue = read("models: {a: {model: m, lora_modules: [], allowed_origins: ['*', b]}}")
    assert catalogue.models["a"] == ["m", "--allowed-origins", '["*", "b"]']


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_way_a_file_is_saved_changes_nothing(read, encoding, newline):
    flags = ["--revision", "0123456", "--hf-overrides", '{"x": [1, 2.5]}', "--enable-lora"]
    as_yaml = read(SAMPLE.replace("\n", newline).encode(encoding))
    assert as_yaml.models == {"a": ["org/a", *flags], "b": ["org/b", *flags]}
    text = json.dumps({"models": {"é": {"model": "m"}}}, indent="\t", ensure_ascii=False)
    assert read(text.replace("\n", newline).encode(encoding), "json").models == {"é": ["m"]}


BOMB = "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9 if n else 1}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("suffix", "text", "named"),
    [
        ("json", '{"models": {"a": {"model": "x"}, "a": {"model": "y"}}}', "a is given twice"),
        ("json", '{"models": {"a": {"model": "x", "b": {"c": 1, "c": 2}}}}', "c is given twice"),
        ("json", '{"models": {"a": {"model": "x", "a-b": 1, "a_b": 2}}}', "a_b is given twice"),
        ("json", '{"models": {"a": {"model": "\\ud800"}}}', "not valid text"),
        ("json", "[" * 10**5, "nested"),
        ("yaml", "[" * 1000, "nested"),
        ("yaml", "models: &m {a: *m}", "nested"),
        ("yaml", BOMB, "aliases"),
        ("yaml", "models: {a: {model: !!binary eA==}}", "binary"),
        ("yaml", "models: {a: {model: x, api-key=k: true}}", "flag's name"),
        ("yaml", "models: {a: {model: x, lora_modules: [b=c, --port]}}", "taken for a flag"),
        ("yaml", "{models: {a: {model: x}, no: {model: y}}, default_model: no}", "quotes"),
    ],
    ids=lambda value: value[:24],
)
def test_an_ambiguous_or_endless_file_is_refused(read, suffix, text, named):
    with pytest.raises(ConfigError, match=named):
        read(text, suffix)


WORDS = st.from_regex(r"[0-9a-z][0-9a-fx._:+]{0,8}[0-9]", fullmatch=True)
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
TREES = st.recursive(
    LEAVES | st.text(max_size=5).map("t{}".format),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=8,
)
PIECES = st.sampled_from(
    [
        *"{}[]:,-?&*!|>'\"#%@\\\n\t\0 ",
        *(
            "<<: ",
            "*a",
            "&a ",
            "!!int ",
            "!!bool ",
            "!!set ",
            "!!map ",
            "!!merge ",
            "---\n",
            "null",
        ),
        *(
            "\\UFFFFFFFF",
            "\\ud800",
            "\ufeff",
            "0x",
            "1e999",
            "9" * 5000,
            "model",
            "format_version: ",
        ),
    ]
)


@FUZZ
@given(alias=WORDS, revision=WORDS, tree=TREES)
def test_yaml_and_json_give_back_what_was_written(read, alias, revision, tree):
    model = {"model": "org/m", "hf_overrides": {"x": tree}, "revision": "REVISION"}
    for suffix, dump in (("yaml", yaml.safe_dump), ("json", json.dumps)):
        text = dump({"models": {alias: model}}, sort_keys=False).replace("REVISION", revision)
        *start, overrides, flag, typed = read(text, suffix).models[alias]
        assert [*start, flag, typed] == ["org/m", "--hf-overrides", "--revision", revision]
        assert json.loads(overrides) == {"x": tree}


@st.composite
def damaged_files(draw):
    suffix = draw(st.sampled_from(["yaml", "json"]))
    top = yaml.safe_load(SAMPLE)
    if draw(st.booleans()):
        holder = draw(st.sampled_from([top, top["models"], top["models"]["a"]]))
        holder[draw(st.sampled_from([*holder, "format_version", "chat_template"]))] = draw(TREES)
    data = (json.dumps(top) if suffix == "json" or draw(st.booleans()) else SAMPLE).encode()
    for piece in draw(st.lists(PIECES.map(str.encode) | st.binary(max_size=2), max_size=3)):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + piece + data[at + draw(st.integers(0, 3)) :]
    return data, suffix


@FUZZ
@given(file=damaged_files())
def test_any_file_gives_arguments_or_an_error_that_names_it(read, file):
    try:
        catalogue = read(*file)
    except ConfigError as error:
        assert f"models.{file[1]}: " in str(error)
        return
    assert catalogue.default in catalogue.models
    for model, *flags in catalogue.models.values():
        assert model and not model.startswith("--")
        assert all(type(word) is str and b"\0" not in word.encode() for word in (model, *flags))
