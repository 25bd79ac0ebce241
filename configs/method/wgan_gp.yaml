# @package _global_
# The objective of Gulrajani et al. 2017.
defaults:
  - override /normalization: none
  - override /penalty: wgan_gp

method:
  label: WGAN-GP
loss: wasserstein
