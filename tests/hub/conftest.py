from collections import defaultdict


def pytest_terminal_summary(terminalreporter):
    reports = [each for kind in ("passed", "failed", "skipped") for each in terminalreporter.stats.get(kind, ())]
    types = defaultdict(list)
    for case in (dict(each.user_properties) for each in reports if each.when == "call"):
        if "model type" in case:
            types[case.get("outcome", "wrong")].append(case["model type"])
    if types:
        terminalreporter.section("model types")
    for outcome, names in sorted(types.items()):
        shown = " ".join(sorted(names)) if outcome.startswith(("refused", "wrong")) else ""
        terminalreporter.write_line(f"{len(names):6} {outcome} {shown}")
