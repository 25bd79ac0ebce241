"""`import lipgan` gives the package `lipgan_cli`, under its documented name."""

import sys

import lipgan_cli

sys.modules[__name__] = lipgan_cli
