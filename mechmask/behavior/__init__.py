"""What a model does: samples, scores and leak rates."""
