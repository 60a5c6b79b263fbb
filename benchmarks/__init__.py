"""Speed, memory and quality, each beside a peer. `python -m benchmarks` runs them all."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "scripts"))  # the built-in model's checker lives there
