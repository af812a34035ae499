"""Apart from the sweep, so that a profile and `--help` can name them without loading it."""

DEFAULT_REPEATS = 6
DEFAULT_OUTPUT_TOKENS = 128
