# RGC as published (Cheng et al.): one learning rate, and a head matched to the pretrained one.
init: rgc
model:
  head_lr_multiplier: 1.0
rgc:
  ridge: 0.1
  calibration: pretrained
  priors: uniform
  norm_stats: running
  max_samples: null
