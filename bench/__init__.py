"""Side-by-side benchmarks. Run `python -m bench --help` in the project's root."""
