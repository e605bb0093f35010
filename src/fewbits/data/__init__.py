"""Reading and checking users' data."""
