"""Runs docs/write-a-ranker.md."""

import os
import re
import shutil
import sys
from pathlib import Path

from pyarrow import csv

from localecb.storage.registry import Registry
from support.data import make_impression_log
from support.plugins import EXAMPLES_DIRECTORY, get_pip_environment
from support.processes import require_programs, reserve_port, run_server
from support.reference import DOCS

PAGE = (DOCS / "write-a-ranker.md").read_text("utf-8")


def test_page_shows_the_example_files_verbatim():
    code_blocks = re.findall(r"```(?:python|toml)\n(.*?)```", PAGE, re.S)
    files = {path.read_text("utf-8") for path in EXAMPLES_DIRECTORY.glob("*/*.*")}
    assert len(code_blocks) == 4
    assert set(code_blocks) <= files


@require_programs("bash", "curl")
def test_page_installs_tests_trains_tunes_and_serves_both_examples(tmp_path):
    shutil.copytree(EXAMPLES_DIRECTORY, tmp_path / "examples")
    csv.write_csv(make_impression_log(3000, days=28), tmp_path / "log.csv")
    commands = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S))
    preamble = f"cd {tmp_path}\ntrap 'kill $(jobs -p) || true' EXIT\nexec > stdout.txt\n"
    script = preamble + commands.replace("8000", str(reserve_port()))
    (tmp_path / "page.sh").write_text(script)
    environment = get_pip_environment(tmp_path / "site") | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path / "site"),
    }
    with run_server(f"bash -e {tmp_path}/page.sh", environment) as shell:
        assert shell.wait(600) == 0, (tmp_path / "stdout.txt").read_text()

    stdout = (tmp_path / "stdout.txt").read_text()
    assert re.search(r"^\d+ passed", stdout, re.M)
    assert re.search(r'"explanation":\{.*"affinity":-?\d.*"two-tower":-?\d', stdout)
    assert re.search(r"Best settings.*affinity\.smoothing.*two_tower\.width", stdout, re.S)
    assert stdout.count('"model_version":"1"') == 2
    registry = Registry(tmp_path / ".localecb", "localecb")
    assert registry.get_aliases() == {"champion": "1", "challenger": "2"}
    experiment = registry.client.get_experiment_by_name("localecb")
    runs = registry.client.search_runs([experiment.experiment_id])
    for key in ("affinity.smoothing", "ensemble.weights.affinity", "ensemble.weights.two-tower"):
        assert len({run.data.params[key] for run in runs if key in run.data.params}) > 1, key
