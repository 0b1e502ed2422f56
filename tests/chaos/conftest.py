from collections import Counter

from tests.buckets.conftest import bucket, endpoint  # noqa: F401


def pytest_terminal_summary(terminalreporter):
    reports = [each for each in terminalreporter.stats.get("passed", ()) if each.when == "call"]
    found = [dict(each.user_properties) for each in reports]
    if runs := [case for case in found if "chaos" in case]:
        counts = sum((Counter(case["chaos"]) for case in runs), Counter())
        terminalreporter.section(f"chaos: {len(runs)} runs, off by at most {max(case['error'] for case in runs):.1e}")
        for what, count in sorted(counts.items()):
            terminalreporter.write_line(f"{count:6} {what}")
