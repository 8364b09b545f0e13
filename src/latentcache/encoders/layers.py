"""Takes the output of one layer of a transformers model, for `--layer`.

Layer N is the library's `hidden_states[N]`, whose entry 0 is the input of the first layer.
"""

from typing import TYPE_CHECKING, Any

from latentcache.encoders.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor


def full_config(checkpoint: Checkpoint) -> Any:
    """Return the config as transformers reads it, with the defaults that the file leaves out."""
    import transformers

    return transformers.AutoConfig.from_pretrained(checkpoint.model_folder, trust_remote_code=False)


def count_layers(checkpoint: Checkpoint, part: str) -> int:
    """Count a transformer's blocks, or a convolutional network's stages.

    `part` is "vision_config" or "text_config", and chooses one half of a model that has both.
    """
    config = full_config(checkpoint)
    config = getattr(config, part, config)
    if hasattr(config, "depths"):
        return len(config.depths)
    return int(getattr(config, "depth", None) or config.num_hidden_layers)


def hidden_states(model: Any, layer: int | None, *args: Any, **options: Any) -> "Tensor":
    """Call a model, and return the output of `layer`, or its final output if that is None."""
    output = model(*args, output_hidden_states=bool(layer), **options)
    states: Tensor = output.hidden_states[layer] if layer else output.last_hidden_state
    return states


def drop_later_layers(model: Any, layer: int | None) -> None:
    """Remove the blocks of a transformer that the output of `layer` does not need."""
    from torch import nn

    count = getattr(model.config, "num_hidden_layers", None)
    lists = (part for part in model.modules() if isinstance(part, nn.ModuleList))
    if layer and (blocks := next((each for each in lists if len(each) == count), None)):
        # One more stays, since some models apply their final norm to the last hidden state.
        del blocks[layer + 1 :]
