"""Draw the README's picture from a simulated scene: python examples/readme_picture.py [FILE]."""

import sys
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import lumisplit as ls
from lumisplit.physics.decay import decay
from lumisplit.simulate.photons import draw
from lumisplit.simulate.scenes import scene

rng = np.random.default_rng(1)
delays_ns = np.arange(40) * 0.5
patterns = xr.DataArray(
    decay([1.0, 2.0, 3.5], delays_ns),
    dims=("dye", "H"),
    coords={"dye": ["1 ns", "2 ns", "3.5 ns"], "H": delays_ns},
)
signal, truth = draw(10 * scene(rng, 3, (224, 224)), patterns, rng)
panel = ls.Panel.from_patterns(patterns)

white = np.quantile(truth, 0.995, axis=(1, 2), keepdims=True)
total = signal.sum("H").values
pictures = {f"input, {total.mean():.0f} photons a pixel": [total / np.quantile(total, 0.998)] * 3}
for method in ("phasor", "mle", "spatial"):
    pictures[method] = ls.unmix(signal, panel, method).photons.values / white
pictures["truth"] = truth / white

figure = Figure(figsize=(12, 2.7), layout="constrained")
for axes, (title, picture) in zip(figure.subplots(1, 5), pictures.items(), strict=True):
    axes.imshow(np.clip(np.dstack(picture), 0, 1) ** 0.8, interpolation="nearest")
    axes.set_title(title)
    axes.set_axis_off()
default = Path(__file__).parents[1] / "docs" / "images" / "methods.png"
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else default, dpi=100)
