"""Times the library against its peers, prints the ratios and the verdicts, and draws them."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks import cases, memory, plot, report, speed
from benchmarks.results import Results, Row, describe_machine


def measure_memory(suite, pattern):
    rows = []
    for case in cases.select(cases.MEMORY, suite, pattern) if memory.is_measurable() else []:
        figures, sizes = memory.measure(case)
        rows.append(Row(case, figures, **sizes))
    return rows


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few cases: about a minute")
    parser.add_argument("-k", "--filter", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--list", action="store_true", help="print the names of the cases, and stop")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine; set OMP_WAIT_POLICY=passive too"
    )
    args = parser.parse_args()

    suite = "quick" if args.quick else "full"
    chosen = cases.select(cases.SPEED, suite, args.filter)
    if not chosen:
        parser.error(f"no case matches {args.filter!r}; --list prints their names")
    if args.list:
        print(*(case.name for case in chosen), sep="\n")
        return

    args.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for case in chosen:
        print(case.name, flush=True)
        rows.append(speed.measure(case, args.cpu_time))
    machine = describe_machine() | {"clock": "CPU time" if args.cpu_time else "wall"}
    results = Results(machine, rows, measure_memory(suite, args.filter))
    (args.out / "results.json").write_text(json.dumps(asdict(results), indent=1) + "\n")
    text = report.markdown(results)
    (args.out / "results.md").write_text(text, encoding="utf-8")
    plot.draw(results, args.out / "results.png")
    print(f"\n{text}\nSaved in {args.out}: results.md, results.png and results.json")


if __name__ == "__main__":
    main()
