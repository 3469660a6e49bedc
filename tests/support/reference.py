"""Writes the reference pages that are made from the code: `make docs`."""

import json
from argparse import _SubParsersAction
from pathlib import Path

from localecb import Scenario
from localecb.scenario import preset_names
from localecb.scenario.reference import descriptions
from localecb_jobs.cli.parser import parser
from localecb_serve.config.routing_table import changeable

DOCS = Path(__file__).parents[2] / "docs"
_COMMON = {"help", "home", "scenario", "set", "json", "submit"}

_SCENARIO = """# Scenario reference

A scenario is a YAML file or a preset ({presets}), given as `--scenario`.
`--set KEY=VALUE` changes one setting. In a file, keys may be nested or dotted.

A version keeps the scenario that it was trained with. The settings marked † can also be changed
when serving; the others take a new version. This page is made by `make docs`.
"""

_COMMANDS = """# Command reference

Every command takes these options. This page is made by `make docs`.

| Option | Meaning |
|---|---|
| `--home DIR` | Journal, snapshots and MLflow store. `$LOCALECB_HOME`, else `.localecb` |
| `--scenario FILE\\|PRESET` | [Settings](scenario.md) |
| `--set KEY=VALUE` | Changes one setting; may be repeated |
| `--json` | One JSON document on standard output, and progress on standard error |
| `--submit` | [Run as a Ray job](cluster.md#jobs). Batch commands only |

The exit code is 0 on success, 2 for bad input, 3 for a refused release and 1 for any other failure.
Commands that act on a model use the scenario's `name`, or the home's only model.

| Variable | Meaning |
|---|---|
| `RAY_ADDRESS` | The cluster to join or `--submit` to. Unset, Ray starts on 127.0.0.1 |
| `MLFLOW_TRACKING_URI` | Use this MLflow. Unset, it is a SQLite file in the home |
| `LOCALECB_JOURNAL_URL` | `postgresql://...` or `sqlite:///...`. Unset, a SQLite file in the home |
| `LOCALECB_API_KEY`, `LOCALECB_ADMIN_KEY` | [Keys](http.md#keys) |
| `LOCALECB_LLM_KEY` | Sent to `augment.endpoint` |
"""


def _cell(text):
    return text.replace("|", "\\|")


def scenario_page():
    lines, section = (
        [_SCENARIO.format(presets=", ".join(f"`{name}`" for name in preset_names()))],
        None,
    )
    defaults = Scenario().flat()
    for key, meaning in descriptions().items():
        group = key.partition(".")[0] if "." in key else "General"
        if group != section:
            lines += [
                *[""] * bool(section),
                f"## {group}",
                "",
                "| Setting | Default | Meaning |",
                "|---|---|---|",
            ]
        section, mark = group, " †" * bool(changeable({key: None}))
        lines.append(f"| `{key}`{mark} | `{json.dumps(defaults[key])}` | {_cell(meaning)} |")
    return "\n".join([*lines, ""])


def commands_page():
    (commands,) = (action for action in parser()._actions if isinstance(action, _SubParsersAction))
    lines = [_COMMANDS]
    for name, command in commands.choices.items():
        lines += [f"## {name}", "", command.description, ""]
        if own := [action for action in command._actions if action.dest not in _COMMON]:
            spelled = command._get_formatter()._format_action_invocation
            rows = [f"| `{_cell(spelled(action))}` | {_cell(action.help)} |" for action in own]
            lines += ["| Argument | Meaning |", "|---|---|", *rows, ""]
    return "\n".join(lines)


PAGES = {"scenario.md": scenario_page, "commands.md": commands_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
