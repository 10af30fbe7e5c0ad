"""Fitting a graph to WebGPU, and predicting where its nodes will run."""
