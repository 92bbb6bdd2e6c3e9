# The paper's baseline: a random head with 10 times the backbone's learning rate.
# The same as `--preset rand`; add --print_config to see the values.
preset: rand
