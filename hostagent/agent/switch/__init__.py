"""The one transaction, and what leads to it."""

from hostagent.moved import names_of

# This was one module.
globals()["__getattr__"] = names_of(__name__)
