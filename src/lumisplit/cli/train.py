"""``lumisplit train``: one subcommand for each kind of network."""

from cyclopts import App

_KINDS = {
    "latent": "Latent Unmixing, on intensity images, pairs of volume and truth, or 3D-MNIST.",
    "spatial": "The default method's network, on simulated scenes.",
    "unmix-me": "UNMIX-ME, for one spectral-lifetime panel.",
    "fiber": "Latent Unmixing of fibre modes, on simulated stacks.",
}

train = App(name="train", help="Train a network. Needs torch (the train extra).")
for _kind, _summary in _KINDS.items():
    _name = _kind.replace("-", "_")
    train.command(f"lumisplit.cli.train_{_name}:{_name}", name=_kind, help=_summary)
