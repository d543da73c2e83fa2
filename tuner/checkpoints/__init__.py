"""Models as people publish them: their files, configs, quantisation schemes and weights."""
