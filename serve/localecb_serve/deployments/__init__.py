"""The Ray Serve deployments and the ranking path through them."""
