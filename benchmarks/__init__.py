"""Speed and memory, each beside a peer in one run. Run a module from the top folder: python -m benchmarks.NAME."""
