"""A table's ranks may have gaps, and the report's size must follow those that exist."""

import tracemalloc

from failslow.history.run_history import read_history
from failslow.report import charts
from failslow.report.page import render


def story_of(path, ranks, slow):
    rows = (
        f"{step},{rank},{(300 if rank == slow else 100) + step % 2},350\n"
        for step in range(1, 21)
        for rank in ranks
    )
    path.write_text("step,rank,compute_ms,step_ms\n" + "".join(rows))
    return read_history(path)


def test_the_highest_rank_number_costs_no_memory(tmp_path):
    # The first read loads the models that tell encodings apart.
    story_of(tmp_path / "ranks.csv", (0, 1), 1)
    tracemalloc.start()
    try:
        history = story_of(tmp_path / "ranks.csv", (0, 5, 131_071), 131_071)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A row for each number would take 537 MB in the chart and 60 MB in the detector.
    assert peak < 10e6
    bands = charts.heat_map_bands(history, "rank")
    assert [(band.label, bool(band.paths)) for band in bands] == [
        *(("rank 0", False), ("rank 5", False)),
        ("rank 131071", True),
    ]
    page = render(history)
    assert b"3 ranks measured" in page and b"each row shows its slowest" not in page


def test_grouped_bands_are_named_after_their_ranks(tmp_path):
    history = story_of(tmp_path / "ranks.csv", range(0, 128_000, 1000), 77_000)
    bands = charts.heat_map_bands(history, "rank")
    assert [band.label for band in bands if band.paths] == ["rank 77000", "76000–79000"]
