"""The procedures of docs/operations.md and docs/cluster.md that take too long for CI."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from support import faults
from support.processes import (
    Service,
    find_child_processes,
    reserve_port,
    run_localecb,
    run_server,
    wait_until,
)

BIN_DIRECTORY = Path(sys.executable).parent


def copy_database(source, target):
    with (
        closing(sqlite3.connect(source)) as source_db,
        closing(sqlite3.connect(target)) as target_db,
    ):
        source_db.backup(target_db)


def test_backup_taken_while_serving_is_restored(tmp_path):
    home, backup = faults.create_trained_home(tmp_path), tmp_path / "backup"
    backup.mkdir()
    with (
        Service(home, *faults.SETTINGS) as service,
        faults.LoadGenerator(service.url, seed=0) as load,
    ):
        wait_until(lambda: list(home.glob("snapshots/*/*/[0-9]*")), description="a snapshot")
        count_before_backup = len(load.acknowledged_ids)
        copy_database(home / "mlflow.db", backup / "mlflow.db")
        shutil.copytree(home / "artifacts", backup / "artifacts")
        copy_database(home / "localecb.journal.db", backup / "localecb.journal.db")
        count_after_backup = len(load.acknowledged_ids)
        wait_until(lambda: len(load.acknowledged_ids) > count_after_backup + 500)
    # These snapshots are newer than the backup, like those on a disk that survived the failure.
    shutil.copytree(home / "snapshots", backup / "snapshots")
    shutil.rmtree(home)
    backup.rename(home)

    with Service(home, *faults.SETTINGS) as service:
        wait_until(lambda: not service.client.status()["lag"]["batches"])
        restored_count = service.client.status()["reward"] / faults.REWARD
        assert count_before_backup <= restored_count <= count_after_backup + 5
        assert len(service.client.rank("user-1", 3)["items"]) == 3


def test_stopped_service_leaves_no_actors_on_a_joined_cluster(tmp_path):
    home, port = faults.create_trained_home(tmp_path), reserve_port()
    env = {"RAY_ADDRESS": f"127.0.0.1:{port}", "LOCALECB_API_KEY": "a", "LOCALECB_ADMIN_KEY": "b"}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "c"}
    start_command = (
        f"{BIN_DIRECTORY}/ray start --head --block --port {port} --include-dashboard=false"
    )
    with run_server(start_command, env) as node:

        def find_actors():
            titles = "ray::Shard", "ray::LearnerActor"
            return [actor for title in titles for actor in find_child_processes(node, title)]

        with Service(home, env=env) as service:
            result = run_localecb(
                "serve", "--home", home, "--port", service.port, env=env, expected_exit_code=2
            )
            assert "already serves 'localecb'" in result["error"]["message"]
            assert len(find_actors()) == 3
            assert not service.client.rank("user-1", 3)["degraded"]
            service.process.terminate()
            assert service.process.wait(60) == 0
        wait_until(lambda: not find_actors(), 20, "a clean stop")

        result = run_localecb(
            "serve", "--home", home, "--port", reserve_port(), env=env, expected_exit_code=2
        )
        assert f"--port {service.port}" in result["error"]["message"]
        with service:
            service.process.kill()
        delete_script = "from ray import serve; serve.delete('localecb')"
        subprocess.run([sys.executable, "-c", delete_script], env=os.environ | env, check=True)
        assert len(find_actors()) == 3
        wait_until(lambda: not find_actors(), 330, "the actors' idle timeout")
