# RGC as published (Cheng et al.): one learning rate, and a head matched to the pretrained one.
# The same as `--preset paper`; add --print_config to see the values.
preset: paper
