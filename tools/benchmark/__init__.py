"""Speed and memory against `cp -r` and DeepSpeed's own tools. Run `python -m tools.benchmark --help`."""
