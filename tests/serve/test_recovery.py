"""Fault injection against real processes. `python -m support.faults` runs a longer sequence."""

import shutil
import subprocess

import httpx
import pytest

from localecb_serve.problems import Problem
from support import faults
from support.processes import Service, run_localecb, wait_until


def test_service_loses_no_reward_after_each_kind_of_fault():
    load = faults.run_fault_sequence(faults.FAULTS, seed=0)
    assert {"full-linucb", "shards"} <= set(load.degraded_counts)


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", mount_point]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def test_service_loses_no_reward_with_a_full_disk_a_damaged_snapshot_and_no_mlflow(small_disk):
    home = faults.create_trained_home(small_disk)
    with Service(home, *faults.SETTINGS, "serving.fused=true") as service:
        client = service.client
        response = httpx.get(f"{service.url}/v1/status", headers={"Origin": "http://example.com"})
        assert response.status_code == 403
        with faults.LoadGenerator(service.url, seed=1) as load:
            wait_until(
                lambda: len(list(home.glob("snapshots/*/*/0*"))) == 2, description="two snapshots"
            )
            # SQLite reuses its write-ahead log, so the journal stops only some time after this.
            with pytest.raises(OSError, match="No space"):
                (small_disk / "filler").write_bytes(bytes(64 * 2**20))
            wait_until(
                lambda: load.degraded_counts["journal"] or "journal" in client.status()["degraded"],
                timeout_seconds=120,
            )
            (small_disk / "filler").unlink()
            service.wait_until_ready()

            service.kill()
            latest_snapshot = max(home.glob("snapshots/*/*/0*"))
            (latest_snapshot / "statistics.safetensors").write_bytes(b"damaged")
            shutil.move(home / "mlflow.db", small_disk)
            (home / "mlflow.db").write_bytes(b"not a database" * 100)
            service.start()
            target_count = len(load.acknowledged_ids) + 20
            wait_until(lambda: len(load.acknowledged_ids) > target_count, 120, "traffic")
            assert client.status()["degraded"] == ["mlflow"]
            shutil.copy(small_disk / "mlflow.db", home / "mlflow.db")
        journal_url = f"sqlite:///{home}/localecb.journal.db"
        faults.assert_nothing_lost(service, journal_url, load.acknowledged_ids)


def test_two_clusters_share_one_journal(tmp_path, postgres):
    home, env = faults.create_trained_home(tmp_path), {"LOCALECB_JOURNAL_URL": postgres.url}
    env["MLFLOW_TRACKING_URI"] = f"sqlite:///{home}/mlflow.db"
    first = Service(home, "serving.fused=true", env=env)
    second = Service(tmp_path / "other", "serving.fused=true", env=env)
    with first, second:
        for service, other_service in ((first, second), (second, first)):
            decision_id = f"at {service.port}"
            ranking = service.client.rank("shared-user", 3, decision_id=decision_id)
            assert other_service.client.rank("shared-user", 3, decision_id=decision_id) == ranking
            rewards = {ranking["items"][0]["item_id"]: 1}
            other_service.client.feedback(ranking["decision_id"], rewards, final=True)
        for service in (first, second):
            status = service.wait_until_learned()
            assert (status["learned"], status["reward"], status["orphaned"]) == (2, 2, 0)

        postgres.crash()
        try:
            ranking = first.client.rank("shared-user", 3)
            assert ranking["decision_id"] is None
            assert ranking["degraded"] == ["journal"]
            assert len(ranking["items"]) == 3
            with pytest.raises(Problem) as raised:
                first.client.feedback("any")
            assert raised.value.status == 503
        finally:
            postgres.start()


def test_serve_requires_an_api_key_on_a_non_loopback_host(tmp_path):
    result = run_localecb("serve", "--home", tmp_path, "--host", "0.0.0.0", expected_exit_code=2)
    assert "LOCALECB_API_KEY" in result["error"]["message"]
