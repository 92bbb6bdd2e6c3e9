# The paper's baseline: a random head with 10 times the backbone's learning rate.
init: rand
model:
  head_lr_multiplier: 10.0
