"""Turns the ways in which people start a server today into a profile. It parses, and never executes."""
