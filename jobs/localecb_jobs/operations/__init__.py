"""Jobs that run and maintain a service."""
