"""Learned state: the shard actors, and replication to the replicas."""
