"""Pure functions from one model to another. Weights, configs and side files change together."""
