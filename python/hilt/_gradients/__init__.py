"""Reverse-mode differentiation across ops. The gradient of each op comes from the native rule table."""
