"""Arrays that only `learning.learn_block` uses. They have scope `model`, so they are stored.

Zeros mean that nothing has been learned online, which is safe for a model saved without them.
"""

import numpy as np

from localecb.core.tables import ArraySpec

_RECENT_DECISION_COUNT = 256

ARRAY_SPECS = {
    # Decisions that have updated shared rows since training, which set the size of sub-blocks.
    "learning.decision_count": ArraySpec("model", (1,), np.int64),
    # For each recent decision, oldest first: its user's hash, and their CUSUM score after it.
    "influence.recent_users": ArraySpec("model", (_RECENT_DECISION_COUNT,), np.int32),
    "influence.user_scores": ArraySpec("model", (_RECENT_DECISION_COUNT,)),
    # The CUSUM scores of anonymous traffic, and its decisions since one of them exceeded 1.
    "influence.anonymous_scores": ArraySpec("model", (3,), np.float64),
    "influence.anomaly_length": ArraySpec("model", (1,), np.int64),
}
