"""A model as transformers would have saved it, whatever its format on the daemon."""

from dataclasses import replace

from ..errors import bad_response
from ..remote import RemoteModel
from ..specs import Spec, parse_spec

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"


class DescribedModel(RemoteModel):
    """Open it with names="transformers". Its configs are of its tensors' revision and form."""

    configs: dict[str, str]  # the text of each file

    def _list(self, dtype: str | None, match: str | None) -> list[Spec]:
        match self.source.json("pretrained", {"dtype": dtype}):
            case {"files": {"config.json": str()} as files, "tensors": list(infos)} if all(
                isinstance(info, dict) for info in infos
            ):
                self.configs = {n: str(files[n]) for n in (CONFIG, GENERATION_CONFIG) if n in files}
                return [
                    replace(parse_spec(i.get("name"), i), is_converted=bool(i.get("computed")))
                    for i in infos
                ]
        raise bad_response("the answer is not the description of a model")
