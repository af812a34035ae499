"""Measurements and upgrades in the daemon. An upgrade is a switch with a trial before its commit."""
