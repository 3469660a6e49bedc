"""The data report of a prepared log, without Ray."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from localecb import Scenario
from localecb.filesystem.paths import find_files
from localecb.logs.loading import read_files
from localecb_jobs.data import report
from support.data import make_impression_log


def test_report_on_a_sample_names_candidate_features_and_skips_list_fields(tmp_path, monkeypatch):
    table = make_impression_log(400, k=3)
    table = table.append_column("price", pa.array(np.arange(len(table)) / 4))
    table = table.append_column("query", pa.array([[row // 3 / 2] for row in range(len(table))]))
    pq.write_table(table, tmp_path / "log.parquet")
    prepared_table, _ = read_files(find_files(tmp_path / "log.parquet"), Scenario())
    pq.write_table(prepared_table, prepared_path := tmp_path / "prepared.parquet")
    documents = []
    monkeypatch.setattr(report, "_SAMPLE_ROW_COUNT", 350)
    monkeypatch.setattr(report.mlflow, "log_dict", lambda document, _: documents.append(document))
    for module, name in (("mlflow", "set_tag"), ("mlflow", "log_metrics"), ("plots", "log_curves")):
        monkeypatch.setattr(getattr(report, module), name, lambda *_: None)

    summary = {"digest": "", "rejected_file": None, "output": str(prepared_path)}
    report.log_data_report(SimpleNamespace(scenario=Scenario()), summary)
    (document,) = documents
    assert (document["rows sampled"], document["candidate features"]) == (300, ["price"])
    assert document["context"] == ["area", "query"]
    assert "query" not in document["Jaccard similarity of top items"]
