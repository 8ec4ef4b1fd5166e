from benchmarks import cases

# A case's contestants take turns this many times, so that a slow spell of the machine falls on them all.
TURNS = 5


def pytest_addoption(parser):
    parser.addoption("--suite", choices=list(cases.SPEED), default="full")
    parser.addoption("--cases", default="", help="a regular expression over the names of cases")


def pytest_generate_tests(metafunc):
    if "contestant" not in metafunc.fixturenames:
        return
    chosen = cases.select(cases.SPEED, metafunc.config.option.suite, metafunc.config.option.cases)
    turns = {
        f"{case.name}-{contestant}-{turn}": (case, contestant)
        for case in chosen
        for turn in range(TURNS)
        for contestant in case.contestants
    }
    metafunc.parametrize(("case", "contestant"), list(turns.values()), ids=list(turns))
