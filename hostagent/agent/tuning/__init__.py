"""`tune`: finds a profile's best settings by trying them."""
