"""The append-only journal of decisions and feedback, and its reader."""
