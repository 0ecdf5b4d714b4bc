"""The classes that users call: `Checkpoint`, `LazyTensor`, and the results of their methods."""
