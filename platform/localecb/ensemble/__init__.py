"""LocalECB: the rankers combined into one score, and the slate that is drawn from it."""
