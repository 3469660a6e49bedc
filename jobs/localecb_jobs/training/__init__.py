"""Jobs that train and tune models."""
