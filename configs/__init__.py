"""Hydra's config tree, shipped as `lipgan_cli.configs`."""
