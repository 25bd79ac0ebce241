# @package _global_
# The objective of Huang et al. 2024, on whichever networks the run has.
defaults:
  - override /normalization: none
  - override /penalty: r1_r2

method:
  label: R3GAN
loss: relativistic
