"""Configuration for other tools, from the profiles."""
