"""How the benchmarks print their figures."""

import statistics


def report(title: str, seconds: list[float]) -> None:
    median, worst = 1000 * statistics.median(seconds), 1000 * max(seconds)
    print(f"{title}: median {median:.2f} ms, worst {worst:.2f} ms, of {len(seconds)}")
