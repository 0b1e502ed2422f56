"""A rank's pipeline stages as one module. Each has the whole model's names for its own part."""

from typing import Any

import torch

from unickpt.errors import UsageError

_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks")


def join_stages(modules: list[Any], path: str = "") -> Any:
    """It holds the stages' own submodules and tensors, so filling it fills them."""
    if len(modules := list(dict.fromkeys(modules))) == 1:
        return modules[0]
    if any(_has_own_state(module) for module in modules):
        raise UsageError(
            f"Several stages have {path.rstrip('.') or 'a root module'} with state-dict hooks or extra state, so they "
            "cannot be loaded together. Load each stage by itself."
        )
    joined = torch.nn.Module()
    for module in modules:
        joined._non_persistent_buffers_set |= module._non_persistent_buffers_set
        for kind in ("_parameters", "_buffers"):
            for name, tensor in ((name, each) for name, each in getattr(module, kind).items() if each is not None):
                is_saved = name not in module._non_persistent_buffers_set
                if getattr(joined, kind).setdefault(name, tensor) is not tensor and is_saved:
                    raise UsageError(f"Several stages have a {path}{name} of their own. Load each stage by itself.")
    for name in dict.fromkeys(name for module in modules for name in module._modules):
        if own := [module._modules[name] for module in modules if module._modules.get(name) is not None]:
            joined._modules[name] = join_stages(own, f"{path}{name}.")
    return joined


def _has_own_state(module: Any) -> bool:
    """FSDP's hooks only reshard, which the load does too."""
    hooks = [getattr(hook, "hook", hook) for kind in _HOOKS for hook in getattr(module, kind).values()]
    has_hooks = any(not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp") for hook in hooks)
    return has_hooks or type(module).set_extra_state is not torch.nn.Module.set_extra_state
