"""Names with a meaning of their own. Apart from the settings, so that a gateway needn't load those."""

ACTIVE = "active"
"""As a model's name: whichever profile runs."""
ANY_OTHER_NAME = "*"
"""As an alias: every name that means nothing else."""
