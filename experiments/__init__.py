"""The papers' experiments: a config and a short composition each. Copy one to try a new trigger."""
