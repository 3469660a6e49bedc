"""Ray Serve deployments, the HTTP API and its client."""
