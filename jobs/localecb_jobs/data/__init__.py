"""Jobs that read, prepare and export logs."""
