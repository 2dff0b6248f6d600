"""Ops and functions that run at once."""
