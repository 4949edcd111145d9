"""Speed and memory. `python -m benchmarks.run --help` lists what can be measured."""
