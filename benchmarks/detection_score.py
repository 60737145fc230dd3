"""Score `failslow analyze` on real training runs.

    python -m benchmarks.detection_score DATA_FOLDER

The folder holds score.py with its labels.json, logs/ and series/, and the three traces in ranks/.
"""

import argparse
import json
import runpy
import sys
from pathlib import Path

COMMAND = [str(Path(sys.executable).with_name("failslow")), "analyze", "--json"]
TRACES = {"AR": ("compute", [0]), "ST": ("stage_imbalance", []), "SE": ("data_imbalance", [])}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (folder / "score.py").is_file():
        parser.error(f"{folder} has no score.py")
    scorer = runpy.run_path(str(folder / "score.py"))
    total = scorer["score"](COMMAND, folder, json.loads((folder / "labels.json").read_text()))
    found, injected = total["found"], total["injected_found"]
    rows = [
        ("model-labelled episodes", f"{found} of {total['labelled']}", "at least 5", found >= 5),
        ("injected episodes", f"{injected} of {total['injected']}", "at least 18", injected >= 18),
        ("false alarms", total["false"], 0, not total["false"]),
        ("misread files", total["misread"], 0, not total["misread"]),
    ]
    for factor, delay in total["delays"].items():
        target, met = ("at most 4", bool(delay) and delay <= 4) if factor >= 1.3 else ("none", True)
        rows.append((f"median delay in points at {factor}x", delay, target, met))
    for trace, (cause, ranks) in TRACES.items():
        for name in (f"per-rank-{trace}.csv", f"trace-{trace}.parquet"):
            episodes = scorer["analyze"](COMMAND, folder / "ranks" / name)["episodes"]
            causes = [episode["cause"] for episode in episodes]
            blamed = sorted({rank for episode in episodes for rank in episode["ranks"]})
            met = causes[:1] == [cause] and blamed == ranks
            rows.append((name, f"{'+'.join(causes)} {blamed}", f"{cause} {ranks}", met))
    for name, figure, target, met in rows:
        print(f"{name:32} {figure!s:36} target: {target!s:20} {'ok' if met else 'MISSED'}")
    return int(not all(met for *_, met in rows))


if __name__ == "__main__":
    sys.exit(main())
