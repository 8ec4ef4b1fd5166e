"""Builds, tests, sanitizes, tunes and times the GPU kernels on the first visible GPU. Needs no network."""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.card import record

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
TESTED = [f"tests/backends/gpu/test_{name}.py" for name in ("on_a_gpu", "head_on_a_gpu", "cuda_kernels")]
TESTED += ["tests/backends/conformance"]
SANITIZED = [f"tests/backends/conformance/test_{name}.py" for name in ("gpu_plans", "layouts", "fused_head")]
QUICK = "(gpu_plans and not each_tile) or planes or tiled_head"  # each tile would take minutes to compile
REHEARSED = "test_rows_split_over_blocks and mean and float32"
# The stages of a phase run side by side, and must end by this share of the time. Timings run alone.
PHASES = [
    (0.25, ["build"]),
    (0.52, ["test", "memcheck", "racecheck", "compile-tiles", "compile-peers"]),
    (0.6, ["tune"]),
    (1.0, ["time"]),
    (1.15, ["trainer"]),
    (1.5, ["accuracy"]),
]
GRACE = 8  # seconds
STAGES = [stage for _, stages in PHASES for stage in stages]


class Plan:
    def __init__(self, folder, rehearse):
        self.folder, self.rehearse = folder, rehearse

    def job(self, name):
        device = "cpu" if self.rehearse else "cuda"
        return [sys.executable, "-m", "benchmarks.card.stage", name, str(self.folder), device]

    def command(self, stage):
        """The command of a stage, and the variables to set for it."""
        only = ["--backend=triton"]
        if self.rehearse:
            only += ["-k", REHEARSED]
        elif any(ROOT.glob("masking_fast/_cuda.*")):
            only += ["--backend=cuda"]
        if stage == "build":
            own = "90" if self.rehearse else record.read(self.folder, "machine")[0]["capability"]
            where = [f"--build-lib={ROOT}/build/rehearsal"] if self.rehearse else ["--inplace"]
            build = [sys.executable, "setup.py", "build_ext", *where, "--build-temp=build/card-objects"]
            return build, {"MASKING_FAST_CUDA_ARCHS": own}
        if stage == "test":
            workers = f"--numprocesses={0 if self.rehearse else min(8, os.cpu_count())}"
            return [*PYTEST, workers, *TESTED, *only], {}
        if stage in ("memcheck", "racecheck"):
            # With a buffer to each tensor, a stray access cannot land in the allocator's spare room.
            tool = [] if self.rehearse else ["compute-sanitizer", f"--tool={stage}", "--error-exitcode=1"]
            return [*tool, *PYTEST, *SANITIZED, "-k", QUICK, *only], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return self.job(stage), {}

    def run(self, stage, deadline):
        """Runs a stage until it ends or its time does, records how it went, and says whether it passed."""
        start, (command, variables) = time.monotonic(), self.command(stage)
        with (self.folder / f"{stage}.log").open("w") as log:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | variables,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except FileNotFoundError:
                outcome = f"not run: {command[0]} is not on the PATH"
            else:
                outcome = wait(process, deadline - start)
        seconds = time.monotonic() - start
        record.append(self.folder, "stage", name=stage, outcome=outcome, seconds=seconds)
        print(f"{stage}: {outcome}, {seconds:.0f} s", flush=True)
        return outcome == "passed"


def wait(process, seconds):
    try:
        return "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then prints the failures so far.
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/card"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=9.3, help="for all stages; default: %(default)s")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    parser.add_argument("--rehearse", action="store_true", help="on tiny shapes, with no GPU")
    args = parser.parse_args()

    plan = Plan(args.out.resolve(), args.rehearse)
    if (plan.folder / record.NAME).exists():
        parser.error(f"{args.out} holds the results of another run; remove it, or name another with --out")
    plan.folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would pass on "ignore".
    os.environ["TRITON_INTERPRET"] = str(int(args.rehearse))
    if subprocess.run(plan.job("describe"), cwd=ROOT).returncode:
        sys.exit(1)

    phases = [(share, [stage for stage in stages if stage in args.stages]) for share, stages in PHASES]
    phases, passed = [phase for phase in phases if phase[1]], []
    for share, stages in phases:
        deadline = start + 60 * args.minutes * share / phases[-1][0]
        with ThreadPoolExecutor(1 if args.rehearse else len(stages)) as pool:
            passed += pool.map(plan.run, stages, [deadline] * len(stages))
    subprocess.run(plan.job("report"), cwd=ROOT, check=True)
    print(f"Saved in {args.out}: results.md, {record.NAME}, the tuned table, and a log for each stage")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
