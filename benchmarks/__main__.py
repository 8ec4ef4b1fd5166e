"""Times the library against its peers, prints the ratios and the verdicts, and draws them."""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import cases, memory, plot, report
from benchmarks.results import Results, Row, describe_machine, speed_rows

FOLDER = Path(__file__).parent


def time_cases(suite, pattern, path):
    """Runs the timings in a process of their own, and returns what pytest-benchmark saved."""
    options = [f"--suite={suite}", f"--cases={pattern}", f"--benchmark-json={path.resolve()}"]
    options += ["--benchmark-disable-gc", "--benchmark-quiet", "--quiet", "--exitfirst", "--disable-warnings"]
    command = [sys.executable, "-m", "pytest", str(FOLDER / "speed.py"), *options]
    if status := subprocess.run(command, cwd=FOLDER.parent).returncode:
        sys.exit(status)
    return json.loads(path.read_text())


def measure_memory(suite, pattern):
    rows = []
    for case in cases.select(cases.MEMORY, suite, pattern) if memory.is_measurable() else []:
        figures, sizes = memory.measure(case)
        rows.append(Row(case, figures, **sizes))
    return rows


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few cases: about one minute, not eight")
    parser.add_argument("-k", "--filter", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--list", action="store_true", help="print the names of the cases, and stop")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    args = parser.parse_args()

    suite = "quick" if args.quick else "full"
    names = [case.name for case in cases.select(cases.SPEED, suite, args.filter)]
    if not names:
        parser.error(f"no case matches {args.filter!r}; --list prints their names")
    if args.list:
        print(*names, sep="\n")
        return

    args.out.mkdir(parents=True, exist_ok=True)
    saved = time_cases(suite, args.filter, args.out / "samples.json")
    results = Results(
        describe_machine(saved), speed_rows(saved["benchmarks"]), measure_memory(suite, args.filter)
    )
    (args.out / "results.json").write_text(json.dumps(asdict(results), indent=1) + "\n")
    text = report.markdown(results)
    (args.out / "results.md").write_text(text, encoding="utf-8")
    plot.draw(results, args.out / "results.png")
    print(f"\n{text}\nSaved in {args.out}: results.md, results.png, results.json and samples.json")


if __name__ == "__main__":
    main()
