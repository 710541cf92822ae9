"""Which class of transformers a config calls for."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import Error

CURE = "pass model_class=, such as transformers.AutoModelForCausalLM"


def _named_by(config: Any, trusts_code: bool) -> Any:
    names = config.architectures or []
    remote = getattr(config, "auto_map", {}) if trusts_code else {}
    for name in names:
        for auto, reference in remote.items():
            if str(reference).endswith(f".{name}") and hasattr(transformers, auto):
                return getattr(transformers, auto)
        named = getattr(transformers, name, None)
        # transformers reads some configs as another type than they say, for which there is
        # another class.
        if getattr(named, "config_class", None) is type(config):
            return named
    known = f"names {', '.join(names)}, which transformers lacks for it" if names else "names none"
    raise Error("unsupported_architecture", f"the config's `architectures` {known}; {CURE}")


def find_class(folder: Path, chosen: Any, config: Any, trusts_code: bool) -> Any:
    """`chosen` is a model's class, an Auto class or None. `config` may replace the folder's."""
    if chosen and issubclass(chosen, transformers.PreTrainedModel):
        return chosen
    try:
        if not isinstance(config, transformers.PreTrainedConfig):
            config = transformers.AutoConfig.from_pretrained(
                config or folder, trust_remote_code=trusts_code
            )
        chosen = chosen or _named_by(config, trusts_code)
        if issubclass(chosen, transformers.PreTrainedModel):
            return chosen
        # An Auto class takes no state dict, and has no public way to just name its choice.
        with torch.device("meta"):
            return type(chosen.from_config(copy.deepcopy(config), trust_remote_code=trusts_code))
    except (ValueError, OSError) as error:
        cause = str(error).replace(str(folder), "on the daemon")
        raise Error("unsupported_architecture", cause) from error
