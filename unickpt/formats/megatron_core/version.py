"""What marks a checkpoint for Megatron-Core as unickpt's."""

from unickpt.frameworks.megatron.dist_checkpoint import SINGLE

VERSION = 1
OWN_ITEM = f"unickpt{SINGLE}"  # with the version, and the client state that Megatron's loader would refuse
