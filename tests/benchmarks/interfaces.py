"""The lift in next-day Recall@10 from other interfaces' feedback when service clicks are sparse."""

import tempfile

import numpy as np
import pyarrow as pa
from pyarrow import csv

from localecb import City, load_scenario, read_log
from localecb.evaluation.replay.next_day import measure_day
from localecb.evaluation.replay.policies import EvaluatedPolicy

VISIT_COUNTS = (1000, 20_000), (500, 50_000)
"""Pairs of visits to the service and to the other interfaces, over four weeks."""


def measure_recalls(service_visit_count, other_visit_count, seed):
    """Return Recall@10 on one day of the service, trained without and with the other interfaces."""
    city, rng = City(seed=seed), np.random.default_rng(seed)
    service_table = city.log(city.visits(service_visit_count, 0, 28, rng), 10, rng)
    other_table = city.generate_interface_log(city.visits(other_visit_count, 0, 28, rng), 10, rng)
    test_log = read_log(city.log(city.visits(8000, 28, 1, rng), 10, rng), "menu")
    with tempfile.NamedTemporaryFile(suffix=".csv") as links_file:
        csv.write_csv(city.generate_links(rng), links_file.name)
        combined_table = pa.concat_tables([service_table, other_table], promote_options="default")
        training_logs = (
            read_log(service_table, "menu"),
            read_log(
                combined_table, load_scenario("menu", [f"interfaces.links={links_file.name}"])
            ),
        )
    return [
        measure_day(EvaluatedPolicy.from_log("localecb", log), test_log, rng)["recall@10"]
        for log in training_logs
    ]


def main():
    """Print one table row for each of `VISIT_COUNTS`, averaged over two seeds."""
    print("| Service visits | Other visits | Recall@10 without | With | Lift |")
    for service_count, other_count in VISIT_COUNTS:
        recalls = [measure_recalls(service_count, other_count, seed) for seed in range(2)]
        service_recall, combined_recall = np.mean(recalls, 0)
        print(
            f"| {service_count} | {other_count} | {service_recall:.3f} | {combined_recall:.3f} "
            f"| {combined_recall / service_recall - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
