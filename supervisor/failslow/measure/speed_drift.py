"""How positive measurements vary over time. Arrays have a row for each sample, and a column for
each device."""

import numpy as np

MOST_SERIES = 256
WANDER_SAMPLES, FEWEST_WANDER_SAMPLES = 128, 12
LEAST_WANDER, MOST_WANDER = 0.04, 0.25
WANDER_REACH = 2.5
"""In units of the wander, the largest change that it explains."""


def despiked(samples: np.ndarray) -> np.ndarray:
    """The median of each three neighbouring rows."""
    if len(samples) < 3:
        return samples
    a, b, c = samples[:-2], samples[1:-1], samples[2:]
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def noise_of(samples: np.ndarray) -> float:
    """Relative standard deviation, from successive differences so that jumps hardly count."""
    logs = np.log(samples[:, np.flatnonzero(samples.min(axis=0) > 0)[:MOST_SERIES]])
    changes = np.abs(np.diff(logs, axis=0))
    # For normal noise the median absolute difference is 0.954 deviations.
    return float(np.median(changes)) / 0.954 if changes.size else 0.0


def wander_of(samples: np.ndarray) -> float:
    """Half of the typical device's slow swing to and fro, as on a shared host. Else zero."""
    if len(samples) < FEWEST_WANDER_SAMPLES:
        return 0.0
    samples = samples[:, (np.isfinite(samples) & (samples > 0)).all(axis=0)]
    if not samples.size:
        return 0.0
    smooth = np.log(despiked(samples))
    # Only what came back counts: a warm-up, or a fault on every device, goes one way.
    fallen = np.maximum.accumulate(smooth) - smooth
    risen = smooth - np.minimum.accumulate(smooth)
    swings = np.minimum(*(np.quantile(each, 0.9, axis=0) for each in (fallen, risen)))
    spread = float(np.quantile(swings, 0.5, method="lower")) / 2
    wander = max(spread**2 - (1.5 * noise_of(samples)) ** 2, 0) ** 0.5
    return min(wander, MOST_WANDER) if wander >= LEAST_WANDER else 0.0
