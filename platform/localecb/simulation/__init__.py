"""Simulators whose true click rates are known."""
