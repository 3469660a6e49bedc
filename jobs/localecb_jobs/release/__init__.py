"""Commands that evaluate, promote, retrain, snapshot and roll back model versions."""
