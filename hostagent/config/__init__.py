"""YAML to frozen, validated values."""
