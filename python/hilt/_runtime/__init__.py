"""Sessions, handles and the values that go in and out."""
