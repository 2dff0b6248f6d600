"""Programs that know nothing of Hilt. Each one's `results` yields pairs of a name and a value."""
