"""Online learning without Ray: the learner, its snapshots, traffic buckets and experiments."""
