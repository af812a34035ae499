"""The optional front door of a group: a process of its own, with no privilege."""
