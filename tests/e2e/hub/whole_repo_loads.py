"""Remote code and a Trainer's checkpoint, from the daemon. test_whole_repos.py runs this."""

import functools
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import file_exists, snapshot_download

from support import tiny_models
from support.checks import run_checks
from support.daemon import wait_until

NETWORK = """
import transformers
from .layers import double

class Config(transformers.LlamaConfig):
    model_type = "doubled"

class Doubled(transformers.LlamaForCausalLM):
    config_class = Config

    def forward(self, tokens):
        return double(super().forward(tokens).logits)
"""


def wait_for(repo, name):
    wait_until(lambda: file_exists(repo, name))


def remote_code(folder):
    model = tiny_models.make(dtype=torch.float32)
    model.save_pretrained(folder)
    auto_map = {"AutoConfig": "network.Config", "AutoModelForCausalLM": "network.Doubled"}
    tiny_models.edit_config(folder, model_type="doubled", auto_map=auto_map)
    (folder / "network.py").write_text(NETWORK)
    (folder / "layers.py").write_text("def double(x):\n    return 2 * x\n")
    wait_for("tiny/remote_code", "layers.py")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        "tiny/remote_code", trust_remote_code=True
    )
    assert torch.equal(loaded(tiny_models.TOKENS), 2 * model(tiny_models.TOKENS).logits)


def train(output, resume=None, **settings):
    model = tiny_models.make(dtype=torch.float32, attention_dropout=0.3)
    rows = torch.randint(96, (8, 6), generator=torch.Generator().manual_seed(1))
    arguments = transformers.TrainingArguments(
        output,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=data).train(resume)
    return model.state_dict()


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


def resuming(folder):
    """Dropout and Adam make the result depend on the random state and the optimizer's."""
    whole = train(folder)
    wait_for("tiny/resuming-checkpoint-2", "trainer_state.json")
    checkpoint = snapshot_download("tiny/resuming-checkpoint-2")
    assert names_in(checkpoint) == names_in(folder / "checkpoint-2")
    torch.testing.assert_close(train("resumed", checkpoint), whole, rtol=0, atol=0)


def a_token_among_the_arguments(folder):
    train(folder, hub_token="a-secret")
    wait_for("tiny/a_token_among_the_arguments-checkpoint-2", "trainer_state.json")
    checkpoint = snapshot_download("tiny/a_token_among_the_arguments-checkpoint-2")
    assert names_in(folder / "checkpoint-2") - names_in(checkpoint) == {"training_args.bin"}


def main(served, results):
    made = [remote_code, resuming, a_token_among_the_arguments]
    checks = {c.__name__: functools.partial(c, Path(served, "tiny", c.__name__)) for c in made}
    run_checks(checks, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
