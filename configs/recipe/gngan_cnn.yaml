# @package _global_
defaults:
  - gngan@_global_
  - _self_

activation: leaky_relu
loss: non_saturating
model:
  init: normal
train:
  lr_discriminator: 2e-4
  lr_decay: none
