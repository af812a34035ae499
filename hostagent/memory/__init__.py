"""How much GPU memory a model needs, and whether a host has it."""
