"""The database, its records and their recovery."""
