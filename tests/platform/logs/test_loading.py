"""Reading logs: file formats, timestamps, rejected rows, column inference and side tables."""

import gzip
import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from localecb import InputError, read_log
from localecb.filesystem.paths import find_files
from localecb.logs.loading import read_files
from localecb.scenario import load_scenario
from support.data import DATA_DIRECTORY, make_impression_log, make_scenario, requires_public_data

CSV_TEXT = """user_id,item_id,timestamp,reward
007,김밥,2024-03-13T18:05:00Z,0.5
7,"tea, iced",2024-03-14T09:30:00Z,1
,9007199254740993,2024-04-02T00:00:00Z,0
"""
EXPECTED_ROWS = [
    ("007", "김밥", 1710353100, 0.5),
    ("7", "tea, iced", 1710408600, 1),
    ("", "9007199254740993", 1712016000, 0),
]


def get_rows(log):
    """Return the user id, item id, timestamp and reward of each row."""
    rows = zip(log.user_indices, log.item_indices, log.timestamps, log.rewards, strict=True)
    return [
        (log.user_ids[user_index], log.item_ids[item_index], timestamp, reward)
        for user_index, item_index, timestamp, reward in rows
    ]


def write_file(directory, content, name="log.csv"):
    """Write the text or bytes `content` without newline translation, and return the path."""
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def replace_separator(separator):
    """Return `CSV_TEXT` with `separator` between its fields."""
    return re.sub(r",(?! )", separator, CSV_TEXT)


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT,
        replace_separator(";").replace("0.5", "0,5"),
        replace_separator("\t"),
        replace_separator("|"),
        "\ufeff" + CSV_TEXT,
        CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("user_id,item_id,timestamp,reward", "User ID, itemId ,TIMESTAMP,Reward"),
        CSV_TEXT.replace("\n", "\n\n") + ",,,\n,,\n",
        "Clicks, March\nExported by user_id 12\n\n" + CSV_TEXT,
        CSV_TEXT.replace("\n", ",,\n"),
        CSV_TEXT.replace(",1\n", ",TRUE\n").rstrip(),
    ],
)
def test_csv_dialects_yield_the_same_rows(tmp_path, text):
    assert get_rows(read_log(write_file(tmp_path, text))) == EXPECTED_ROWS


@pytest.mark.parametrize(
    "time_format",
    [
        *("%Y-%m-%d %H:%M", "%Y/%m/%d %H:%M:%S.%f", "%Y%m%d%H%M%S", "%Y-%m-%d %H:%M:%S UTC"),
        *("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y, %H:%M", "%d-%b-%Y %H:%M"),
        *("%B %d, %Y %I:%M:%S %p", "%a %b %d %H:%M:%S +0000 %Y", "%a, %d %b %Y %H:%M:%S GMT"),
        # Epoch numbers, as units per second.
        *(1, 1000, 10**6),
    ],
)
def test_timestamp_formats_yield_the_same_rows(tmp_path, time_format):
    def reformat_timestamp(match):
        timestamp = pd.Timestamp(match[0])
        if isinstance(time_format, str):
            return f'"{timestamp.strftime(time_format)}"'
        return f'"{int(timestamp.timestamp()) * time_format}"'

    text = re.sub(r"2024\S+Z", reformat_timestamp, CSV_TEXT)
    assert get_rows(read_log(write_file(tmp_path, text))) == EXPECTED_ROWS


def test_ambiguous_day_and_month_require_the_date_order_setting(tmp_path):
    path = write_file(tmp_path, "user_id,item_id,timestamp\nu,a,01/02/2024\nu,a,03/02/2024\n")
    with pytest.raises(InputError, match=r"01/02/2024.*files\.date_order"):
        read_log(path)
    log = read_log(path, make_scenario({"files.date_order": "day-first"}))
    assert np.diff(log.timestamps) == [2 * 86400]


def test_timezone_setting_overrides_the_utc_offsets_of_timestamps(tmp_path):
    text = "user_id,item_id,timestamp\nu,a,2024-07-01T12:00:00+09:00\nu,a,2024-07-01 12:00\n"
    path = write_file(tmp_path, text)
    assert read_log(path).utc_offset_minutes.tolist() == [540, 0]
    log = read_log(path, make_scenario({"timezone": "America/New_York"}))
    assert log.utc_offset_minutes.tolist() == [-240, -240]
    assert (log.timestamps % 86400 / 3600).tolist() == [3, 16]


def test_read_log_accepts_other_formats_directories_globs_and_uris(tmp_path):
    names = ("user_id", "item_id", "timestamp", "reward")
    records = [dict(zip(names, row, strict=True)) for row in EXPECTED_ROWS]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "log.parquet")
    records[1]["user_id"], records[2]["item_id"] = 7, 2**53 + 1
    write_file(tmp_path, "\n".join(map(json.dumps, records)), "log.jsonl")
    write_file(tmp_path, gzip.compress(CSV_TEXT.encode()), "log.csv.gz")
    for name in ("log.parquet", "log.jsonl", "log.csv.gz", "*.gz"):
        assert get_rows(read_log(tmp_path / name)) == EXPECTED_ROWS
    assert get_rows(read_log(pd.DataFrame(records))) == EXPECTED_ROWS
    assert get_rows(read_log(f"file://{tmp_path}/log.jsonl")) == EXPECTED_ROWS
    assert len(read_log(tmp_path)) == 9


def test_each_rejected_row_has_its_line_number_and_reason(tmp_path):
    lines = [
        "title",
        "user_id,item_id,timestamp,reward,propensity",
        "u,a,2024-01-01,1,0.5",
        "",
        "u,a,2024-01-01",
        *(f"u,a,2024-01-01,1,{propensity}" for propensity in ("0", "-0.1", "1.2", "NaN")),
        "u,,2024-01-01,1,1",
        "u,a,2024-02-30,1,1",
        "u,a,2024-01-01,250,1",
        "u,a,2024-01-01,0,1",
        "u,a,20",
    ]
    path = write_file(tmp_path, "\n".join(lines))
    table, rejected = read_files(find_files(path), make_scenario({"files.max_rejected": 1}))
    assert len(table) == 2
    assert dict(zip(rejected["line"].to_pylist(), rejected["reason"].to_pylist(), strict=True)) == {
        5: "has 3 fields, not 5",
        6: "propensity '0' is outside (0, 1]",
        7: "propensity '-0.1' is outside (0, 1]",
        8: "propensity '1.2' is outside (0, 1]",
        9: "propensity 'NaN' is not a number",
        10: "item_id is empty",
        11: "timestamp '2024-02-30' is not a date and time",
        12: "reward '250' is outside [0, 1]; see reward.range",
        14: "has 3 fields, not 5",
    }
    with pytest.raises(InputError, match=r"(?s)9 of 11 rows.*line 5"):
        read_log(path)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "empty"),
        ("user_id,item_id,timestamp\n", "no rows"),
        ("user,item_id,timestamp\nu,a,2024-01-01\n", "no column 'user_id'"),
        ("user_id,item_id,timestamp,click\nu,a,2024-01-01,0\n", "columns.reward=click"),
        ("user_id,item_id,timestamp,Item_ID\nu,a,2024-01-01,b\n", "more than one column"),
        ("user_id,item_id,timestamp\nu,a,45292.5\n", "not a date"),
        ("user_id,item_id,timestamp\nu,café,2024-01-01\n".encode("cp1252"), "files.encoding"),
    ],
)
def test_invalid_file_raises_an_error_that_names_the_cause(tmp_path, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_log(write_file(tmp_path, content))


def test_extra_columns_are_inferred_as_context_attributes_or_profile():
    table, rng = make_impression_log(), np.random.default_rng(0)
    extra_columns = {
        "Item Name": [f"the {item_id}" for item_id in table["item_id"].to_pylist()],
        "row": range(len(table)),
        "temperature": rng.normal(20, 5, len(table) // 3).repeat(3),
        "distance": rng.random(len(table)),
    }
    for name, values in extra_columns.items():
        table = table.append_column(name, pa.array(values))
    log = read_log(table)
    columns = log.scenario.columns
    assert columns.context == ["area", "temperature"]
    assert columns.numeric == ["temperature"]
    assert columns.candidate_features == ["distance"]
    assert columns.item_attributes == ["item_name"]
    assert log.item_attributes["item-3"] == {"item_name": "the item-3"}
    assert set(log.profiles["user-3"]) == {"age", "gender"}


def test_side_tables_in_the_log_directory_provide_attributes_profiles_and_arms(tmp_path):
    write_file(tmp_path, 'Item ID;tags\n김밥;"rice,snack"\nsoup;hot\n', "items.csv")
    write_file(tmp_path, "user_id,age\n007,44\n", "users.csv")
    path = write_file(tmp_path, CSV_TEXT)
    settings = {"items.path": "items.csv", "users.path": "users.csv"}
    log = read_log(path, make_scenario(settings))
    assert (log.item_attributes["soup"], log.profiles) == ({"tags": "hot"}, {"007": {"age": "44"}})
    arm_log = read_log(path, make_scenario(settings | {"items.arm": "tags"}))
    assert [item_id for _, item_id, _, _ in get_rows(arm_log)] == ["rice", "(none)", "(none)"]


@requires_public_data
def test_only_the_truncated_last_line_of_the_tokyo_log_is_rejected():
    path = DATA_DIRECTORY / "foursquare/tky-head.csv.gz"
    table, rejected = read_files(find_files(path), load_scenario("foursquare"))
    line_count = len(gzip.decompress(path.read_bytes()).splitlines())
    assert (len(table), rejected["line"].to_pylist()) == (line_count - 2, [line_count])
