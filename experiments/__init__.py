"""The papers' experiments: a config and a short composition each. Copy `new_trigger.py` to write your own."""
