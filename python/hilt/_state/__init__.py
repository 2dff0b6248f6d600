"""Things with state: variables and queues."""
