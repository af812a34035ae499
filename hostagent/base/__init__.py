"""Words that everything uses."""
