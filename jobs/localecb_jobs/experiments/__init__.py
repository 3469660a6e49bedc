"""Jobs that replay logs and reproduce the papers' experiments."""
