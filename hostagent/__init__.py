"""Runs the language-model servers of one GPU host."""

import sys

from hostagent.moved import OldPaths

__version__ = "0.3.0"

sys.meta_path.append(OldPaths())
