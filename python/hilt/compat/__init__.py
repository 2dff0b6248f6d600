"""Other libraries' spellings of Hilt."""
