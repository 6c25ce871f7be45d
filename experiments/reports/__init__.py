"""Each experiment's tables and figures, with the paper's values beside ours."""
