"""`replay --protocol catalogue`."""

import pytest
from pyarrow import csv

from localecb_jobs.cli.main import main
from support.data import make_check_in_log


@pytest.fixture
def log_path(tmp_path):
    csv.write_csv(make_check_in_log(1500), tmp_path / "log.csv")
    return tmp_path / "log.csv"


def test_default_policies_are_localecb_and_four_baselines(run_command, log_path, registry):
    result = run_command("replay", log_path, "--protocol", "catalogue", "--seeds", 2)
    ndcgs = {row["policy"]: row["ndcg@10"] for row in result["results"]}
    assert list(ndcgs) == ["localecb", "recent-popularity", "own-counts", "ease", "als"]
    ndcg = ndcgs.pop("localecb")
    assert result["best_baseline"] == max(ndcgs, key=ndcgs.get)
    assert result["lead"] == pytest.approx(ndcg / max(ndcgs.values()) - 1)
    assert registry.client.get_run(result["run_id"]).data.metrics["lead"] == result["lead"]


def test_table_and_lead_are_printed(log_path, home, capsys):
    arguments = ["replay", str(log_path), "--protocol", "catalogue", "--home", str(home)]
    assert main([*arguments, "--policy", "localecb", "own-counts"]) == 0
    output = capsys.readouterr().out
    assert "ndcg@10" in output
    assert "half_life_days=" in output
    assert "Lead of localecb over the best baseline, own-counts: " in output


def test_lead_is_omitted_without_the_ensemble(run_command, log_path):
    result = run_command(
        "replay", log_path, "--protocol", "catalogue", "--policy", "ease", "random"
    )
    assert set(result) == {"run_id", "protocol", "results"}


@pytest.mark.parametrize(
    ("protocol", "policy", "message"),
    [
        ("streaming", "ease", "policy 'ease' runs only with --protocol catalogue"),
        ("next-day", "als", "policy 'als' runs only with --protocol catalogue"),
        ("catalogue", "own-count", "did you mean 'own-counts'?"),
    ],
)
def test_invalid_policy_is_rejected_before_the_log_is_read(protocol, policy, message, home, capsys):
    options = ["--protocol", protocol, "--policy", policy, "--home", str(home)]
    assert main(["replay", "missing.csv", *options]) == 2
    assert message in capsys.readouterr().err
