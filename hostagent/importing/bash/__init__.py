"""Works out which commands a script would run, and runs none of them.

tree-sitter finds the statements. The words are expanded here, since its grammar splits some of them wrongly.
"""
