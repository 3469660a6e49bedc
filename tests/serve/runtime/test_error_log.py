"""Rate-limited logging of recurring errors."""

import logging
from types import SimpleNamespace

from localecb_serve.runtime import error_log


def test_error_log_logs_each_source_at_most_once_a_minute(caplog, monkeypatch):
    log = error_log.RateLimitedErrorLog(logging.getLogger(__name__))
    for now, source in [(0, "a"), (1, "a"), (2, "b"), (59, "a"), (60, "a"), (61, "b")]:
        monkeypatch.setattr(error_log, "time", SimpleNamespace(monotonic=lambda now=now: now))
        log.log_error(source, ValueError(now))
    assert [record.exc_info[1].args[0] for record in caplog.records] == [0, 2, 60]
