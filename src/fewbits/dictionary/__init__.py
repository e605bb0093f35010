"""What every dictionary shares."""
