"""Labelled images for the trainer: layouts on disk, decoding, batches and label noise."""
