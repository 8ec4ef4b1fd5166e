"""From a model's outputs and the given labels: the transition, advice on the mask, and the suspect labels."""
