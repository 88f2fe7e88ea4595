"""The benchmark: `python -m bench` prints the table, and `pytest bench` feeds it to pytest-benchmark."""
