"""The public function `save_bundle`, which exports one policy that was trained on a cache."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from latentcache._util import text
from latentcache._util.types import Json, to_builtin
from latentcache.bundle.check import BundleReport
from latentcache.bundle.save.describe import InputGroup, describe
from latentcache.bundle.save.options import OutputUnits, SaveOptions
from latentcache.bundle.save.writer import writing_bundle
from latentcache.bundle.state_diff import unwrap
from latentcache.cache import Cache
from latentcache.encoders.spec import EncoderLike
from latentcache.errors import UsageError, warn
from latentcache.sampling.mixture.samples import Mixture
from latentcache.sampling.samples import Samples


def save_bundle(
    out: str | os.PathLike[str],
    policy: nn.Module,
    *,
    samples: Samples | Mixture,
    inputs: Sequence[InputGroup],
    target: InputGroup,
    build: str,
    dataset: str | None = None,
    args: Mapping[str, Any] | None = None,
    call: str | None = None,
    output: OutputUnits | None = None,
    exec_n: int = 1,
    action_hz: float | None = None,
    held_out: Cache | None = None,
    files: Sequence[str | Path] = (),
    ignore: Sequence[str] = (),
    encoder: EncoderLike | Mapping[str, EncoderLike] | None = None,
    encoder_args: Mapping[str, Any] | None = None,
    encoder_build: str | Mapping[str, str] | None = None,
    source: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> BundleReport:
    """Save a trained policy as a bundle, a folder with everything that it needs on the robot.

    The bundle holds the policy's weights and source code, its encoders, its normalisation
    statistics, and a few real frames with the latents and actions that they gave. It contains no
    pickle. It is built next to `out` and replayed in a fresh process, and only then does it
    replace an earlier bundle.

    The policy's `state_dict` and buffers are saved, and so is every attribute that is made of
    tensors, arrays or plain values. Anything else, such as a hook, must be created by `build`. The
    policy must not remember earlier calls, so give it its history as a `Window`.

    Args:
        out: The bundle's folder. It must be new, empty, or an earlier bundle.
        policy: The trained module. Wrappers from `torch.compile` and data parallelism are removed.
        samples: What `cache.samples(...)` or `mix(...)` returned for training. The bundle takes its
            fields and its statistics from there.
        inputs: The names of the policy's positional arguments, in order. Each is a `Window`,
            `Goal`, `Text` or `Task` field of `samples`, the `_is_pad` or `_is_nan` mask of one, or
            a mixture's `"dataset"`. The fields of a nested list are joined along their last axis
            into one argument.
        target: The name of the field that the policy predicts, which is a `Window` of a column, or
            a list of such names to join. The policy must return a tensor with the shape that this
            field has in a batch, or a tuple that begins with one.
        build: The class or function that makes the policy, as `"file.py:name"` or
            `"package.module:name"`. That file is copied with everything that it imports, except
            installed libraries. Importing it must not start training.
        dataset: For a mixture, the name of the dataset whose robot will run the policy. The
            bundle gets that dataset's cameras, columns and statistics. It is needed only then.
        args: The keyword arguments for `build`, by default none. They may hold plain values,
            lists, tuples and dicts. Other containers, such as Hydra's, reach `build` as lists and
            dicts, so call `OmegaConf.create` there if you read a config by attribute. Weights,
            model folders and files under 16 MB that they name are copied, and any other path is
            cut down to its last component.
        call: A function that is called as `call(policy, *inputs)`, named in the same way as
            `build`. By default the policy itself is called.
        output: `"normalized"` if the policy returns normalised actions, or `"raw"` if it returns
            the dataset's units. The default is `"normalized"` if the target field is normalised.
            For a relative target, both are relative.
        exec_n: How many actions of each predicted chunk are executed before the policy is called
            again. By default only the first is.
        action_hz: Actions per second. By default it is measured from the `timestamp` column, or
            else taken from the dataset's stated frame rate. If it stays unknown, saving warns.
        held_out: The validation split of the cache that `samples` reads. The policy is scored on
            up to 4,096 of its samples. By default there is no score.
        files: Further files and folders that the policy's source needs, but that no import
            statement names.
        ignore: The dotted paths of attributes that no action depends on, which are neither saved
            nor checked. `*` is a wildcard.
        encoder: Where the encoder is now, in any form that `encode` takes. For several encoders,
            give a dict by their names. By default each is looked for where the cache recorded it.
        encoder_args: Arguments for the encoder's factory, which replace the recorded ones of the
            same names. Use this for a file that has moved, or that a pulled cache's encoder read.
            For several encoders, give a dict of such dicts by the encoders' names.
        encoder_build: For an encoder of your own, a function without arguments that builds the same
            architecture, named in the same way as `build`. It is shipped in place of the encoder's
            factory, and gets the encoder's weights. Give it if that factory downloads or reads
            anything, or if the encoder was a Python object. For several encoders, give a dict.
        source: Where the dataset is now. At least one training episode must be there. By default
            it is looked for where the cache recorded it.
        trust_code: Whether to run an encoder's factory that only the cache names. This is not
            needed if you give `encoder`, or if this process has already run that factory.

    Returns:
        The `BundleReport` of the new bundle, with the held-out score and the replay's errors.

    Raises:
        UsageError: If an argument cannot be used, or if an input needs something that a robot
            lacks, such as a future frame.
        BundleError: If the policy has NaN, infinity or state that cannot be saved, if it acts
            differently once it is rebuilt, or if `out` cannot be written.
        EncoderError: If an encoder cannot be loaded, or needs `trust_code`.
        MismatchError: If an encoder is not the one that filled the cache.
        SourceError: If the dataset is gone, or no longer has the frames that were encoded.

    Example:
        from models import Head

        train, val = lc.open("cache").split(val=[5])
        samples = train.samples({"context": lc.Window("dino/top"), "action": lc.Window("action")})
        report = lc.save_bundle(
            "my-policy",
            Head(),  # Give the module that you have trained.
            samples=samples,
            inputs=["context"],
            target="action",
            build="models.py:Head",
            held_out=val,
        )
        print(report.policies[0]["held_out"]["error"])
    """
    if not isinstance(policy, nn.Module):
        raise UsageError(f"The policy is a {type(policy).__name__}. Give a `torch.nn.Module`.")
    options = SaveOptions(
        build=build,
        args=to_builtin(args or {}),
        call=call,
        files=to_builtin(files),
        ignore=to_builtin(ignore),
        output=output,
        exec_n=exec_n,
        action_hz=action_hz,
        encoder=to_builtin(encoder),
        encoder_args=to_builtin(encoder_args or {}),
        encoder_build=to_builtin(encoder_build),
        source=source,
        trust_code=trust_code,
    )
    with writing_bundle(out) as writer:
        own, position, origin = _choose_dataset(samples, dataset)
        data = describe(own, to_builtin(inputs), to_builtin(target), held_out, position)
        code = writer.add_code(options)
        _, card = writer.add_policy(
            "policy", unwrap(policy), code, data, data.provenance() | origin
        )
    if not card["step_hz"]:
        warn(
            "The dataset has no timestamps and states no frame rate, so the bundle cannot tell the "
            "robot how often to step. Save it again with action_hz=, or encode with "
            "`--source-arg fps=N`."
        )
    return writer.report


def _choose_dataset(samples: object, name: str | None) -> tuple[Samples, int | None, Json]:
    """Return the samples to ship for and, for a mixture, their position and its provenance."""
    if isinstance(samples, Samples):
        if name is not None:
            raise UsageError(
                "dataset= names a part of a mixture, and samples is none. Leave it out."
            )
        return samples, None, {}
    if not isinstance(samples, Mixture):
        raise UsageError(
            "Give samples= what `cache.samples(...)` or `lc.mix(...)` returned for training."
        )
    names = list(samples.datasets)
    if name is None and len(names) > 1:
        raise UsageError(
            "A policy that was trained on a mixture ships for one of its datasets. Name it with "
            f"dataset=: {text.listing(names)}."
        )
    name = names[0] if name is None else text.resolve(name, names, "dataset")
    return samples.datasets[name], names.index(name), {"mixture": {"datasets": names, "for": name}}
