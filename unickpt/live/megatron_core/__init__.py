"""Load into a running Megatron-Core job. Megatron is never imported from here, only used once the job has."""
