"""The terminal: flags in, and messages, progress and exit codes out."""
