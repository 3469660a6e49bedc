"""The features of LocalECB (section 3.2). Logs and live requests use the same implementation."""
