"""PyTorch's tensors and TorchRec."""
