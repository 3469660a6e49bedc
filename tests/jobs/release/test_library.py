"""`localecb.release`, called as an orchestrator would call it, with no CLI."""

import logging
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from localecb import City, InputError, read_log, release
from localecb.release.loading import load_training_log
from localecb.release.training import fit_and_register
from support.traffic import add_traffic

CITY = City(users=150, items=20, venues=60)
GUIDE_PATH = Path(__file__).parents[3] / "docs/releases.md"


def write_log(path, visit_count, first_day=0):
    rng = np.random.default_rng(first_day)
    pq.write_table(CITY.log(CITY.visits(visit_count, first_day, 7, rng), 2, rng), path)
    return path


def train_version(home, visit_count):
    """Register a version. The first becomes the champion, and a later one gets no alias."""
    path = write_log(home.directory.parent / f"{visit_count}.parquet", visit_count)
    with home.registry.start_run("train"):
        return int(fit_and_register(home, load_training_log(home, str(path))))


def get_registry_state(home):
    """Return the aliases, each version's tags, and the number of runs."""
    registry = home.registry
    experiment = registry.client.get_experiment_by_name(registry.name)
    tags = {number: entry.tags for number, entry in registry.list_versions().items()}
    run_count = len(registry.client.search_runs([experiment.experiment_id]))
    return registry.get_aliases(), tags, run_count


@pytest.fixture
def home(tmp_path):
    """A `Home` whose champion is trained on few rows."""
    home = release.open_home(tmp_path / "home")
    train_version(home, 300)
    return home


def test_check_changes_nothing_and_promotion_applies_the_same_decision(home, tmp_path, capfd):
    version = train_version(home, 15_000)
    log = write_log(tmp_path / "later.parquet", 12_000, first_day=8)
    registry_state = get_registry_state(home)
    capfd.readouterr()

    decision = release.check_promotion(home, version, log=log)
    assert (decision.verdict, decision.is_allowed, decision.champion) == ("better", True, 1)
    assert get_registry_state(home) == registry_state

    result = release.promote_version(home, version, log=log)
    assert (result.is_promoted, result.champion, result.decision) == (True, version, decision)
    assert home.registry.get_aliases() == {"champion": "2", "previous": "1"}
    run = home.registry.client.get_run(result.run_id)
    assert (run.data.tags["outcome"], run.data.metrics["decisions"]) == ("promoted", 12_000)
    assert [entry.dataset.name for entry in run.inputs.dataset_inputs] == ["later.parquet"]

    assert not release.check_promotion(home, version).is_allowed
    assert not release.promote_version(home, version).is_promoted
    assert capfd.readouterr() == ("", "")


def test_rejected_promotion_raises_a_picklable_error_and_keeps_the_champion(home):
    version = train_version(home, 400)
    with pytest.raises(release.PromotionRejectedError, match="cannot tell") as error:
        release.promote_version(home, version)
    assert error.value.promotion.decision == release.check_promotion(home, version)
    assert pickle.loads(pickle.dumps(error.value)).result == error.value.result
    assert home.registry.get_aliases() == {"champion": "1"}
    assert release.promote_version(home, version, force=True).is_promoted


def test_journal_is_evaluated_exported_and_retrained_on_silently(home, tmp_path, capfd, caplog):
    caplog.set_level(logging.INFO, "localecb.release")
    assert release.retrain_champion(home).version is None
    clicks = add_traffic(home.open_journal(), CITY, 500)
    capfd.readouterr()

    evaluation = release.evaluate_version(home, "champion").evaluation
    assert evaluation.decision_count == 500
    assert evaluation.logged.low < clicks.mean() < evaluation.logged.high
    export = release.export_journal(home, tmp_path / "export.parquet")
    assert export.row_count == len(read_log(export.output)) == 1000
    first, second = release.retrain_champion(home), release.retrain_champion(home)
    assert (first.version, second.version, first.is_promoted) == (2, 2, False)
    assert first.promotion.decision.evaluation.decision_count == 100
    assert "cannot tell" in first.rejection_reason
    assert "Version 2 was trained on all this already." in caplog.messages
    assert capfd.readouterr() == ("", "")


def test_hooks_receive_progress_messages(home):
    messages = []

    class RecordingHooks(release.Hooks):
        def log_message(self, message):
            messages.append(message)

    add_traffic(home.open_journal(), CITY, 500)
    settings = {"full_cf.factors": 8}
    release.retrain_champion(
        release.open_home(home.directory, settings=settings, hooks=RecordingHooks())
    )
    assert "Training on 800 rows." in messages


def test_invalid_arguments_raise_input_error(home):
    with pytest.raises(InputError, match=r"release\.margn"):
        release.open_home(home.directory, settings={"release.margn": 0.1})
    with pytest.raises(InputError, match="no version or alias '7'"):
        release.check_promotion(home, 7)
    with pytest.raises(InputError, match="held_out must be between 0 and 1, not 20"):
        release.retrain_champion(home, held_out=20)
    with pytest.raises(InputError, match=r"\.parquet or \.dsjson"):
        release.export_journal(home, "export.csv")


def test_each_of_two_open_homes_records_its_own_runs(home, tmp_path):
    other_home = release.open_home(tmp_path / "other", settings={"name": "menu"})
    train_version(other_home, 300)
    assert release.open_home(tmp_path / "other").scenario.name == "menu"
    log = write_log(tmp_path / "later.parquet", 300, first_day=8)
    for current_home in (home, other_home):
        result = release.evaluate_version(current_home, 1, log=log)
        assert current_home.registry.client.get_run(result.run_id).data.metrics["decisions"] == 300


def test_library_imports_neither_ray_nor_the_commands():
    script = (
        "import sys; from localecb.release import *;"
        "assert not {'ray', 'localecb_jobs', 'localecb_serve'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_example_in_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOCALECB_HOME", raising=False)
    home = release.open_home()
    train_version(home, 300)
    home.registry.set_alias("challenger", str(train_version(home, 15_000)), "newly trained")
    add_traffic(home.open_journal(), CITY, 12_000)
    (example,) = re.findall(r"```python\n(.*?)```", GUIDE_PATH.read_text(encoding="utf-8"), re.S)
    exec(example, {})
    assert home.registry.get_aliases()["previous"] in ("1", "2")
    assert (tmp_path / "export.parquet").exists()
