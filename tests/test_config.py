import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplexrt import Config, load_config
from duplexrt.errors import ConfigError

CANONICAL_CONFIG = 'persona = "A kiosk."\nfacts = ["Tea is $2.", "We shut at 5pm."]\n[devices]\nthreads = 2\n'


def write_and_load_config(directory, content):
    path = directory / "kiosk.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(path)


def test_load_config_empty_file_gives_defaults(tmp_path):
    assert write_and_load_config(tmp_path, "") == Config()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CANONICAL_CONFIG,
        CANONICAL_CONFIG.replace("\n", "\r\n"),
        CANONICAL_CONFIG.replace("persona", "Persona").replace("[devices]", "[DEVICES]"),
        CANONICAL_CONFIG.replace("= 2", '= "2"'),
        CANONICAL_CONFIG.replace(
            '["Tea is $2.", "We shut at 5pm."]', '"""\n- Tea  is $2.\n\n  We shut at 5pm. \n"""'
        ),
    ],
)
def test_load_config_accepts_equivalent_spellings(tmp_path, content):
    config = write_and_load_config(tmp_path, content)
    assert (config.persona, config.devices.threads) == ("A kiosk.", 2)
    assert config.fact_list == ["Tea is $2.", "We shut at 5pm."]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('persnoa = "x"', "unknown key `persnoa`; did you mean `persona`"),
        ('[devices]\nmicrofone = "x"', "`devices.microfone`; did you mean `microphone`"),
        ('[devices]\ngreeting = "x"', "belongs at the top"),
        ('voice = "a"\nVoice = "b"', "set twice"),
        ("[devices]\nthreads = -1", "devices.threads"),
        ('models.bundle = "\\u0000"', "cannot resolve the path"),
        ('voice = "~no-such-user/x"', "cannot resolve the path '~no-such-user/x'"),
        ("persona = 3", "Expected `str`, got `int`"),
        ('persona = "x', "kiosk.toml"),
        (CANONICAL_CONFIG.encode("utf-16"), "UTF-8"),
        pytest.param("#" * 2_000_000, "at most", id="huge"),
    ],
)
def test_load_config_error_names_invalid_key(tmp_path, content, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        write_and_load_config(tmp_path, content)


def test_load_config_error_names_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.toml: No such file"):
        load_config(tmp_path / "absent.toml")


def test_load_config_resolves_paths_against_config_directory(tmp_path):
    (tmp_path / "llm").mkdir()
    config = write_and_load_config(
        tmp_path, '[models]\nbundle = "b"\nlanguage_model = "llm"\nrecogniser = "openai/whisper-tiny"'
    )
    assert config.models.bundle == str(tmp_path / "b")
    assert config.models.language_model == str(tmp_path / "llm")
    assert config.models.recogniser == "openai/whisper-tiny"


KEYS = st.sampled_from(["persona", "facts", "voice", "models", "models.bundle", "devices.speaker", "turns"])
VALUES = st.sampled_from(["1", "-1.5", '""', '"~nobody/x"', '"\\u0000"', "[]", "[1]", "{}", "true", "nan"])


@given(st.dictionaries(KEYS, VALUES))
def test_load_config_any_table_loads_or_raises_config_error(tmp_path_factory, table):
    try:
        config = write_and_load_config(
            tmp_path_factory.mktemp("config"), "\n".join(map("=".join, table.items()))
        )
    except ConfigError as error:
        assert "kiosk.toml" in str(error)
    else:
        assert all(isinstance(fact, str) for fact in config.fact_list)
