"""Types, tables and Numba helpers that every higher layer shares."""
