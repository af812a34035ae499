"""The daemon's sockets: routes, transport, status and metrics."""

from hostagent.moved import names_of

# This was one module.
globals()["__getattr__"] = names_of(__name__)
