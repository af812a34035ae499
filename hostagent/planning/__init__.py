"""From revisions, model files and a look at the GPUs to a memory plan. Needs no daemon."""
