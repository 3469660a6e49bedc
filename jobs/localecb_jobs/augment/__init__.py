"""LLM augmentation for HyperBandit+."""
