"""mechmask against its peers. Run `python -m benchmarks` on a quiet machine."""
