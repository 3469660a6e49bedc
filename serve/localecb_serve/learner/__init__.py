"""The learner actor, which applies the journal to each served version."""
