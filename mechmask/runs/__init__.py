"""A run's folder, its stages, experiments and sweeps."""
