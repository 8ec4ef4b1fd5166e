"""The accuracy suite: noises crossed with masks, and real noisy labels."""
