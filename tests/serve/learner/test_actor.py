"""The learner and the journal writer of one real service, on PostgreSQL."""

import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

from localecb.core.tables import compute_stable_hash
from localecb.journal.store import Journal
from support.data import format_day
from support.faults import create_trained_home
from support.processes import Service, run_localecb, wait_until

SETTINGS = "serving.fused=true", "reward.window_seconds=8", "serving.snapshot_seconds=1"


@pytest.fixture(scope="module")
def service(tmp_path_factory, postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE learner")
    env = {"LOCALECB_JOURNAL_URL": postgres.url.replace("/postgres", "/learner")}
    home = create_trained_home(tmp_path_factory.mktemp("learner"))
    with Service(home, *SETTINGS, env=env) as running_service:
        yield running_service


def run_command(service, *arguments):
    return run_localecb(*arguments, "--home", service.home, env=service.env)


def connect_to_journal(service):
    return psycopg.connect(service.env["LOCALECB_JOURNAL_URL"])


def test_deferred_and_unconfirmed_decisions_are_learned_only_with_feedback(service):
    client, status_before = service.client, service.wait_until_learned()
    with connect_to_journal(service) as blocking_connection:
        lock_id = compute_stable_hash("journal localecb")
        blocking_connection.execute("SELECT pg_advisory_xact_lock(%s)", [lock_id])
        requests = [{"user_id": "late", "k": 1, "decision_id": id} for id in ("retried", "lost")]
        assert [ranking["decision_id"] for ranking in client.rank_batch(requests)] == [None, None]
    service.wait_until_ready()
    (retried,) = client.rank_batch(requests[:1])
    client.feedback(retried["decision_id"], {retried["items"][0]["item_id"]: 1})
    shown, _ = client.rank_batch([{"user_id": "prefetcher", "k": 2, "deferred": True}] * 2)
    client.feedback(shown["decision_id"])
    status_after = service.wait_until_learned()
    names = "decisions", "learned", "unshown", "slots", "reward"
    assert [status_after[name] - status_before[name] for name in names] == [4, 2, 2, 3, 1]


def test_learner_reloads_after_the_journal_loses_commits(service):
    client, journal = service.client, Journal(service.env["LOCALECB_JOURNAL_URL"], "localecb")

    def get_score(user_id):
        request = {"candidates": ["item-2"], "timestamp": format_day(20), "deferred": True}
        ranking = client.rank(user_id, **request)
        client.feedback(ranking["decision_id"], seen=[], final=True)
        return ranking["items"][0]["score"]

    service.wait_until_learned()
    retained_offset = journal.get_totals().offset
    for number in range(20):
        client.put_item(f"lost-{number}")
    snapshot_pattern = f"snapshots/*/*/{retained_offset + 20:012}"
    wait_until(lambda: list(service.home.glob(snapshot_pattern)), description="a snapshot")
    with connect_to_journal(service) as connection:
        connection.execute("DELETE FROM localecb_batches WHERE batch > %s", [retained_offset])
    client.erase_user("user-3")
    wait_until(
        lambda: get_score("user-3") == get_score("unknown-user"),
        description="the erasure",
        poll_seconds=0.5,
    )
    assert service.wait_until_learned()["items"] == 30


def test_each_experiment_has_separate_users_counts_and_metric_series(service):
    client = service.client

    def find_canary_users(version):
        wait_until(
            lambda: client.status()["versions"][-1]["version"] == version,
            description=f"version {version}",
        )
        requests = [{"user_id": user, "k": 1, "deferred": True} for user in range(600)]
        rankings = client.rank_batch(requests)
        return {user for user, r in enumerate(rankings) if r["model_version"] == version}

    def get_metric_labels():
        families = text_string_to_metric_families(client._http.get("/metrics").text)
        (sample,) = next(f for f in families if f.name == "localecb_slots").samples
        return sample.labels

    log_path = service.home.parent / "log.parquet"
    run_command(service, "train", log_path)
    run_command(service, "buckets", "main=70%:champion", "canary=30%:challenger")
    first_users = find_canary_users("2")
    run_command(service, "train", log_path)
    second_users = find_canary_users("3")
    assert len(first_users & second_users) == pytest.approx(0.3 * 0.3 * 600, abs=30)
    decision_counts = [row["decisions"] for row in run_command(service, "buckets")["buckets"]]
    assert decision_counts == [600 - len(second_users), len(second_users)]

    labels_before = get_metric_labels()
    run_command(service, "promote", "--force")
    wait_until(lambda: client.status()["model_version"] == "3")
    assert get_metric_labels() != labels_before
