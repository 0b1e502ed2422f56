"""File formats that hold tensors: the zip of torch.save, inert pickles, safetensors."""
