"""Text that came from outside."""


def printable(text: str) -> str:
    """Keeps names and log lines from steering the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
