"""Fits a line by gradient descent, and reports how well. One run is one item of the sweep."""

import argparse
import json
import os
import random
from pathlib import Path


def fit(rate: float, seed: int, steps: int = 200) -> dict[str, float]:
    noise = random.Random(seed)
    points = [(x / 500, 3 * x / 500 + noise.gauss(0, 0.1)) for x in range(-500, 500)]
    slope = 0.0
    for _ in range(steps):
        slope -= rate * sum(2 * x * (slope * x - y) for x, y in points) / len(points)
    return {"slope": slope, "loss": sum((slope * x - y) ** 2 for x, y in points) / len(points)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    arguments = parser.parse_args()
    result = json.dumps(fit(arguments.rate, arguments.seed))
    print(result)
    if path := os.environ.get("SENDOFF_RESULT"):
        Path(path).write_text(result)


if __name__ == "__main__":
    main()
