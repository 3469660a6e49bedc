"""Command-line parsing, and the checks and uploads of `--submit`. No job is run."""

import shlex

import pytest

from localecb_jobs.cli import submit
from localecb_jobs.cli.main import parse_arguments


def parse_command_line(text):
    return parse_arguments(shlex.split(text))


@pytest.mark.parametrize(
    ("command_line", "expected_options"),
    [
        ("replay x --policy a b c", {"log": "x", "policy": ["a", "b", "c"]}),
        ("replay x --policy a b --seeds 2 --policy c", {"policy": ["a", "b", "c"], "seeds": 2}),
        ("replay --policy a b --json x", {"log": "x", "policy": ["a", "b"]}),
        ("replay --policy=a x", {"log": "x", "policy": ["a"]}),
        ("replay --policy a b -- -x", {"log": "-x", "policy": ["a", "b"]}),
        ("replay x --policy a '--home=my home'", {"policy": ["a"]}),
        ("reproduce x --only a b --only c", {"only": ["a", "b", "c"], "seeds": 5}),
        ("rollback --leave-out 10 20 --to 1", {"leave_out": ("10", "20"), "to": "1"}),
        ("tune x --min-diversity -0.5", {"min_diversity": -0.5, "trials": 20}),
        ("buckets a=0.5:1 b=0.5:holdout", {"table": ["a=0.5:1", "b=0.5:holdout"]}),
        ("evaluate --target 2", {"log": None, "target": "2"}),
        ("train -1.csv", {"log": "-1.csv"}),
        ("train caf\udce9.csv", {"log": "caf\udce9.csv"}),
    ],
)
def test_options_are_parsed(command_line, expected_options):
    options = parse_command_line(command_line).options
    assert {name: options[name] for name in expected_options} == expected_options


def test_common_options_are_separated_from_those_of_the_command():
    invocation = parse_command_line("train --set a=1 x --set=b=2 --home h --json --submit")
    common = invocation.common
    assert invocation.options == {"log": "x"}
    assert (common.overrides, common.home, common.scenario) == (["a=1", "b=2"], "h", None)
    assert (common.prints_json, common.submits) == (True, True)


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("", "Missing command"),
        ("[bold]trian[/bold]", "[bold]trian[/bold]"),
        ("train", "LOG"),
        ("train x --scen y", "--scen"),
        ("serve --submit", "--submit"),
        ("serve --port 65535", "--port"),
        ("replay x --seeds 0", "--seeds"),
        ("replay x --protocol daily", "--protocol"),
        ("replay x --policy --json", "--policy"),
        ("prepare x --output --json", "--output"),
        ("rollback --leave-out 10 --json", "--leave-out"),
        ("retrain --held-out 1", "--held-out"),
        ("retrain --held-out nan", "--held-out"),
        ("evaluate", "--target"),
    ],
)
def test_usage_error_exits_with_2_and_names_the_argument(capsys, command_line, expected_text):
    with pytest.raises(SystemExit) as exit_info:
        parse_command_line(command_line)
    captured = capsys.readouterr()
    assert (exit_info.value.code, captured.out) == (2, "")
    assert expected_text in captured.err


@pytest.mark.parametrize("command_line", ["augment x", "export", "prepare x --output out"])
def test_submit_rejects_a_local_output(run_command, monkeypatch, command_line):
    monkeypatch.delattr(submit, "_create_client")
    assert run_command(*command_line.split(), "--submit", code=2)["error"]["field"] == "output"


def test_submit_replaces_local_paths_with_their_copies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("x.csv", "items.csv"):
        (tmp_path / name).write_text("item_id\n")
    (tmp_path / "s.yaml").write_text("items.path: items.csv\n")
    (working_directory := tmp_path / "upload").mkdir()
    arguments = ["replay", "x.csv", "--scenario=s.yaml", "--policy", "a", "b"]
    assert submit._stage_local_files(arguments, parse_arguments(arguments), working_directory) == [
        *("replay", "log/x.csv", "--scenario=scenario/s.yaml", "--policy", "a", "b"),
        *("--set", 'items.path="items.path/items.csv"'),
    ]
    assert (working_directory / "items.path/items.csv").exists()
