"""PyTorch's formats: DCP, a file for each rank, torch.save and safetensors."""
