"""Runs the shell commands of docs/tutorial.md."""

import os
import re
import sys
from pathlib import Path

from localecb.storage.registry import Registry
from support.processes import require_programs, reserve_port, run_server
from support.reference import DOCS

pytestmark = require_programs("bash", "curl")


def test_tutorial_leads_from_a_csv_to_a_promoted_model(tmp_path):
    code_blocks = re.findall(r"```sh\n(.*?)```", (DOCS / "tutorial.md").read_text("utf-8"), re.S)
    commands = "".join(code_blocks).replace("8000", str(reserve_port()))
    (tmp_path / "tutorial.sh").write_text(
        f"cd {tmp_path}\ntrap 'kill $(jobs -p) || true' EXIT\nexec > stdout.txt\n{commands}"
    )
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with run_server(f"bash -e {tmp_path}/tutorial.sh", PATH=search_path) as shell:
        assert shell.wait(400) == 0
    stdout = (tmp_path / "stdout.txt").read_text()
    assert '{"accepted":true}' in stdout
    assert "Verdict: better" in stdout
    assert Registry(tmp_path / ".localecb", "localecb").get_aliases()["champion"] == "2"
