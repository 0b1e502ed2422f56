"""torchtitan's names and tensors, which Meta's and torchtune's Llama nearly share."""
