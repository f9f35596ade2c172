"""PyTorch code as dataflow graphs, from a run on fake tensors. Only the modules inside import PyTorch."""
