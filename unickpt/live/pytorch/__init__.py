"""The adapter for a torch module: plain, under DDP, or made of DTensors as under FSDP2 and tensor parallelism."""
