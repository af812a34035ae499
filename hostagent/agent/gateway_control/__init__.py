"""The daemon's side of the gateways: their tables, sockets, holds and keys, and models on demand."""
