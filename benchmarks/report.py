"""A benchmark's results are JSON objects on standard output, one on each line, as they come."""

import json
from typing import Any


def report(**facts: Any) -> None:
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in facts.items()}
    print(json.dumps(rounded), flush=True)
