"""LocalECB's transformation (section 3.1): feedback on a venue becomes feedback on its items.

Only links with at least `interfaces.min_reviews` reviews are used. Display ranks are mapped onto
the service's slots, and each interface's clicks are downsampled to the service's click rate by a
Bernoulli draw.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localecb.errors import InputError
from localecb.filesystem.paths import StoragePath
from localecb.logs.cleaning import parse_numbers
from localecb.logs.schema_inference import encode_categories
from localecb.logs.side_tables import find_side_table, read_side_table
from localecb.scenario import Scenario


def read_links(scenario: Scenario, log_file: StoragePath | None) -> pa.Table:
    """Return the `source_id` and `item_id` of each link with enough reviews in total.

    `interfaces.links` may be relative to `log_file`. Raises `InputError` if it is unset or invalid.
    """
    if not scenario.interfaces.links:
        raise InputError(
            "set interfaces.links to a table of source_id, item_id and reviews", "interfaces.links"
        )
    source = find_side_table(scenario.interfaces.links, log_file, "interfaces.links")
    links = read_side_table(source, scenario, ["source_id", "item_id", "reviews"])
    review_counts = parse_numbers(links["reviews"])
    if (is_invalid := np.isnan(review_counts)).any():
        value = links["reviews"][int(is_invalid.argmax())].as_py()
        raise InputError(
            f"{source.name}: reviews must be numbers, not {value!r}", "interfaces.links"
        )
    link_key = ["source_id", "item_id"]
    links = links.select(link_key).append_column("reviews", pa.array(review_counts))
    totals = links.group_by(link_key, use_threads=False).aggregate([("reviews", "sum")])
    has_enough_reviews = pc.field("reviews_sum") >= scenario.interfaces.min_reviews
    return totals.filter(has_enough_reviews).drop_columns("reviews_sum")


def split_by_interface(table: pa.Table, scenario: Scenario) -> tuple[pa.Table, pa.Table]:
    """Return the prepared rows from the service itself, and those from other interfaces."""
    if "interface" not in table.column_names:
        raise InputError(
            "interfaces.links is set, but the log has no interface column", "columns.interface"
        )
    is_service = pc.is_in(table["interface"], pa.array([*scenario.interfaces.service, None]))
    return table.filter(is_service), table.filter(pc.invert(is_service))


def calibrate_scenario(scenario: Scenario, service_rows: pa.Table) -> Scenario:
    """Measure `interfaces.service_rate` and `interfaces.slots` on `service_rows`, where unset.

    They are stored in the returned scenario, so that later batches use the same values.
    """
    measured: dict[str, float] = {}
    if len(service_rows) and "reward" in service_rows.column_names:
        mean_gain = pc.mean(service_rows["reward"]).as_py() - scenario.reward.default
        measured["service_rate"] = max(mean_gain / np.ptp(scenario.reward.range), 1e-4)
    if len(service_rows) and "position" in service_rows.column_names:
        measured["slots"] = 1 + int(np.ptp(service_rows["position"].drop_null().to_numpy()))
    settings = {
        name: value
        for name, value in measured.items()
        if getattr(scenario.interfaces, name) is None
    }
    return scenario.with_settings({"interfaces": settings})


def transform_feedback(other_rows: pa.Table, links: pa.Table, scenario: Scenario) -> pa.Table:
    """Return a row for each item that `links` connects to the venue of each of `other_rows`.

    The result has no `propensity` or `request_id`, which described the other interface's slate.
    """
    settings = scenario.interfaces
    venues = pa.table({"source_id": other_rows["item_id"], "row": np.arange(len(other_rows))})
    matches = venues.join(links, "source_id", join_type="inner").sort_by(
        [("row", "ascending"), ("item_id", "ascending")]
    )
    table = other_rows.take(matches["row"])
    new_columns = {"item_id": matches["item_id"]}
    interface_codes = encode_categories(table["interface"])[0]
    if len(table) and "reward" in table.column_names and settings.service_rate:
        default, rewards = scenario.reward.default, table["reward"].to_numpy()
        clicks = np.bincount(interface_codes, rewards - default) / np.ptp(scenario.reward.range)
        target_clicks = settings.service_rate * np.bincount(interface_codes)
        keep_probabilities = target_clicks / np.maximum(clicks, 1e-9)
        draws = np.random.default_rng([scenario.seed, len(table)]).random(len(table))
        is_kept = draws < keep_probabilities[interface_codes]
        new_columns["reward"] = pa.array(np.where(is_kept, rewards, default))
    if len(table) and "position" in table.column_names and settings.slots:
        ranks = table["position"].fill_null(0).to_numpy()
        ranks = ranks - ranks.min()
        slate_lengths = np.ones(interface_codes.max() + 1, np.int32)
        np.maximum.at(slate_lengths, interface_codes, ranks + 1)
        slots = ranks * settings.slots // slate_lengths[interface_codes]
        new_columns["position"] = pa.array(slots.astype(np.int32))
    for name, column in new_columns.items():
        table = table.set_column(table.column_names.index(name), name, column)
    return table.drop_columns(
        [name for name in ("propensity", "request_id") if name in table.column_names]
    )


def merge_other_interfaces(
    table: pa.Table, scenario: Scenario, log_file: StoragePath | None
) -> tuple[pa.Table, Scenario]:
    """Return `table` with the other interfaces' rows transformed, and the calibrated scenario.

    Raises `InputError` if there are such rows and none of them has a link.
    """
    service_rows, other_rows = split_by_interface(table, scenario)
    scenario = calibrate_scenario(scenario, service_rows)
    if len(service_rows) and "position" in service_rows.column_names:
        # The service's positions may start at 1, whereas the mapped ones start at 0.
        positions = pc.subtract(service_rows["position"], pc.min(service_rows["position"]))
        column_index = service_rows.column_names.index("position")
        service_rows = service_rows.set_column(column_index, "position", positions)
    transformed_rows = transform_feedback(other_rows, read_links(scenario, log_file), scenario)
    if len(other_rows) and not len(transformed_rows):
        raise InputError(
            f"no item of interface {other_rows['interface'][0].as_py()!r} has a link with "
            f"interfaces.min_reviews={scenario.interfaces.min_reviews} reviews; "
            "if that interface is your service, list it in interfaces.service",
            "interfaces.links",
        )
    return pa.concat_tables([service_rows, transformed_rows], promote_options="default"), scenario
