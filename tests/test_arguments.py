"""No flag's value is dropped, and a damaged file of settings is refused in one line."""

import pytest

from mechmask.commands import preview, study
from mechmask.errors import InputError
from mechmask.terminal.arguments import parse

LISTS = ["protect", "protect-file", "protect-column", "name", "name-file", "name-column", "pattern", "spans-column"]


@pytest.mark.parametrize("flag", LISTS)
def test_repeated_flags_and_config_files_add_up(flag, tmp_path):
    (tmp_path / "c.toml").write_text(f'{flag} = ["c"]')
    arguments = ["data", f"--{flag}", "a", "--config", str(tmp_path / "c.toml"), f"--{flag}=b"]
    found = getattr(parse(preview.Config, arguments, "preview").protection, flag.replace("-", "_"))
    assert sorted(map(str, found)) == ["a", "b", "c"]


def test_repeated_conditions_add_up_and_a_single_value_cannot_be_given_twice():
    flags = ["--conditions", "sealed", "--conditions", "masked", "plain"]
    assert parse(study.Config, flags, "study").conditions == ("sealed", "masked", "plain")
    with pytest.raises(InputError, match="2 different values"):
        parse(study.Config, ["--held-out", "a", "--held-out", "b"], "study")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("protect = " + "[" * 5000 + "]" * 5000, "nested too deep"),
        ("seed = " + "9" * 5000, "too large"),
        ("a." * 5000 + "b = 1", "nested too deep"),
        ('"\\u001b[2J\\u202e" = 1', "unknown key"),
    ],
    ids=["brackets", "integer", "dots", "escapes"],
)
def test_a_damaged_config_is_one_plain_line(cli, tmp_path, text, reason):
    (tmp_path / "c.toml").write_text(text)
    done = cli("preview", "data", "--config", tmp_path / "c.toml")
    assert done.code == 2 and reason in done.err and done.err.rstrip("\n").isprintable()


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', "[" * 100_000], ids=["empty", "list", "keys", "brackets"])
def test_a_damaged_run_json_is_one_line(cli, base, data, tmp_path, text):
    (tmp_path / "out/.mechmask").mkdir(parents=True)
    (tmp_path / "out/.mechmask/run.json").write_text(text)
    done = cli("train", data, "--condition", "plain", "--model", base, "--out", tmp_path / "out")
    assert done.code == 2 and "run.json is damaged" in " ".join(done.err.split()) and "Traceback" not in done.err
