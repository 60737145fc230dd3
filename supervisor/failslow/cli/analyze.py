"""`failslow analyze`: find the slowdowns in a log."""

import json
import textwrap
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from failslow.analyze.analysis import Analysis
    from failslow.history.episode_details import EpisodeDetails

FORMAT = 1
# With fewer step times than this, the detector has had no window to compare with a baseline.
MIN_POINTS = 12


@click.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def analyze(path: str, as_json: bool) -> None:
    """Find the slowdowns in a run, and their causes.

    PATH is a failslow log folder; a log (plain or compressed) of Megatron, NeMo, ms-swift,
    nanotron or torchtitan; a TensorBoard folder; a CSV file of step times, such as TensorBoard
    and W&B export; or a Parquet trace. Use - for standard input.
    """
    from failslow.analyze.analysis import analyze_source
    from failslow.analyze.sources import open_source
    from failslow.history.episode_details import logged_details

    analysis = analyze_source(source := open_source(path))
    details = logged_details(analysis.episodes, source)
    click.echo(_as_json(analysis, details) if as_json else _as_text(analysis, details))


def _as_json(analysis: "Analysis", details: "list[EpisodeDetails]") -> str:
    from failslow.detect.advice import advise

    episodes = [
        {
            "first_step": episode.first_step,
            "last_step": episode.last_step,
            "detected_step": episode.detected_step,
            "slowdown": round(episode.slowdown, 3),
            "cause": episode.cause,
            "ranks": episode.ranks,
            "ended": episode.ended,
            "lost_ms": round(episode.lost_ms, 1),
            "evidence": episode.evidence,
            "advice": advise(episode, commands),
        }
        | ({"devices": [each.fields() for each in locations]} if locations else {})
        for episode, (locations, commands) in zip(analysis.episodes, details, strict=True)
    ]
    result = {"format": FORMAT, "points": analysis.points, "episodes": episodes}
    return json.dumps({**result, "notes": analysis.notes}, indent=2)


def _as_text(analysis: "Analysis", details: "list[EpisodeDetails]") -> str:
    from failslow.detect.advice import advise, describe
    from failslow.topology.placement import with_locations

    lines = [f"Read {analysis.points:,} step time{'s' * (analysis.points != 1)}."]
    if analysis.healthy_ms:
        lines[0] += f" The usual step takes {analysis.healthy_ms:,.0f} ms."
    lines += [f"Note: {note}" for note in analysis.notes if note != analysis.warning]
    if analysis.warning:
        lines.insert(0, analysis.warning)
    if not analysis.episodes:
        too_few = analysis.points < MIN_POINTS
        lines.append("That is too few to judge." if too_few else "No sustained slowdown was found.")
    advised = set()
    for number, episode in enumerate(analysis.episodes, 1):
        locations, commands = details[number - 1]
        lines += ["", f"{number}. {with_locations(describe(episode), locations)}"]
        lines += [f"   {sentence}" for sentence in episode.evidence]
        if (advice := advise(episode, commands)) not in advised:
            advised.add(advice)
            lines.append(f"   What to do: {advice}")
    return "\n".join(_wrapped(line) for line in lines)


def _wrapped(line: str) -> str:
    # Evidence may come from a log folder, and must not drive the terminal.
    plain = "".join(char if char.isprintable() else " " for char in line)
    return textwrap.fill(plain, 100, subsequent_indent="   ", break_on_hyphens=False)
