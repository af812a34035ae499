"""Whether a host is fit to run models, and the bundle for a bug report."""
